"""`max_failures`."""

import pretend
import pytest
from harness import slurm, wait_for

from orchestrate.backends import failure_limit
from orchestrate.runs import status
from orchestrate.runs.records import State

BODY = "assert cfg.n == 1 or os.path.exists('fixed')"
SWEEP = ["+n=range(6)", "hydra.launcher.max_failures=2", "hydra.launcher.array_parallelism=1"]
STOPPED_EARLY = ["failed", "completed", "failed", "cancelled", "cancelled", "cancelled"]


def test_no_job_starts_after_so_many_failures_and_resume_starts_the_rest(project):
    done = project.run("-l", "--app", project.app(BODY), *SWEEP, code=1)
    assert [job["state"] for job in project.jobs()] == STOPPED_EARLY
    assert "jobs 3-5: not started, as jobs 0, 2 had failed (max_failures=2)" in done.err
    project.write("fixed", "")
    project.run("resume")


def test_running_jobs_go_on_and_earlier_submissions_do_not_count(tmp_path):
    run = pretend.new_run(tmp_path)
    pretend.end(pretend.begin(run, *pretend.submit(run, pretend.job(0))), State.FAILED)
    jobs = pretend.submit(run, *(pretend.job(number, max_failures=2) for number in range(1, 5)))
    folders = [pretend.begin(run, job) for job in jobs[:3]]

    def states_after_failure_of(index):
        pretend.end(folders[index], State.FAILED)
        failure_limit.enforce(run, jobs[index])
        return [each.state.value for each in status.read_all(run, [3, 4]).values()]

    assert states_after_failure_of(0) == ["running", "pending"]
    assert states_after_failure_of(1) == ["running", "cancelled"]


@pytest.mark.long
def test_a_search_starts_no_more_trials(project):
    search = ["--search=7", "--maximize=result", "+n=interval(2,3)", *SWEEP[1:]]
    assert "max_failures" in project.run("-l", "--app", project.app(BODY), *search, code=1).err
    assert [job["state"] for job in project.jobs()] == ["failed"] * 2
    project.write("fixed", "")
    project.run("resume", "hydra.job.env_set.A=1", code=1)  # No trial has a result.
    assert [job["state"] for job in project.jobs()] == ["completed"] * 7


@pytest.mark.long
@pytest.mark.cluster
@pytest.mark.parametrize("packing", [[], ["hydra.launcher.pack=1"]])
def test_slurm_is_left_with_none_of_them_although_nobody_watches(project, packing):
    project.run("-g", "--detach", "--app", project.app(BODY), *SWEEP, *packing)
    project.run("wait", code=1)
    assert [job["state"] for job in project.jobs()] == STOPPED_EARLY
    wait_for(lambda: not slurm("squeue", "-h"), "an empty queue", timeout=20)
