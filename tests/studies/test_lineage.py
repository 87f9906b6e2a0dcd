"""A job runs on the parent that it was launched with, or not at all."""

import shutil
import sys

import pytest
from harness import ROOT, stand_in_gpus, wait_for

PARENT = "import pathlib, sys\npathlib.Path(sys.argv[1], 'w').write_text(open('data.csv').read())"
CHILD = """
    import os, pathlib, sys, time, orchestrate
    pathlib.Path("started").touch()
    while os.path.exists("hold"):
        time.sleep(0.02)
    orchestrate.log(step=0, score=float(open(sys.argv[1]).read()))
"""
EACH = ["--script", "child.py", "--each", "pre"]
WEIGHTS = ["--", "${parent_dir}/w"]


def long(value):
    return pytest.param(value, marks=pytest.mark.long)


def train_parent(project, value, **options):
    project.write("data.csv", str(value))
    project.run("-l", "--script", "parent.py", "hydra.sweep.dir=pre", "--", "${job_dir}", **options)


def scores(project, run):
    return [job["metrics"].get("score") for job in project.jobs(run)]


@pytest.fixture
def project(project):
    project.env |= stand_in_gpus(2)
    project.write("pyproject.toml", "")
    project.write("parent.py", PARENT)
    project.write("child.py", CHILD)
    train_parent(project, 1)
    return project


@pytest.mark.parametrize("change", ["moved", *map(long, ["has run again", "another run's"])])
def test_a_stage_fails_when_its_parent_changes_under_it(project, change):
    project.write("hold", "")
    sweep = ["+n=0,1", "hydra.launcher.array_parallelism=1"]
    project.run("-l", "--detach", "hydra.sweep.dir=ev", *EACH, *sweep, *WEIGHTS)
    wait_for((project.path / "started").exists)
    if change != "has run again":
        (project.path / "pre").rename(project.path / "archived")
    if change != "moved":
        train_parent(project, 2)
    (project.path / "hold").unlink()
    project.run("wait", "ev", code=1)
    running, queued = project.jobs("ev")
    assert running["state"] == "failed"
    assert change in queued["failure"]["message"]
    if change != "has run again":
        shutil.rmtree(project.path / "pre", ignore_errors=True)
        (project.path / "pre").symlink_to("archived")
        project.run("resume", "ev")
        assert scores(project, "ev") == [1, 1]


@pytest.mark.long
def test_a_job_that_takes_only_its_parents_config_needs_no_parent_later(project):
    project.write("hold", "")
    sweep = ["+n=0,1", "hydra.launcher.array_parallelism=1"]
    project.run("-l", "--detach", "hydra.sweep.dir=ev", *EACH, *sweep, "--", "data.csv")
    shutil.rmtree(project.path / "pre")
    (project.path / "hold").unlink()
    project.run("wait", "ev")


@pytest.mark.long
def test_a_job_that_asks_for_its_parent_in_code_does_not_get_a_new_one(project):
    project.write("hold", "")
    sweep = ["+n=0,1", "hydra.launcher.array_parallelism=1"]
    project.run("-l", "--detach", "hydra.sweep.dir=ev", *EACH, *sweep, "--", "data.csv")
    wait_for((project.path / "started").exists)
    train_parent(project, 2)
    (project.path / "hold").unlink()
    assert "has run again" in project.run("wait", "ev", code=1).err
    assert [job["state"] for job in project.jobs("ev")] == ["completed", "failed"]


@pytest.mark.long
def test_into_runs_a_job_anew_for_a_parent_that_has_run_again_and_keeps_the_two_apart(project):
    project.run("-l", "hydra.sweep.dir=ev", *EACH, "+seed=0", *WEIGHTS)
    assert "job 0 skipped" in project.run("-l", "--into", "ev", *EACH, "+seed=0", *WEIGHTS).err
    train_parent(project, 2)
    project.run("-l", "--into", "ev", *EACH, "+seed=0", *WEIGHTS)
    assert scores(project, "ev") == [1, 2]
    assert len(project.status("ev", "--group")["groups"]) == 2
    assert "job 1 skipped" in project.run("-l", "--into", "ev", *EACH, "+seed=0", *WEIGHTS).err


@pytest.mark.long
def test_a_job_does_not_resume_in_its_folder_from_what_an_earlier_parent_gave(project):
    launch = ["-l", "hydra.sweep.dir=ev", *EACH, *WEIGHTS]
    project.run(*launch)
    project.write("ev/0/last.ckpt", "")
    train_parent(project, 2)
    assert "has run again" in project.refused(*launch)


@pytest.mark.long
def test_into_from_another_directory_is_another_job(project):
    for folder, value in (("a", 5), ("b", 7)):
        project.write(f"{folder}/data.csv", str(value))
        where = "hydra.sweep.dir=../two" if folder == "a" else "--into=../two"
        command = f'cd {folder} && exec "$@" -l --script ../child.py {where} +seed=0 -- data.csv'
        project.spawn("sh", "-c", command, "sh", sys.executable, ROOT / "launch.py").ends()
    assert scores(project, "two") == [5, 7]
    assert len(project.status("two", "--group")["groups"]) == 2


@pytest.mark.parametrize("successor", ["new", long("older")])
def test_a_stage_does_not_take_another_run_for_the_one_that_it_awaits(project, successor):
    project.run("-l", "--script", project.write("fails.py", "raise SystemExit(1)"), "hydra.sweep.dir=first", code=1)
    project.run("-l", "--detach", "hydra.sweep.dir=ev", "--after=first", "--script", "child.py", "--", "data.csv")
    shutil.rmtree(project.path / "first")
    if successor == "new":
        project.run("-l", "--script", project.write("empty.py", ""), "hydra.sweep.dir=first")
    else:
        (project.path / "pre").rename(project.path / "first")
    assert "another has taken first" in project.run("wait", "ev", code=1).err
    assert not (project.path / "started").exists()


@pytest.mark.long
def test_top_keeps_the_lowest_loss(project):
    project.write("logs.py", "import sys, orchestrate\norchestrate.log(step=0, val_loss=float(sys.argv[1]))")
    project.run("-l", "--script", "logs.py", "+n=2,1", "--name=losses", "--", "${n}")
    said = project.run("-l", "--dry-run", "--each=losses", "--top=1", "--by=val_loss", "--script", "child.py").err
    assert "the best by val_loss: job 1" in said


@pytest.mark.long
def test_clean_leaves_what_later_runs_still_need(project):
    saves = """
        import torch, orchestrate
        checkpoints = orchestrate.Checkpoints(model=torch.nn.Linear(1, 1))
        for step in (1, 2, 3):
            checkpoints.save(step)
    """

    def kept():
        project.run("clean", "saved", "--yes")
        return [len(list(project.path.glob(f"saved/{job}/checkpoints/step-*"))) for job in (0, 1)]

    project.run("-l", "--script", project.write("saves.py", saves), "hydra.sweep.dir=saved", "+n=0,1")
    project.run("-l", "--script", project.write("fails.py", "raise SystemExit(1)"), "hydra.sweep.dir=first", code=1)
    project.run("-l", "--from", "saved/1", "--script", "fails.py", "hydra.sweep.dir=child", code=1)
    project.run("-l", "--detach", "--each=saved", "--after=first", "--script", "fails.py", "hydra.sweep.dir=waits")
    assert kept() == [3, 3]
    project.run("cancel", "waits")
    shutil.rmtree(project.path / "waits")
    assert kept() == [1, 3]
    shutil.rmtree(project.path / "child")
    assert kept() == [1, 1]
