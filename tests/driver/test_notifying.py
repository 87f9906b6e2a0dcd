"""`hydra.launcher.notify`, and `init`."""

import contextlib
import json
import os
import re
import shlex
import signal

import psutil
import pytest
from harness import wait_for
from stages import drivers

SCRIPT = """
    import os, sys, time
    if sys.argv[1] == "fails" and not os.path.exists("mended"):
        raise ValueError("$(touch pwned)")
    while sys.argv[1] == "stalls" and not os.path.exists("mended"):
        time.sleep(1000)
"""


def told(project):
    path = project.path / "told"
    return [json.loads(line) for line in path.read_text().splitlines(keepends=True)] if path.exists() else []


@pytest.mark.slow
def test_each_failure_stall_and_end_is_told_once(project):
    keys = ["hydra.launcher.notify='cat >> told'", "hydra.launcher.stall_report_s=1"]
    project.run(
        "-l", "--script", project.write("s.py", SCRIPT), *keys, "+case=fails,fine,stalls", "--detach", "--", "${case}"
    )
    wait_for(lambda: len(told(project)) == 2 and project.jobs()[1]["state"] == "completed")
    failed, stalled = sorted(told(project), key=lambda facts: facts["event"])
    assert (failed["event"], failed["job"]["number"], failed["name"]) == ("failed", 0, "s")
    assert "$(touch pwned)" in failed["text"]
    assert (stalled["event"], stalled["job"]["number"]) == ("stalled", 2)
    assert "s.py" in stalled["text"]

    others = set(project.processes()) - set(drivers(project))
    for signum in (signal.SIGSTOP, signal.SIGKILL):  # No one is left to record the last job's end.
        for process in others:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signum)
    wait_for(lambda: len(told(project)) == 4)
    assert told(project)[2]["job"]["failure"]["kind"] == "lost"
    assert told(project)[3]["states"] == {"failed": 2, "completed": 1}

    project.write("mended", "")
    project.run("resume")
    assert [facts.get("states") for facts in told(project)[4:]] == [{"completed": 3}]
    assert not (project.path / "pwned").exists()


def test_a_command_that_fails_is_reported_and_changes_nothing(project):
    done = project.run("-l", "--script", project.write("s.py", "pass"), "hydra.launcher.notify=no-such-mailer")
    assert re.search("notify exited with 127.*no-such-mailer", done.err)


FAILS_LATER = """
    import os, sys, time
    print("up")
    while not os.path.exists("go"):
        time.sleep(0.05)
    sys.exit(not os.path.exists("mended"))
"""
NOTIFY = "hydra.launcher.notify='cat >> told'"


def kill_driver(project):
    (driver,) = wait_for(lambda: drivers(project))
    driver.kill()
    wait_for(lambda: driver not in drivers(project))


@pytest.mark.long
def test_a_killed_driver_is_missed_and_resume_sends_what_it_owed(project):
    project.run("-l", "--script", project.write("s.py", FAILS_LATER), NOTIFY, "--detach")
    assert "has died" not in project.run("status").err
    kill_driver(project)
    project.write("go", "")
    assert "has died, so hydra.launcher.notify" in project.run("wait", code=1).err
    assert "has died, so hydra.launcher.notify" in project.run("status").err
    assert told(project) == []

    project.write("mended", "")
    project.run("resume")
    assert [facts["event"] for facts in told(project)] == ["failed", "ended", "ended"]
    assert "has died" not in project.run("status").err


@pytest.mark.slow
def test_resume_gives_a_live_run_a_new_driver_and_leaves_its_jobs_alone(project):
    project.run("-l", "--script", project.write("s.py", FAILS_LATER), NOTIFY, "--detach")
    kill_driver(project)
    assert "another takes its place" in project.run("resume").err
    project.write("go", "")
    wait_for(lambda: len(told(project)) == 2)
    assert project.jobs()[0]["attempts"] == 1


@pytest.mark.slow
def test_an_attached_command_replaces_its_killed_driver(project):
    launch = project.start("-l", "--script", project.write("s.py", FAILS_LATER), NOTIFY)
    launch.shows("up")
    kill_driver(project)
    project.write("go", "")
    assert "has died" not in launch.ends(1).err
    assert [facts["event"] for facts in told(project)] == ["failed", "ended"]


@pytest.mark.long
def test_init_writes_a_project_that_runs_and_overwrites_nothing(project):
    project.env["SLURM_CONF"] = os.devnull  # On a cluster, `init` also writes a site file, and advises other commands.
    project.write(".gitignore", "mine")
    launch, status = (shlex.split(line)[1:] for line in project.run("init").out.splitlines()[1:])
    project.run(*launch)
    assert project.run(*status).out.count("2 of 2") == 2
    assert project.jobs()[-1]["result"] > 0.9
    project.write("train.py", "edited")
    assert "nothing was written" in project.refused("init")
    assert [(project.path / name).read_text() for name in ("train.py", ".gitignore")] == ["edited", "mine"]
