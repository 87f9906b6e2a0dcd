"""One damaged or stray file is the trouble of one job at most."""

import os
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.slow
BODY = "orchestrate.log(loss=cfg.n)\nassert cfg.n == 0 or os.path.exists(os.environ.get('FIXED', ''))"


@pytest.fixture(scope="module")
def original(shared_project):
    app = shared_project.app(BODY, "import orchestrate")
    shared_project.run("-l", "--app", app, "+n=0,1,2", "hydra.sweep.dir=run", code=1)
    return shared_project.path / "run"


@pytest.fixture
def meta(project, original):
    project.env["FIXED"] = "/"
    return shutil.copytree(original, project.path / "outputs/a/run") / ".orchestrate"


def cut(path):
    path.write_bytes(path.read_bytes()[:20])


def states(project):
    return [job["state"] for job in project.jobs()]


@pytest.mark.parametrize("damage", [cut, os.unlink])
def test_a_job_without_its_record_stays_in_sight_and_blocks_no_other(project, meta, damage):
    damage(meta / "submissions/1.0.json")
    assert states(project) == ["completed", "failed", "failed"]
    assert "submissions/1.0.json is" in project.run("status").out
    assert "submissions/1.0.json is" in project.run("logs").err
    assert "job 1 cannot be resumed" in project.run("resume", code=1).err
    assert states(project) == ["completed", "failed", "completed"]
    project.run("resume", code=1)


def test_a_job_with_a_damaged_verdict_is_unknown_and_runs_again(project, meta):
    cut(meta / "attempts/0.0/verdict.json")
    assert states(project) == ["unknown", "failed", "failed"]
    project.run("resume", "--job", "0-1,1", "--job", "0")
    assert [job["attempts"] for job in project.jobs()] == [2, 2, 1]


def test_caches_and_stray_files_block_nothing(project, meta):
    for name in ("metrics/0/summary.json", "attempts/1.0/attempt.json", "attempts/0.0/ranks/0.placement"):
        cut(meta / name)
    for name in ("attempts/0.0.tgz", "attempts/notes", "jobs/0 copy.json", "metrics/0/old.jsonl", "launches/x"):
        (meta / name).write_text("stray")
    (meta / "attempts/0.0/ranks/x.exit").write_text("stray")
    shutil.move(meta / "attempts/2.0", meta / "attempts/2.0.bak")
    assert [job["metrics"] for job in project.jobs()] == [{"loss": n} for n in range(3)]
    assert "1 completed" in project.run("list").out
    project.run("logs")
    project.run("resume")
    assert states(project) == ["completed"] * 3


def test_a_metrics_name_cannot_steer_the_terminal(project, meta):
    (meta / "metrics/1/1.jsonl").write_text('{"step": 0, "metrics": {"a\\u001b[2J\\n": 1}}\n')
    plotted = project.run("plot", "-m", "a\x1b[2J\n")
    said = [project.refused("status", "--sort", "a"), project.refused("plot", "-m", "a"), plotted.out + plotted.err]
    assert all("\x1b" not in text and "[2J" in text for text in said)


@pytest.mark.parametrize("is_moved", [True, False])
def test_a_live_run_whose_folder_goes_says_so_and_ends(project, is_moved):
    app = project.app("print('up')\ntime.sleep(600)")
    launch = project.start("-l", "-n2", "--app", app, "+n=0,1", "hydra.sweep.dir=run")
    launch.shows("up", 2)
    os.rename(project.path / "run", project.path / "moved")
    if not is_moved:
        shutil.rmtree(project.path / "moved", ignore_errors=True)
    assert "run was moved or deleted" in launch.ends(1).err
    project.is_left_clean(15)
    if is_moved:
        assert "was moved away" in project.jobs("moved")[0]["failure"]["message"]


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting needs root")
@pytest.mark.parametrize("write", ["logging.warning('x' * 9000)", "os.system('head -c 9000 /dev/zero'); time.sleep(1)"])
def test_a_disk_that_is_full_for_a_moment_is_mentioned(project, write):
    body = f"os.system('cat /dev/zero > disk/filler')\n{write}\nos.unlink('disk/filler')"
    (disk := project.path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], check=True)
    try:
        done = project.run("-l", "--app", project.app(body, "import logging"), "hydra.sweep.dir=disk/run")
        assert "may have gaps" in done.err
        assert "may have gaps" in project.jobs()[0]["warnings"][0]
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
