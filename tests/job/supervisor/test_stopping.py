import re
import signal
import subprocess
import sys

import pytest
from harness import ROOT, stand_in_gpus, wait_for

pytestmark = pytest.mark.slow
STARTS_THINGS = """
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    subprocess.run("sleep 600 &", shell=True)
    print("started")
    time.sleep(cfg.get("seconds", 600))
"""
COOPERATES = """
    me = orchestrate.init()
    for step, batch in enumerate(torch.utils.data.DataLoader(range(10**6), num_workers=1)):
        if orchestrate.should_stop():
            print("saved at", step)
            return
        if step == 3:
            print("training")
        time.sleep(0.01 * (1 + rank))  # no collective keeps the ranks in step
        if step % 20 == 0:
            torch.distributed.barrier()
"""


def start(project, *more, **options):
    launch = project.start("-l", "-n2", "--app", project.app(STARTS_THINGS, "import subprocess"), *more, **options)
    launch.shows("started", 2)
    return launch


def test_success_leaves_nothing_running(project):
    start(project, "+seconds=0").ends(0)
    project.is_left_clean()


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_the_launchers_end_ends_everything(project, signum):
    launch = start(project, "+n=1,2")
    launch.send_signal(signum)
    launch.ends(-9 if signum == signal.SIGKILL else 130)
    project.is_left_clean()
    assert [job["state"] for job in project.jobs()] == ["cancelled", "cancelled"]


@pytest.mark.parametrize("depth", ["queue", "supervisor", "guard"])
def test_a_helpers_death_ends_the_job_and_all_below_it(project, depth):
    (temporary := project.path / "tmp").mkdir()
    launch = start(project, env={"TMPDIR": str(temporary)})
    (helper,) = (p for p in project.processes() if p.ppid() == launch.pid)
    for _ in range(["queue", "supervisor", "guard"].index(depth)):
        helper = helper.children()[0]
    helper.kill()
    launch.ends(1)
    project.is_left_clean()
    assert not list(temporary.iterdir())
    (job,) = project.jobs()
    assert job["state"] == "cancelled" if depth == "queue" else job["failure"]["kind"] == "lost"


def test_a_ctrl_c_that_is_swallowed_during_start_up_still_starts_nothing(project):
    top = "try:\n    print('importing', flush=True)\n    time.sleep(600)\nexcept BaseException:\n    pass"
    launch = project.start("-l", "--app", project.app("pass", top), "hydra.sweep.dir=run")
    launch.shows("importing")
    launch.send_signal(signal.SIGINT)
    launch.ends(130, timeout=60)
    assert project.jobs("run") == []


def test_under_nohup_a_hang_up_changes_nothing(project):
    app = project.app("print('started')\nwhile not os.path.exists('go'):\n    time.sleep(0.05)")
    launch = project.spawn("nohup", sys.executable, ROOT / "launch.py", "-l", "--app", app)
    launch.shows("started")
    launch.send_signal(signal.SIGHUP)
    assert project.jobs()[0]["state"] == "running"
    project.write("go", "")
    launch.ends(0)


def test_should_stop_turns_true_at_one_step_on_all_ranks_at_a_time_limit_and_at_ctrl_c(project):
    app = project.app(COOPERATES, top="import torch, orchestrate")
    launch = project.start("-l", "-n3", "--app", app, "+limit=0.1,60", "hydra.launcher.timeout_min=${limit}")
    launch.shows("job 0 stopped")
    for rank in range(3):
        launch.shows(f"[job 1 rank {rank}] training")
    launch.send_signal(signal.SIGINT)
    launch.ends(130)
    for job in range(2):
        steps = re.findall(rf"job {job} rank \d\] saved at (\d+)", launch.out)
        assert len(steps) == 3
        assert len(set(steps)) == 1
    assert [job["state"] for job in project.jobs()] == ["stopped"] * 2
    assert "resume" in launch.err


def test_a_programs_own_handler_has_its_grace_and_a_second_ctrl_c_ends_that(project):
    app = project.app(
        "signal.signal(signal.SIGINT, lambda *_: print('saving'))\nprint('ready')\ntime.sleep(600)", "import signal"
    )
    launch = project.start("-l", "--app", app, "hydra.launcher.stop_grace_s=500")
    launch.shows("ready")
    launch.send_signal(signal.SIGINT)
    launch.shows("saving")
    assert project.jobs()[0]["state"] == "running"
    launch.send_signal(signal.SIGINT)
    launch.ends(130, timeout=30)


def test_a_program_that_outstays_its_time_and_its_grace_fails(project):
    app = project.app("signal.signal(signal.SIGTERM, signal.SIG_IGN)\ntime.sleep(600)", "import signal")
    project.run("-l", "--app", app, "hydra.launcher.timeout_min=0.03", "hydra.launcher.stop_grace_s=0.5", code=1)
    assert project.jobs()[0]["failure"]["kind"] == "timeout"


def test_a_run_whose_processes_all_died_is_not_shown_as_running(project):
    launch = project.start("-l", "--app", project.app("print('up')\ntime.sleep(600)"), stdin=subprocess.DEVNULL)
    launch.shows("up")
    everything = project.processes()
    for action in ("suspend", "kill"):
        for process in everything:
            getattr(process, action)()
    launch.wait()
    wait_for(lambda: not project.processes())
    assert project.jobs()[0]["failure"]["kind"] == "lost"


@pytest.mark.slow
def test_a_handler_of_the_programs_own_beside_should_stop_does_not_pass_for_its_end(project):
    body = """
        flags = []
        handler = (lambda *_: flags.append(1)) if cfg.case == "flag" else lambda *_: sys.exit(0)
        signal.signal(signal.SIGTERM, handler)
        orchestrate.should_stop()
        if cfg.case == "replaces":
            signal.signal(signal.SIGTERM, handler)
        print("up")
        while not flags:
            time.sleep(0.1)
    """
    app = project.app(body, "import signal, torch, orchestrate")
    launch = project.start("-l", "--app", app, "+case=exits,flag,replaces", env=stand_in_gpus(3))
    launch.shows("] up", 3)
    project.run("cancel")
    launch.ends(1)
    assert [job["state"] for job in project.jobs()] == ["cancelled"] * 3
