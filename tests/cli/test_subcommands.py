import importlib.metadata
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, wait_for

LOGS = """
    for step in range(3):
        orchestrate.log(step=step, loss=cfg.lr * (3 - step) + cfg.seed)
    assert cfg.lr < 3 or os.path.exists("fixed"), "diverged"
    return {"version": VERSION}
"""
TOP = "import orchestrate\nVERSION = 1"


@pytest.fixture(scope="module")
def sweep(shared_project):
    app = shared_project.app(LOGS, TOP)
    overrides = ["+lr=2,1,3", "+seed=0,1", "+note='\x1b[2J[red]'", "hydra.sweeper.max_batch_size=2"]
    return shared_project.run("-l", "--app", app, *overrides, "--name=grid", code=1)


def test_one_failure_does_not_end_a_sweep(shared_project, sweep):
    jobs = shared_project.jobs("grid")
    assert [job["state"] for job in jobs] == ["completed"] * 4 + ["failed"] * 2
    assert (jobs[1]["metrics"], jobs[1]["result"], jobs[1]["failure"]) == ({"loss": 3}, {"version": 1}, None)
    assert "job 5 failed in the same way" in sweep.err
    assert "python launch.py resume outputs/grid/" in sweep.err
    assert "\x1b" not in sweep.err


def test_status_shows_what_differs_and_sorts(shared_project, sweep):
    rows = shared_project.run("status", "--sort", "loss").out.splitlines()
    assert rows[0].endswith("4 completed, 2 failed")
    assert rows[2].split()[:4] == ["2", "+lr=1", "+seed=0", "completed"]
    assert "Did you mean 'loss'" in shared_project.refused("status", "--sort", "los")


def test_status_groups_over_seeds(shared_project, sweep):
    groups = shared_project.status("--group", "--sort", "loss")["groups"]
    assert [(g["metrics"].get("loss"), g["completed"]) for g in groups] == [(1.5, 2), (2.5, 2), (None, 0)]
    assert groups[0]["deviations"]["loss"] == pytest.approx(0.5**0.5)
    assert "1.5 ± 0.71" in shared_project.run("status", "--group").out


def test_the_public_fields_are_these(shared_project, sweep):
    status = shared_project.status("--group")
    assert status.keys() >= {"name", "dir", "format", "created", "git_commit", "git_dirty", "jobs", "groups"}
    fields = {"number", "state", "overrides", "dir", "result", "metrics", "failure", "attempts", "seconds", "logs"}
    assert status["jobs"][0].keys() >= fields
    assert status["jobs"][0]["note"] is status["jobs"][0]["slurm_id"] is None
    assert status["groups"][0].keys() >= {"overrides", "jobs", "completed", "metrics", "deviations"}
    assert shared_project.run("--version").out.strip() == importlib.metadata.version("hydra-orchestrate")


@pytest.mark.long
def test_list_logs_and_plot(shared_project, sweep):
    assert "4 completed, 2 failed" in shared_project.run("list").out
    assert "diverged" in shared_project.run("logs", "grid", "--job", "4").err
    shared_project.run("plot", "-o", "loss.png")
    assert (shared_project.path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("flags", "version"), [([], 1), (["--current-code"], 2)])
def test_resume_reruns_only_what_did_not_complete(project, flags, version):
    body = "assert cfg.n == 0 or os.path.exists('fixed')\nreturn [VERSION, os.environ['ORCHESTRATE_JOB_DIR'][-1]]"
    project.run("-l", "--app", project.app(body, "VERSION = 1"), "+n=0,1", code=1)
    project.app(body, "VERSION = 2")
    project.write("fixed", "")
    assert "only hydra.launcher settings" in project.refused("resume", "n=3")
    project.run("resume", *flags, "hydra.launcher.timeout_min=5")
    assert [(job["attempts"], job["result"]) for job in project.jobs()] == [(1, [1, "0"]), (2, [version, "1"])]
    assert "nothing to resume" in project.run("resume").err


def test_a_sweep_that_was_recorded_only_in_part_has_no_jobs(project):
    launch = ["-l", "--app", project.app("pass"), "+n=0,1,2", "hydra.sweep.dir=run"]
    (in_the_way := project.path / "run/.orchestrate/submissions/2.0.json").mkdir(parents=True)
    project.refused(*launch)
    in_the_way.rmdir()
    assert (in_the_way.parent / "1.0.json").exists()
    assert project.jobs("run") == []
    assert "launch again" in project.refused("resume", "run")
    assert "launch again" in project.refused("logs", "run")
    project.run(*launch)
    assert [job["state"] for job in project.jobs("run")] == ["completed"] * 3


def test_a_detached_sweep_is_followed_and_cancelled_from_other_shells(project):
    app = project.app("print('working on', cfg.n)\ntime.sleep(600)")
    said = project.run("-l", "--app", app, "+n=0,1,2", "hydra.launcher.array_parallelism=1", "--detach").err
    assert "logs -f" in said
    follower = project.start("logs", "-f")
    follower.shows("[job 0 rank 0] working on 0")
    project.run("cancel", "--job", "0")
    follower.shows("[job 1 rank 0] working on 1")
    assert [job["state"] for job in project.jobs()] == ["cancelled", "running", "pending"]
    project.run("cancel")
    follower.ends(1)
    assert [(job["state"], job["attempts"]) for job in project.jobs()] == [("cancelled", 1)] * 2 + [("cancelled", 0)]


@pytest.fixture
def old_run(project):
    """A run folder of format 1. Every later version must read it."""
    return shutil.copytree(ROOT / "tests/fixtures/run-format-1", project.path / "moved here")


def test_a_run_of_format_1_is_read_whole(project, old_run):
    jobs = project.jobs(old_run)
    assert [(job["state"], job["overrides"]) for job in jobs] == [("completed", ["+n=0"]), ("failed", ["+n=1"])]
    assert (jobs[0]["result"], jobs[0]["metrics"], jobs[0]["dir"]) == ({"n": 0}, {"loss": 0.5}, str(old_run / "0"))
    assert (jobs[1]["failure"]["rank"], jobs[1]["failure"]["kind"]) == (1, "exception")
    assert "[job 0 rank 1] hello from 1" in project.run("logs", old_run).out


def test_a_run_of_format_1_resumes(project, old_run):
    record = old_run / ".orchestrate/launches/0/program.json"
    here = {"cwd": str(project.path), "target": str(project.path / project.copy("recorded.py")), "sys_path": sys.path}
    record.write_text(json.dumps(json.loads(record.read_text()) | here))
    project.write("fixed", "")
    project.run("resume", old_run)
    assert [(job["result"], job["attempts"]) for job in project.jobs(old_run)] == [({"n": 0}, 1), ({"n": 1}, 2)]


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("run.json", '{"format": 2, "name": "", "created": 0}', "Upgrade"),
        ("run.json", '{"format": 1, "na', "run.json is damaged"),
    ],
)
def test_a_newer_or_truncated_run_gets_a_clear_message(project, old_run, file, content, words):
    (old_run / ".orchestrate" / file).write_text(content)
    assert words in project.refused("status", old_run)
    assert words in project.refused("logs", old_run)


def test_the_reading_subcommands_unpickle_nothing(project, old_run):
    run = Path(shutil.copytree(old_run, project.path / "outputs/old/run"))
    trap = b"cos\nmkdir\n(S'%s'\ntR." % bytes(project.path / "unpickled")
    for path in run.rglob("*.pkl"):
        path.write_bytes(trap)
    assert "1 completed, 1 failed" in project.run("list").out
    project.run("status")
    project.run("logs")
    project.run("wait", code=1)
    assert not (project.path / "unpickled").exists()
    pickle.loads(trap)
    assert (project.path / "unpickled").exists()


def test_cancel_never_signals_a_process_that_has_taken_a_dead_ones_id(project):
    project.run("-l", "--app", project.app("pass"), "hydra.sweep.dir=run")
    attempt = project.path / "run/.orchestrate/attempts/0.0"
    (attempt / "verdict.json").unlink()
    with subprocess.Popen(["sleep", "60"]) as bystander:
        record = json.loads((attempt / "attempt.json").read_text())
        record["supervisor"]["pid"] = bystander.pid
        (attempt / "attempt.json").write_text(json.dumps(record))
        wait_for(lambda: not project.processes())
        assert "nothing to cancel" in project.run("cancel").out
        assert bystander.poll() is None
        bystander.kill()
