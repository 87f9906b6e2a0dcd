"""Stages and notifications on Slurm."""

import json
import os
import signal

import pytest
from harness import slurm, wait_for
from stages import (
    check_the_manuals_study,
    note,
    start_the_manuals_study,
    states,
    study_with_a_failed_first_stage,
    write_version,
)

pytestmark = pytest.mark.cluster


def preempt(project, run):
    """Wait until a rank of each of the stage's jobs has started, and then have Slurm preempt them."""

    def have_started():
        jobs = [job for job in project.jobs(run) if job["state"] != "completed"]
        return jobs and all(job["logs"] and os.listdir(f"{job['logs']}/ranks") for job in jobs)

    wait_for(have_started, timeout=200)
    slurm("sbatch", "--wait", "-p", "high", "-N2", "--exclusive", "-o", "/dev/null", "--wrap", "true")


@pytest.mark.long
def test_a_study_survives_a_failure_in_its_first_stage_and_a_preemption_in_its_second(project):
    tuned = study_with_a_failed_first_stage(project, "-g", meanwhile=lambda: preempt(project, "ft"))
    assert [job["attempts"] for job in tuned] == [2] * 4


@pytest.mark.long
def test_stages_may_be_packed(project):
    launch = ["-g", "--app", write_version(project, 1), "hydra.launcher.pack=2", "--detach"]
    project.run(*launch, "--name=first", "lr=1,2,3", "gate=go")
    project.run(*launch, "--name=second", "--each=first", "start=${parent:out}")
    project.write("go", "")
    project.start("wait", "second").ends(timeout=120)
    assert [job["metrics"]["score"] for job in project.jobs("second")] == [1, 2, 3]


@pytest.mark.long
def test_a_stage_waits_on_when_its_terminal_is_gone_and_tells_its_end(project):
    launch = ["-g", "--app", write_version(project, 1)]
    project.run(*launch, "--name=first", "gate=go", "--detach")
    attached = project.start(*launch, "--name=second", "--after=first", "hydra.launcher.notify='cat >> told'")
    attached.shows("it waits for")
    attached.send_signal(signal.SIGHUP)
    attached.ends(130)
    project.run("cancel", "first")
    wait_for(lambda: "job 0 cancelled" in note(project, "second"))
    project.write("go", "")
    project.run("resume", "first", "--detach")
    told = project.path / "told"
    assert json.loads(wait_for(lambda: told.exists() and told.read_text()))["states"] == {"completed": 1}


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_manuals_study_ends_alike_after_a_failure_and_a_preemption(project):
    start_the_manuals_study(project, "-g").ends(timeout=400)
    undisturbed = check_the_manuals_study(project)

    study = start_the_manuals_study(project, "-g")
    wait_for(lambda: [each for each in project.processes() if "rank" in each.cmdline()])[0].kill()
    study.shows("failed). `resume` that run", timeout=200)
    wait_for(lambda: not {"pending", "running"} & set(states(project, "pre")))
    project.run("resume", "pre", "--detach")
    preempt(project, "tune")
    study.ends(timeout=400)
    assert [max(job["attempts"] for job in project.jobs(run)) for run in ("pre", "tune")] == [2, 2]
    assert check_the_manuals_study(project) == undisturbed
