"""What a script needs: a wait that returns, and JSON."""

import json
import time

import pytest
from harness import stand_in_gpus, wait_for
from made_runs import add_job, make_run, subcommand

from orchestrate.runs.records import Failure
from orchestrate.util.errors import Refused

WAITS = """
    import os, sys, time
    print("imported")
    assert sys.argv[1] != "fails"
    while not os.path.exists("go"):
        time.sleep(0.05)
    while not os.path.exists("end"):
        print("on")
        time.sleep(0.05)
"""


def test_a_stall_shows_for_as_long_as_it_lasts(project):
    script = project.write("waits.py", WAITS)
    project.run("-l", "--detach", "--script", script, "hydra.launcher.stall_report_s=1", "--", "waits")
    done = project.run("wait", "--until", "failed,stalled", "--json", code=1)
    state = json.loads(done.out)
    (job,) = state["jobs"]
    assert (state["event"], job["state"], job["stall"]["ranks"]) == ("stalled", "running", [0])
    assert job["stall"]["seconds"] >= 1
    assert "waits.py:" in job["stall"]["message"]
    assert "waits.py:" in done.err
    assert "1 stalled" in project.run("status", "--state", "stalled").out
    assert "(1 stalled)" in project.run("list").out
    (asked,) = json.loads(project.run("stacks", "--json").out)["jobs"]
    assert [(rank["rank"], rank["host"]) for rank in asked["ranks"]] == [(0, *job["hosts"])]
    assert "waits.py" in asked["ranks"][0]["stack"]

    project.write("go", "")
    wait_for(lambda: project.jobs()[0]["stall"] is None, "the stall's end")
    assert json.loads(project.run("wait", "--timeout", "0", "--json", code=124).out)["event"] == "timeout"
    project.write("end", "")
    assert json.loads(project.run("wait", "--until=stalled", "--timeout=200", "--json").out)["event"] == "ended"


@pytest.mark.long
def test_a_wait_returns_at_the_first_failure_and_the_other_jobs_go_on(project):
    sweep = ["--script", project.write("waits.py", WAITS), "+case=waits,fails", "--", "${case}"]
    project.run("-l", "-n1", "--detach", "--name=first", *sweep, env=stand_in_gpus(2))
    assert "job 1 failed" in project.run("wait", "--until", "failed", code=1).err
    assert [job["state"] for job in project.jobs()] == ["running", "failed"]
    assert "Did you mean 'stalled'" in project.refused("wait", "--until", "stall")
    assert "from 0" in project.refused("wait", "--timeout", "nan")

    project.run("-l", "--detach", "--name=second", "--after=first", *sweep)
    assert (
        json.loads(project.run("wait", "second", "--timeout=0.1", "--json", code=124).out)["stage"]["state"]
        == "pending"
    )
    project.run("cancel", "second")
    project.run("cancel", "first")


def test_a_dry_run_prints_only_its_plan_with_the_gpu_hours(project):
    app = ["--dry-run", "--json", "--app", project.app("pass", "print('imported')"), "+lr=1,2,3"]
    on_slurm = ["-g", "--nodes=2", "-n2", "hydra.launcher.gpus_per_node=2", "hydra.launcher.timeout_min=30"]
    plan = json.loads(project.run(*app, *on_slurm, "hydra.launcher.max_num_timeout=1").out)
    assert [(job["overrides"], job["gpus"], job["gpu_hours"]) for job in plan["jobs"]] == [
        ([f"+lr={lr}"], 4, 2) for lr in (1, 2, 3)
    ]
    assert (plan["gpu_hours"], plan["gpu_hours_with_retries"]) == (6, 12)
    without_limit = project.run(*app, "-l", "hydra.launcher.gpus_per_node=1", env=stand_in_gpus(1))
    assert json.loads(without_limit.out)["gpu_hours"] is None
    assert not (project.path / "outputs").exists()
    assert "goes with --dry-run" in project.refused("-l", "--json")


def test_a_metric_that_no_job_has_logged_hides_no_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    failure = Failure(0, "exception", "rank 0 raised Error: \x1b[1mdo this\x1b[0m\x1b[2J")
    add_job(make_run("early"), [], state="failed", failure=failure, time=time.time())
    assert r"raised Error: do this\x1b[2J" in subcommand("status", "early", "--metrics", "val_loss")
    assert "no job has logged 'val_loss'" in capsys.readouterr().err
    assert json.loads(subcommand("status", "early", "--json", "--metrics=val_loss:min"))["jobs"][0]["state"] == "failed"
    with pytest.raises(Refused, match="The jobs: 1 failed"):
        subcommand("status", "early", "--sort", "val_loss")


@pytest.mark.long
def test_resume_changes_variables_and_diff_shows_them(project):
    app = project.app("print(*(os.environ.get(name) for name in 'ABC'))\nassert os.environ['A'] == 'a, b' or cfg.n")
    variables = ["+hydra.job.env_set.A=1", "+hydra.job.env_set.B=2"]
    project.run("-l", "--name=run", "--app", app, "+n=0,1", *variables, code=1)
    assert "1 None 3" in project.run("resume", "~hydra.job.env_set.B", "+hydra.job.env_set.C=3", code=1).out
    assert "a, b None 3" in project.run("resume", "hydra.job.env_set.A='a, b'").out
    assert json.loads(project.run("diff", "run/0", "run/1", "--json").out)["config"] == {
        "n": {"first": 0, "second": 1},
        "hydra.job.env_set.A": {"first": "a, b", "second": "1"},
        "hydra.job.env_set.B": {"second": "2"},
        "hydra.job.env_set.C": {"first": "3"},
    }
    assert "one value" in project.refused("resume", "hydra.job.env_set.A=1,2")
    assert "plain value" in project.refused("resume", "hydra.job.env_set.A=${oc.env:HOME}")


@pytest.mark.long
def test_doctor_as_json(project):
    found = json.loads(project.run("doctor", "-l", "--json").out)
    assert found["ok"]
    assert any("torch" in finding["message"] for finding in found["findings"])
    broken = json.loads(project.run("doctor", "-l", "--json", "hydra.launcher.nodes=0", code=1).out)
    assert (broken["ok"], broken["findings"][-1]["level"]) == (False, "problem")
