import sys

import pytest
from harness import RANDOM_EVERYTHING, lab, same_bits, slurm

pytestmark = pytest.mark.cluster


def preempt():
    slurm("sbatch", "-p", "high", "-N2", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 1")


@pytest.mark.timeout(900)
@pytest.mark.long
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
    assert preempted["attempts"] == 2
    assert same_bits(preempted, project.jobs()[0])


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


@pytest.mark.long
def test_a_short_limit_ends_nothing_early_and_counts_against_max_num_timeout(project):
    body = """
        began = time.time()
        while not (cfg.case == "saves" and orchestrate.should_stop()):
            time.sleep(0.1)
            if time.time() > began + {"fits": 48, "saves": 600}.get(cfg.case, 0 if RESTARTED else 600):
                return "done"
        print("saved after", int(time.time() - began))
    """
    app = project.app(body, "import orchestrate\nRESTARTED = 'SLURM_RESTART_COUNT' in os.environ")
    limits = ["hydra.launcher.timeout_min=1", "hydra.launcher.max_num_timeout=1"]
    done = project.run("-g", "--app", app, "+case=fits,saves,overruns", *limits, code=1)
    found = [(job["state"], job["attempts"]) for job in project.jobs()]
    assert found == [("completed", 1), ("stopped", 2), ("completed", 2)]
    assert done.err.count("reached its time limit, and is requeued") == 2
    assert all(int(line.split()[-1]) > 25 for line in done.out.splitlines())


@pytest.mark.long
def test_usr1_asks_a_program_to_save_and_harms_none(project):
    body = """
        if "SLURM_RESTART_COUNT" in os.environ:
            return "again"
        if cfg.case == "handles":
            signal.signal(signal.SIGUSR1, lambda *_: (print("handler"), time.sleep(2), sys.exit(0)))
        for step in range(10**6):
            if cfg.case == "asks" and orchestrate.should_stop():
                return
            if "go" in os.listdir():
                return "unharmed"
            print("ready") if step == 0 else time.sleep(0.1)
    """
    launch = project.start("-g", "--app", project.app(body, "import signal, orchestrate"), "+case=handles,asks,deaf")
    launch.shows("ready", 3)
    for job, scope in zip(project.jobs(), (["--full"], ["--batch"], []), strict=True):
        slurm("scancel", "--signal=USR1", *scope, job["slurm_id"])
    launch.shows("was stopped by Slurm", 2)
    project.write("go", "")
    assert launch.ends().out.count("handler") == 1
    assert [job["result"] for job in project.jobs()] == ["again", "again", "unharmed"]


@pytest.mark.long
def test_a_job_that_is_cancelled_while_it_saves_is_not_requeued(project):
    body = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGUSR2, lambda *_: (print("saving"), time.sleep(4), sys.exit(0)))
        print("ready")
        time.sleep(600)
    """
    launch = project.start("-g", "--app", project.app(body, "import signal"))
    launch.shows("ready")
    slurm("scancel", "--signal=USR2", id := project.jobs()[0]["slurm_id"])
    launch.shows("saving")
    slurm("scancel", id)
    launch.ends(1)
    assert [(job["state"], job["attempts"]) for job in project.jobs()] == [("cancelled", 1)]


@pytest.mark.long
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
    assert launch.ends().out.count("handler") == 1
    assert project.jobs()[0]["attempts"] == 2


@pytest.mark.long
def test_a_warning_harms_no_process_that_never_asked_for_it_and_waits_for_one_that_does(project):
    train = """
        import os, signal, subprocess, sys, time
        if "SLURM_RESTART_COUNT" not in os.environ:
            child = "print('ready'); import os, time\\nwhile 'go' not in os.listdir(): time.sleep(0.1)"
            subprocess.run([sys.executable, "-c", child], check=True)
            signal.signal(signal.SIGTERM, lambda *_: (print("saved"), sys.exit(0)))
            time.sleep(600)
    """
    project.write("train.py", train)
    (project.path / project.write("run.sh", f"#!/bin/bash\nset -e\n{sys.executable} train.py\n")).chmod(0o755)
    ways = {"script": "train.py", "exec": "./run.sh"}
    launches = {way: project.start("-g", "--name", way, f"--{way}", file) for way, file in ways.items()}
    for way, launch in launches.items():
        launch.shows("ready")
        slurm("scancel", "--signal=USR2", project.jobs(way)[0]["slurm_id"])
    project.write("go", "")
    for way, launch in launches.items():
        assert launch.ends().out.count("saved") == 1
        assert project.jobs(way)[0]["attempts"] == 2


@pytest.mark.long
def test_an_error_that_a_preemption_causes_is_a_note_and_the_job_is_requeued(project):
    body = """
        if "SLURM_RESTART_COUNT" in os.environ:
            return "again"
        signal.signal(signal.SIGTERM, lambda *_: None)
        helper = subprocess.Popen(["sleep", "600"])
        print("ready")
        raise ConnectionError(f"the helper has ended with {helper.wait()}")
    """
    launch = project.start("-g", "--app", project.app(body, "import signal, subprocess"))
    launch.shows("ready")
    preempt()
    assert "ConnectionError: the helper has ended with -15" in launch.ends().err
    assert [(job["result"], job["attempts"]) for job in project.jobs()] == [("again", 2)]


@pytest.mark.long
def test_a_job_restarts_on_a_node_that_has_come_back_before_slurm_missed_it(project):
    app = project.app("print('up')\nwhile os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n    time.sleep(1)")
    launch = project.start("-g", "--nodes=2", "--app", app, "hydra.launcher.max_restarts=1")
    launch.shows("up", 2)
    lab("crash", "node2")
    lab("revive", "node2")
    assert "rank 1 (node2, CPU) was lost" in launch.ends(timeout=90).err
