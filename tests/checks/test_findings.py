"""Where a finding shows, and the settings. The program has no torch, and writes the report that a check would."""

import json
import sys

import pytest

import orchestrate

PROGRAM = """
    import os, sys, time
    from orchestrate.checks.reports import Mistake, Outbox

    Outbox().send(Mistake("zero_lr", 7, "the [bold]rate[/bold] is \\x1b[2Jzero."))
    if sys.argv[1] == "crashes" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.exit(3)
    while sys.argv[1] == "waits" and not os.path.exists("go"):
        time.sleep(0.05)
"""
MESSAGE = "at step 7, on rank 0, the [bold]rate[/bold] is \x1b[2Jzero."
FINDING = {"check": "zero_lr", "step": 7, "ranks": [0], "message": MESSAGE}
QUICK = "hydra.launcher.stall_report_s=4"  # The guard then passes reports on every 0.4 s.


def launch(project, how, *settings):
    return project.start("-l", "--script", project.write("train.py", PROGRAM), QUICK, *settings, "--", how)


def test_a_finding_shows_once_and_everywhere(project):
    notify = f"hydra.launcher.notify='{sys.executable} told.py'"
    project.write("told.py", "import sys\nopen('told.jsonl', 'a').write(sys.stdin.read())\n")
    done = launch(project, "crashes", notify, "hydra.launcher.max_restarts=1").ends()
    assert done.err.count("zero_lr: at step 7") == 1
    assert "'hydra.launcher.checks_off=[zero_lr]'" in done.err
    (job,) = project.jobs()
    assert job["attempts"] == 2
    assert job["findings"] == [FINDING]
    assert orchestrate.Run(job["run"]).jobs[0].findings == [FINDING]
    told = [json.loads(line) for line in (project.path / "told.jsonl").read_text().splitlines()]
    assert [each["event"] for each in told] == ["finding", "ended"]
    assert told[0]["text"].endswith(f"job 0: zero_lr: {MESSAGE}")
    assert r"zero_lr: at step 7, on rank 0, the [bold]rate[/bold] is \x1b[2Jzero." in project.run("status").out
    assert "at step 7" in project.run("status", "--markdown").out


def test_a_running_job_has_its_finding(project):
    running = launch(project, "waits")
    running.shows("zero_lr")
    (job,) = project.jobs()
    assert job["state"] == "running"
    assert job["findings"] == [FINDING]
    (project.path / "go").touch()
    running.ends()


@pytest.mark.parametrize("how", ["waits", "ends"])
def test_under_fail_the_job_ends_with_it_and_is_not_restarted(project, how):
    done = launch(project, how, "hydra.launcher.checks=fail", "hydra.launcher.max_restarts=2").ends(1)
    assert done.err.count("zero_lr: at step 7") == 1
    (job,) = project.jobs()
    assert job["failure"]["kind"] == "check"
    assert job["failure"]["rank"] == 0
    assert job["failure"]["message"] == f"zero_lr: {MESSAGE}"
    assert job["findings"] == [FINDING]
    assert job["warnings"] == []
    assert job["attempts"] == 1


@pytest.mark.slow
def test_a_check_that_is_off_leaves_the_others_on(project):
    program = """
        import torch

        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model[0].parameters(), 1e-9)
        while True:
            model(torch.randn(4, 2)).sum().backward()
            optimizer.step()
    """
    settings = ["hydra.launcher.checks=fail", "hydra.launcher.checks_off=[gradients_kept]", QUICK]
    project.run("-l", "--script", project.write("train.py", program), *settings, code=1)
    assert [finding["check"] for finding in project.jobs()[0]["findings"]] == ["not_optimized"]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("checks=off", "Set it to one of fail, none, warn"),
        ("checks_off=[same_ordre]", "Did you mean 'same_order'?"),
        ("checks_off=[all]", "set hydra.launcher.checks=none"),
    ],
)
def test_a_bad_setting_is_refused(project, setting, words):
    script = project.write("train.py", "")
    assert words in project.refused("-l", "--script", script, f"hydra.launcher.{setting}")
