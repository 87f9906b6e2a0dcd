"""Slurm may signal a rank before its guard. A program that obeys at once has not finished its work."""

import json
import sys

import pytest
from harness import log_of, slurm

pytestmark = pytest.mark.cluster
OBEYS = """
    import os, signal, sys, time
    def leave(*_):
        if sys.argv[1] == "restores":
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if sys.argv[1] == "raises":
            raise RuntimeError("told to stop")
        (os._exit if sys.argv[1] == "hard" else sys.exit)(0)
    signal.signal(signal.SIGTERM, leave)
    time.sleep(3)  # The guard looks for a handler once a second.
    print("up")
    time.sleep(600)
"""


def test_a_handler_that_ends_the_program_at_once_never_passes_for_its_own_end(project):
    sweep = ["+way=exits,hard,restores,raises", "+n=0,1", "hydra.launcher.pack=8"]
    launch = project.start("-g", "--script", project.write("s.py", OBEYS), *sweep, "--", "${way}")
    launch.shows("] up", 8)
    slurm("scancel", project.jobs()[0]["slurm_id"])
    launch.ends(1)
    assert [job["state"] for job in project.jobs()] == ["cancelled"] * 8


def test_a_signal_that_reaches_the_guard_just_after_the_programs_end_counts_if_it_had_a_handler_for_that(project):
    script = """
        import atexit, os, signal, sys
        signal.signal(signal.SIGTERM, print)
        atexit.register(os.kill, os.getppid(), signal.Signals[sys.argv[1]])
    """
    sweep = ["+signal=SIGTERM,SIGUSR1", "hydra.launcher.pack=2", "--", "${signal}"]
    project.run("-g", "--script", project.write("s.py", script), *sweep, code=1)
    assert [job["state"] for job in project.jobs()] == ["stopped", "completed"]


def test_a_program_that_finishes_is_completed_and_only_one_with_a_handler_was_in_doubt(project):
    script = "import signal, sys\nif sys.argv[1] == '1':\n    signal.signal(signal.SIGTERM, print)"
    project.run("-g", "--script", project.write("s.py", script), "+n=0,1", "hydra.launcher.pack=2", "--", "${n}")
    assert [json.loads(log_of(job, "ranks/0.exit"))["is_in_doubt"] for job in project.jobs()] == [False, True]


def test_a_packed_job_has_its_grace_although_its_wrapper_dies_of_the_stop(project):
    body = "orchestrate.should_stop()\nprint('up')\nwhile not orchestrate.should_stop():\n    time.sleep(0.1)\n"
    app = project.app(f"{body}time.sleep(2)\nopen('saved', 'w').close()", "import orchestrate")
    wrapper = "hydra.launcher.wrapper='sh " + project.write("wrap.sh", '"$@"\nexit') + "'"
    launch = project.start(
        "-g", "--app", app, "hydra.launcher.pack=2", wrapper, f"hydra.launcher.python={sys.executable}"
    )
    launch.shows("] up")
    slurm("scancel", project.jobs()[0]["slurm_id"])
    launch.ends(1)
    assert (project.path / "saved").exists()
