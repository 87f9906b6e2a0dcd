"""A rank that never calls its supervisor leaves no record. The verdict must not guess, and must quote the reason."""

import sys

import pytest
from harness import verdict_of, wait_for

FAILS_ON_NODE_2 = """
    if [ "$SLURMD_NODENAME" = node2 ]; then
        until ls | grep -q "^$1$"; do sleep 0.1; done
        echo "no such image" >&2
        # srun may drop a task's last words as it ends the step.
        for _ in $(seq 200); do grep -qs "no such image" outputs/*/*/.submitit/*/*_log.err && break; sleep 0.1; done
        exit 3
    fi
    [ "$1" = up ] || exec sleep 600
    shift
    exec "$@"
"""
SLEEPS = "import time\nopen('up', 'w').close()\nprint('up')\ntime.sleep(600)"


def wrapped(project, script, *arguments):
    wrapper = " ".join(["sh", project.write("wrap.sh", script), *arguments])
    program = ["--script", project.write("sleeps.py", SLEEPS)]
    return [*program, f"hydra.launcher.wrapper='{wrapper}'", f"hydra.launcher.python={sys.executable}"]


def test_each_verdict_quotes_what_its_own_wrapper_has_said(project):
    launch = wrapped(project, 'echo "no image $1" >&2; exit 3', "${n}")
    project.run("-l", *launch, "+n=1,2", "hydra.launcher.array_parallelism=1", code=1)
    for n, job in enumerate(project.jobs(), start=1):
        assert job["failure"]["message"] == "rank 0 never started"
        assert verdict_of(job)["detail"].endswith(f"queue.log:\n  no image {n}")


@pytest.mark.slow
def test_a_stop_while_a_wrapper_is_slow_is_no_failure(project):
    launch = project.start("-l", *wrapped(project, "touch wrapped; exec sleep 600"), "hydra.launcher.stop_grace_s=0.1")
    wait_for((project.path / "wrapped").exists)
    launch.terminate()
    launch.ends(130)
    assert project.jobs()[0]["state"] == "cancelled"


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("awaited", "rank", "message"), [("up", 1, "rank 1 never started"), ("wrap.sh", None, "ranks 0-1 never started")]
)
def test_a_task_that_dies_on_one_node_fails_the_job_and_no_other_rank_is_blamed(project, awaited, rank, message):
    said = project.run("-g", "--nodes=2", *wrapped(project, FAILS_ON_NODE_2, awaited), code=1).err
    (job,) = project.jobs()
    assert (job["state"], job["failure"]["rank"], job["failure"]["message"]) == ("failed", rank, message)
    assert "node2: task 1: Exited with exit code 3" in said
    assert "excluded" not in said
    assert "no such image" in verdict_of(job)["detail"]
    assert "no such image" in said
