"""Run folders that the releases have really written open, resume and grow. The names in them stay importable."""

import pkgutil
import shutil
import signal
import subprocess
import sys

import pytest
from harness import COLD, RANDOM_EVERYTHING, ROOT, checkout, same_bits

import orchestrate

pytestmark = pytest.mark.new_interpreters
IN_PICKLES = [
    "orchestrate.settings:LocalSettings",
    "orchestrate.settings:SlurmSettings",
    "orchestrate.hydra_hooks:_LazyNode",
    "orchestrate.cli.apps:run_task",
    "orchestrate.hydra.schema:LocalSettings",
    "orchestrate.hydra.hydra_hooks:_LazyNode",
    "orchestrate.study.apps:run_task",
    "orchestrate.launch.hydra.config_classes:own_class",
]
IN_CONFIGS = [
    "hydra_plugins.orchestrate_launcher:LocalLauncher",
    "hydra_plugins.orchestrate_launcher:SlurmLauncher",
    "orchestrate.training.trainer:train",
    *(f"orchestrate.training.data:{name}" for name in ("digits", "fashion_mnist")),
    *(f"orchestrate.training.models:{name}" for name in ("mlp", "cnn", "resnet")),
]


@pytest.mark.parametrize("name", IN_PICKLES + IN_CONFIGS)
def test_it_is_where_it_was(name):
    assert callable(pkgutil.resolve_name(name))


def test_launch_is_the_function_also_once_the_package_of_that_name_is_in_use():
    code = "import orchestrate.launch.request, orchestrate; from orchestrate import launch; assert callable(launch)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_public_names_are_these():
    training = {"Checkpoints", "init", "loader", "log", "rank_zero_first", "should_stop"}
    assert set(orchestrate.__all__) == training | {"Job", "Refused", "Run", "hold", "launch", "sweep"}
    assert all(callable(getattr(orchestrate, name)) for name in orchestrate.__all__)


def upgrade_in_place(project):
    for name in ("orchestrate", "hydra_plugins"):
        shutil.rmtree(project.path / name)
        shutil.copytree(ROOT / name, project.path / name)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The first release's own checkout."""
    return checkout("acd0b58", tmp_path_factory.mktemp("release"))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_run_that_the_first_release_stopped_halfway_resumes_exactly(project, release):
    shutil.copy(release / "tests/programs/interruptible.py", project.path)
    old = [sys.executable, release / "launch.py", "-l", "-n2", *RANDOM_EVERYTHING, "hydra.launcher.snapshot=true"]
    launch = project.spawn(*old, "--name=stopped")
    launch.shows("at the gate")
    launch.send_signal(signal.SIGINT)
    launch.ends(130)
    project.write("go", "")
    assert project.jobs()[0]["state"] == "stopped"
    assert "saved at step" in project.run("logs").out
    assert "resuming from step" in project.run("resume").out
    project.spawn(*old, "--name=unbroken").ends()
    assert same_bits(project.jobs("stopped")[0], project.jobs("unbroken")[0])


@pytest.mark.slow
@pytest.mark.parametrize("where", ["-l", pytest.param("-g", marks=[pytest.mark.cluster, pytest.mark.long])])
def test_after_an_upgrade_in_place_a_run_resumes_with_todays_package(project, release, where):
    shutil.copytree(release, project.path, dirs_exist_ok=True)
    app = project.app("assert os.path.exists('fixed')\nreturn 'orchestrate.task.rank' in sys.modules")
    project.python("launch.py", where, "--app", app, "+n=0,1", COLD, code=1)
    upgrade_in_place(project)
    project.write("fixed", "")
    project.python("launch.py", "resume", "--job=0")
    project.python("launch.py", "resume", "--job=1", "--current-code")
    assert [job["result"] for job in project.jobs()] == [False, False]


@pytest.mark.long
def test_a_run_of_the_first_release_is_grown_branched_compared_and_read(project, release):
    quick = ["task.epochs=1", "data.workers=0"]
    project.python(release / "launch.py", "-l", "-n1", "hydra.sweep.dir=old", *quick, "seed=0,1")
    assert "job 1 skipped" in project.run("-l", "--into", "old", "seed=1,2", *quick).err
    project.run("-l", "--from", "old/0", "--continue", "--into", "old", "task.epochs=2")
    assert [(job["state"], job["attempts"]) for job in project.jobs("old")] == [("completed", 1)] * 4
    assert "resuming from step" in project.run("logs", "--job=3").out
    assert "epoch 1/1" in project.run("logs", "--job=0", "--tail=1", "--timestamps").out
    config = project.run("diff", "old/1", "old/2").out.partition("code:")[0]
    assert config.split() == ["config:", "seed:", "1", "->", "2"]
    assert len(project.run("metrics", "old").out.splitlines()) == 5


@pytest.mark.slow
def test_a_search_of_the_second_release_is_resumed_grown_and_cleaned_after_an_upgrade(project):
    checkout("cef3a73", project.path)
    body = """
        import torch, orchestrate
        checkpoints = orchestrate.Checkpoints(model=torch.nn.Linear(1, 1))
        for step in range(start := checkpoints.load(), start + 2):
            checkpoints.save(step + 1, score=step)
        print("saved")
        while not os.path.exists("go"):
            time.sleep(0.05)
        return start + cfg.x
    """
    search = ["--search=1", "--maximize=result", "+x=interval(0,1)", "hydra.sweep.dir=old", COLD]
    search.append("hydra.launcher.array_parallelism=1")  # That release can miss a stop while it starts a trial.
    old = project.spawn(sys.executable, "launch.py", "-l", "--app", project.app(body), *search)
    old.shows("saved")
    assert "now has 2 trials" in project.python("launch.py", "-l", "--into", "old", "--search=1").err
    old.terminate()
    old.ends(130)
    upgrade_in_place(project)
    project.write("go", "")
    project.python("launch.py", "resume", "old")
    jobs = project.jobs("old")
    assert int(jobs[0]["result"]) == 2
    assert [job["state"] for job in jobs] == ["completed"] * 2
    assert "job 0 skipped" in project.python("launch.py", "-l", "--into", "old", f"{jobs[0]['overrides'][0]},7").err
    project.run("clean", "old", "--yes")
    assert [len(list(project.path.glob(f"old/{job}/checkpoints/*"))) for job in range(3)] == [2] * 3


@pytest.mark.slow
def test_a_run_that_stored_a_path_in_its_snapshot_resumes_with_its_data_and_its_code(project, tmp_path_factory):
    """That release gave a job a `__file__` in the snapshot."""
    old = checkout("6a3dd21", tmp_path_factory.mktemp("release"))
    project.write("data/x.bin", "data")
    text = """
        import os, pathlib, sys
        stored = pathlib.Path(sys.argv[1], "path")
        if not stored.exists():
            sys.exit(stored.write_text(os.path.dirname(__file__) + "/data/x.bin"))
        print("old", open(stored.read_text()).read(), open("data/x.bin").read())
    """
    launch = ["-l", "--script", project.write("train.py", text), "hydra.launcher.snapshot=true"]
    project.python(old / "launch.py", *launch, "--", "${job_dir}", code=1)
    project.write("train.py", "print('NEW')")
    assert project.run("resume").out == "[rank 0] old data data\n"
    assert not [path for path in (project.path / "outputs").rglob("*") if path.is_symlink()]


@pytest.mark.slow
def test_the_stages_of_the_third_release_are_read_resumed_and_grown_after_an_upgrade(project):
    checkout("6a3dd21", project.path)
    project.write("train.py", "import os, sys\nprint('old', *sys.argv[1:2])\nassert os.path.exists('fixed')")
    first = ["-l", "--script", "train.py", "+x=1,2", "--name=first", "hydra.launcher.notify=no-such-mailer", COLD]
    project.python("launch.py", *first, "--", "${x}", "${job_dir}", code=1)
    second = ["-l", "--script", "train.py", "--each=first", "--name=second", "--detach", COLD]
    project.python("launch.py", *second, "--", "${parent:x}", "${job_dir}")
    upgrade_in_place(project)
    project.python("launch.py", "cancel", "second")
    project.is_left_clean()
    project.write("train.py", "import sys\nprint('new', *sys.argv[1:2])")

    assert "notify exited with 127" in project.python("launch.py", "status", "first").err
    assert project.python("launch.py", "logs", "first").out.count("old") == 2
    assert project.status("second")["stage"]["state"] == "cancelled"
    project.write("fixed", "")
    project.python("launch.py", "resume", "first")
    resumed = project.python("launch.py", "resume", "second")
    assert sorted(resumed.out.splitlines()) == ["[job 0 rank 0] old 1", "[job 1 rank 0] old 2"]
    grown = project.python("launch.py", "-l", "--into", "first", "+x=2,3")
    assert grown.out == "[job 2 rank 0] new 3\n"
