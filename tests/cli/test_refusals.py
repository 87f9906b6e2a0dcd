import json
import sys

import pytest
from harness import COLD, ROOT, stand_in_gpus


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], "say where to run"),
        (["stauts"], "Did you mean 'status'"),
        (["-l", "optimiser.lr=1"], "Did you mean 'optimizer.lr'"),
        (["-l", "lr=1,2"], "Did you mean 'optimizer.lr'"),
        (["-l", "model=restnet"], "Did you mean 'resnet'"),
        (["-l", "modle=cnn"], "Did you mean 'model'"),
        (["-l", "optimizer.lr=fast"], "optimizer.lr is 'fast'. Set it to a number"),
        (["-l", "data.workers=1,-1"], "data.workers is -1"),
        (["-l", "hydra.launcher.mem_gb=lots"], "hydra.launcher.mem_gb"),
        (["-l", "hydra.launcher.tasks_per_nod=2"], "Did you mean 'hydra.launcher.tasks_per_node'"),
        (["-l", "hydra.launcher.gpu_visibility=some"], "one of all, own"),
        (["-l", "-n0"], "hydra.launcher.tasks_per_node is 0"),
        (["-l", "-n3"], "Lower hydra.launcher.tasks_per_node"),
        (["-l", "task._target_=nowhere.run"], "no such module"),
        (["-l", "model=glob(*)"], "model._target_ has no value in the job [model=custom]"),
        (["-l", "data=custom", "data.train._target_=os.x", "data.val._target_=os.x"], "needs data.shape"),
        (["-g", "--dry-run", "site=exmaple"], "Did you mean 'example'"),
        (["-l", "--script", __file__, "site=exmaple"], "no conf/site/exmaple.yaml. Did you mean 'example'"),
        (["-l", "--script", __file__, "--lr", "1"], "own arguments follow --"),
        (["-l", "train.py"], "--script train.py"),
        (["-l", "hydra.sweep.dir=/proc/nowhere"], "cannot write to the run folder"),
        (["-l", "seed=range(10000000000)"], "hydra.launcher.max_jobs"),
        (["-l", "--app", "missing.py"], "there is no file missing.py"),
        (["status", "nothing"], "`list` shows the runs"),
    ],
    ids=lambda value: " ".join(value).replace(__file__, "FILE") if isinstance(value, list) else "",
)
@pytest.mark.slow
def test_bad_input_names_the_cause_and_starts_nothing(project, args, words):
    assert words in project.refused(*args, *[COLD] * ("-l" in args), env=stand_in_gpus(2))  # No queue imports torch.
    assert not list(project.path.glob("outputs/*/*"))


def test_without_sbatch_it_suggests_this_machine(project):
    assert "use -l" in project.refused("-g", env={"PATH": "/nonexistent"})


def test_a_plain_hydra_program_exits_2_as_well(project):
    launcher = ["hydra/launcher=orchestrate_local", "hydra.launcher.gpus_per_node=1"]
    assert "this machine offers 0" in project.python(project.app("pass"), "-m", *launcher, code=2).err


@pytest.mark.parametrize("script", ["pass", "import argparse; argparse.ArgumentParser().parse_args()"])
def test_a_script_given_as_an_app_is_pointed_to_the_right_flag(project, script):
    assert "Use --script" in project.refused("-l", "--app", project.write("plain.py", script))


@pytest.mark.slow
def test_the_command_never_imports_torch(project):
    project.run("-l", "--app", project.app("pass"))
    check = f"""
        import atexit, runpy, sys
        atexit.register(lambda: print("torch" in sys.modules))
        runpy.run_path({str(ROOT / "launch.py")!r}, run_name="__main__")
    """
    for args in (["--help"], ["status"], ["logs"], ["list"], ["-l", "sede=1"], ["-l", "--dry-run"]):
        assert project.spawn(sys.executable, project.write("check.py", check), *args).ends(None).out.endswith("False\n")


def test_a_fixed_folder_is_reused_only_for_the_same_overrides_and_never_while_live(project):
    app = project.app("print('up')\nwhile not os.path.exists('go'):\n    time.sleep(0.05)")
    launch = ["-l", "--app", app, "hydra.sweep.dir=fixed"]
    first = project.start(*launch, "+lr=1")
    first.shows("up")
    assert "is live" in project.refused(*launch, "+lr=1")
    assert "is live" in project.refused("resume")
    project.write("go", "")
    first.ends()
    before = (project.path / "fixed/multirun.yaml").read_text()
    assert "lr: 1 there, 2 here" in project.refused(*launch, "+lr=2")
    assert (project.path / "fixed/multirun.yaml").read_text() == before
    project.run(*launch, "+lr=1")
    assert project.jobs()[0]["attempts"] == 2


@pytest.mark.parametrize("count", [2, pytest.param(20, marks=pytest.mark.long)])
def test_launches_at_the_same_moment_never_share_a_folder(project, count):
    app = project.app("return cfg.n")
    launches = [project.start("-l", "--app", app, f"+n={n}", "hydra.sweep.dir=runs/${now:%Y}") for n in range(count)]
    for launch in launches:
        launch.ends()
    runs = [json.loads(project.run("status", "--json", run).out) for run in (project.path / "runs").iterdir()]
    assert sorted(job["result"] for run in runs for job in run["jobs"]) == list(range(count))
    assert all(run["jobs"][0]["dir"] == f"{run['dir']}/0" for run in runs)


def test_loops_of_links_and_numbers_beyond_a_float_end_in_no_traceback(project):
    (project.path / "loop.py").symlink_to("loop.py")
    launch = ["-l", "--app", project.app("return 10**400 if cfg.seed else 1"), "+seed=0,1"]
    assert "too large" in project.refused(*launch, f"hydra.launcher.timeout_min={10**400}")
    assert "not a job's folder" in project.refused("-l", "--from", "loop.py")
    project.run(*launch)
    assert project.status("--group")["groups"][0]["metrics"] == {"result": None}


def test_a_ctrl_c_that_a_library_turns_into_an_error_is_still_a_ctrl_c(project):
    top = """
        import signal, omegaconf
        def interrupted():
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise AttributeError("half-built") from None
        omegaconf.OmegaConf.register_new_resolver("interrupted", interrupted)
    """
    done = project.run("-l", "--app", project.app("pass", top), "hydra.sweep.subdir=${interrupted:}", code=130)
    assert "half-built" not in done.err
    assert not list(project.path.glob("outputs/*/*"))
