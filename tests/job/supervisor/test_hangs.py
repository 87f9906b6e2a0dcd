import signal
import time

import pytest
from case_sweeps import marked, selected
from harness import log_of, stand_in_gpus, verdict_of, wait_for

pytestmark = pytest.mark.slow
IMPATIENT = ["hydra.launcher.stall_report_s=2", "hydra.launcher.stall_kill_s=3"]
HANGS = {
    "own_code": ["has not entered all_reduce #2", "in hold_up: time.sleep(600)  # in its own code"],
    "deep": ["has not entered all_reduce #2002", "# in its own code"],
    "polling": ["has not entered all_reduce #2", "in hold_up"],
    "gil": ["has not entered all_reduce #2", "# with the GIL held"],
    "sigstop": ["suspended by a signal (SIGSTOP)"],
    "mismatch": ["has not entered all_reduce #2", "is in broadcast #2"],
    "never_joins": ["never reached init_process_group", "# before joining"],
    "worker": ["waiting for loader worker 1", "in __getitem__: threading.Event().wait()  # in the worker"],
    "short_epoch": ["ran out of batches after 4"],
    "torch_timeout": ["# in its own code"],
}
HEALTHY = ["computes", "compiles", "saves", "slow_loop", "debugger", "all_sleep"]
# test_generated_stalls.py has a poll, a slow loop and children that work.
LONG = {"deep", "polling", "compiles", "slow_loop"}


@pytest.fixture(scope="module")
def sweep(shared_project, request):
    app = shared_project.copy("hangs.py")
    cases = ",".join(dict.fromkeys(["own_code", "worker", *selected(request, [*HANGS, *HEALTHY])]))
    done = shared_project.run("-l", "-n3", "--app", app, f"+case={cases}", *IMPATIENT, env=stand_in_gpus(15), code=1)
    return done, shared_project.cases()


@pytest.mark.parametrize("case", marked(HANGS, LONG))
def test_a_hang_ends_with_its_rank_and_line(sweep, case):
    failure = sweep[1][case]["failure"]
    assert (failure["kind"], failure["rank"]) == ("hang", 1)
    for words in HANGS[case]:
        assert words in failure["message"]


@pytest.mark.parametrize("case", marked(HEALTHY, LONG))
def test_a_healthy_job_is_never_killed(sweep, case):
    assert sweep[1][case]["state"] == "completed"


def test_the_report_comes_once_and_groups_the_waiting_ranks(sweep):
    done, jobs = sweep
    assert done.err.count("job 0 has made no progress for 2 s") == 1
    waiting = verdict_of(jobs["worker"])["detail"]
    assert waiting.startswith("ranks 0, 2 wait in all_reduce #")
    assert waiting.endswith("model(batch).sum().backward()")
    assert "loader worker 1:" in log_of(jobs["worker"], "stacks.txt")


@pytest.mark.long
def test_stacks_reports_on_a_live_run_and_a_suspension_is_no_stall(project):
    body = """
        dist.init_process_group("gloo")
        print("joined")
        while rank == 1 and not os.path.exists("go"):
            time.sleep(0.05)
        dist.barrier()
    """
    app = project.app(body, top="import torch.distributed as dist")
    launch = project.start("-l", "-n2", "--app", app, "hydra.launcher.stall_kill_s=8")
    launch.shows("joined", 2)
    report = project.run("stacks").out
    assert "rank 1 (" in report
    assert "rank 0 waits in barrier #1 at app.py" in report

    everything = project.processes()
    for process in everything:
        process.send_signal(signal.SIGSTOP)
    time.sleep(9)  # the suspension itself, longer than stall_kill_s
    for process in everything:
        process.send_signal(signal.SIGCONT)
    assert "rank 0 waits" in project.run("stacks").out
    project.write("go", "")
    launch.ends(0)


@pytest.mark.long
def test_work_that_is_starved_of_the_cpu_is_progress(project):
    body = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os.nice(10)  # or the guard would starve with them
        spin = "import time\\nend = time.time() + 6\\nwhile time.time() < end: pass"
        for child in [subprocess.Popen([sys.executable, "-Sc", spin]) for _ in range(15)]:
            child.wait()
    """
    said = project.run("-l", "--app", project.app(body, "import subprocess"), "hydra.launcher.stall_report_s=4").err
    assert "no progress" not in said


def test_a_lone_rank_that_sleeps_is_reported_but_left_alone(project):
    app = project.app("while not os.path.exists('go'):\n    time.sleep(0.05)")
    launch = project.start("-l", "--app", app, "hydra.launcher.stall_report_s=1", "hydra.launcher.stall_kill_s=0.5")
    launch.shows("has made no progress for 1 s")
    assert wait_for(project.jobs)[0]["state"] == "running"
    project.write("go", "")
    launch.ends(0)


@pytest.mark.long
def test_a_worker_that_keeps_deadlocking_is_reported_at_its_own_line(project):
    program = """
        import queue, torch
        class Data(list):
            def __getitem__(self, index):
                return queue.Queue().get()  # in the worker
        for batch in torch.utils.data.DataLoader(Data([0]), num_workers=1):
            pass
    """
    launch = project.start("-l", "--script", project.write("train.py", program))
    launch.shows("deadlocked at")
    for _ in range(3):
        report = project.run("stacks").out
        assert "waiting for loader worker" not in report or "# in the worker" in report
    launch.terminate()
    launch.ends(None)
