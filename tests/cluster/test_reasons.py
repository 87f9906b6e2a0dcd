"""What `status` and the console say of a job that Slurm holds, or has preempted."""

import json

import pytest
from harness import slurm, wait_for

pytestmark = [pytest.mark.cluster, pytest.mark.long]


def test_a_preempted_job_says_so_and_was_not_ended_without_warning(project):
    body = """
        if os.environ.get("SLURM_RESTART_COUNT"):
            return
        if cfg.case == "lingers":  # It saves, and runs on until Slurm kills it.
            signal.signal(signal.SIGTERM, lambda *_: print("saved"))
        print("step 3/10")
        time.sleep(600)
    """
    launch = project.start("-g", "--nodes=2", "--app", project.app(body, "import signal"), "+case=lingers,ends")
    launch.shows("step 3/10", 4)
    assert [job["hosts"] for job in project.jobs()] == [["node1", "node2"]] * 2
    slurm("sbatch", "-p", "high", "-N2", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 8")
    wait_for(lambda: all(job["state"] == "pending" and job["note"] for job in project.jobs()), "the requeue")
    for job in project.jobs():
        assert job["note"].startswith("it was preempted, and waits to start again")
        assert "BeginTime" not in job["note"]
        assert (job["hosts"], job["progress"]["step"], job["progress"]["seconds_left"]) == ([], 3, None)
    assert "without warning" not in launch.ends().err
    assert "job 0 was stopped by Slurm" in launch.err


def test_a_held_job_says_why_and_a_wait_sees_it_die_in_the_queue(project):
    project.run("-g", "--detach", "--app", project.app("pass"), "+hydra.launcher.additional_parameters.hold=true")
    (job,) = json.loads(project.run("wait", "--timeout=1", "--json", code=124).out)["jobs"]
    assert job["note"] == "you have held it; `scontrol release` frees it (JobHeldUser)"
    waiting = project.start("wait", "--timeout=100")
    slurm("scancel", job["slurm_id"])
    waiting.ends(1)
