import pytest
from harness import RANDOM_EVERYTHING, same_bits, slurm

pytestmark = pytest.mark.cluster


def preempt():
    slurm("sbatch", "-p", "high", "-N2", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 1")


def test_the_built_in_task_preempted_ends_bit_identical_with_the_code_as_submitted(project):
    project.copy("interruptible.py")
    args = ["-g", "--nodes=2", *RANDOM_EVERYTHING]
    launch = project.start(*args)
    launch.shows("at the gate")
    project.write("interruptible.py", "raise SystemExit('edited after submission')")
    preempt()
    launch.shows("was stopped by Slurm")
    project.write("go", "")
    launch.ends()
    assert launch.out.count("saved at step") == launch.out.count("resuming from step") == 2
    assert launch.out.count("[rank 0] epoch 1/3") == 1
    preempted = project.jobs()[0]
    project.copy("interruptible.py")
    project.run(*args)
    assert preempted["attempts"] == 2 and same_bits(preempted, project.jobs()[0])


def test_a_program_with_a_handler_gets_the_signal_and_one_without_is_requeued_too(project):
    body = """
        if os.environ.get("SLURM_RESTART_COUNT"):
            return "again"
        if cfg.handles:
            signal.signal(signal.SIGTERM, lambda *_: (print("handler"), time.sleep(1.5), sys.exit(0)))
        print("ready")
        time.sleep(600)
    """
    launch = project.start("-g", "--app", project.app(body, "import signal"), "+handles=true,false")
    launch.shows("ready", 2)
    preempt()
    launch.shows("was stopped by Slurm", 2)
    assert "handler" in launch.ends().out
    assert [(job["result"], job["attempts"]) for job in project.jobs()] == [("again", 2)] * 2


def test_time_limits_count_against_max_num_timeout(project):
    body = """
        while not (cfg.saves and orchestrate.should_stop()):
            time.sleep(0.1)
    """
    limits = ["hydra.launcher.timeout_min=2", "hydra.launcher.max_num_timeout=1"]
    launch = project.start("-g", "--app", project.app(body, "import orchestrate"), "+saves=true,false", *limits)
    launch.shows("reached its time limit, and is requeued", 2, timeout=150)
    launch.ends(1)
    saves, does_not = project.jobs()
    assert (saves["attempts"], does_not["attempts"], does_not["failure"]["kind"]) == (2, 2, "timeout")
    assert saves["state"] == "stopped"


def test_a_signal_that_slurm_has_delivered_is_not_passed_on_again(project):
    body = """
        if not os.environ.get("SLURM_RESTART_COUNT"):
            signal.signal(signal.SIGUSR2, lambda *_: (print("handler"), time.sleep(2), sys.exit(0)))
            print("ready")
            time.sleep(600)
    """
    launch = project.start("-g", "--app", project.app(body, "import signal"))
    launch.shows("ready")
    slurm("scancel", "--signal=USR2", project.jobs()[0]["slurm_id"])
    assert launch.ends().out.count("handler") == 1 and project.jobs()[0]["attempts"] == 2
