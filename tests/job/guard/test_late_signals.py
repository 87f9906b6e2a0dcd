"""Slurm may signal a rank before its guard. A program that obeys at once has not finished its work."""

import sys

import pytest
from harness import slurm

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


BRIEF = """
    import os, signal, subprocess, sys, time
    way, id = sys.argv[1], f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    def leave(signum, _):
        signal.signal(signum, signal.SIG_DFL)
        time.sleep(2 if way == "warned" else 0)
        sys.exit(0)
    if "SLURM_RESTART_COUNT" in os.environ:
        sys.exit("it was known not to have finished")
    if way == "child":  # It has no handler, and takes the end of its child for the end of the work.
        subprocess.run(f"scancel {id}; exec sleep 60", shell=True)
        sys.exit(0)
    signal.signal(signal.SIGUSR1 if way == "warned" else signal.SIGTERM, leave)
    os.system(f"scancel {id} " + {"cancelled": "", "warned": "--signal=USR1", "terminated": "--signal=TERM"}[way])
    time.sleep(60)
"""


@pytest.mark.parametrize(
    ("ways", "times"),
    [("cancelled,child", 2), pytest.param("cancelled,child,warned,terminated", 6, marks=pytest.mark.long)],
)
def test_a_job_that_slurm_has_signalled_is_never_completed_however_brief_its_handler(project, ways, times):
    sweep = [f"+way={ways}", f"+n=range({times})", "hydra.launcher.array_parallelism=4", "--", "${way}"]
    project.run("-g", "--script", project.write("s.py", BRIEF), *sweep, code=1)
    assert "completed" not in [job["state"] for job in project.jobs()]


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
