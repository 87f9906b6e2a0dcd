"""Python ends a rank, which may take a while. Meanwhile its peers are told, and nothing holds a job for ever."""

import json
import lzma
import os
import signal
import sys
import zipfile

import pytest
from harness import COLD, log_of

pytestmark = pytest.mark.slow
IMPATIENT = "hydra.launcher.stop_grace_s=3"


def exit_of(job, rank):
    return json.loads(log_of(job, f"ranks/{rank}.exit"))


def test_peers_are_ended_while_a_failed_rank_finishes_its_thread(project):
    script = """
        import os, pathlib, threading, time
        if os.environ["RANK"] == "0":
            time.sleep(600)
        def save():
            while not list(pathlib.Path().glob("outputs/**/ranks/0.exit")):
                time.sleep(0.05)
            pathlib.Path("saved").touch()
        threading.Thread(target=save).start()
        raise ValueError("bad batch")
    """
    project.run("-l", "-n2", "--script", project.write("train.py", script), code=1)
    (job,) = project.jobs()
    assert job["failure"]["rank"] == 1
    assert (project.path / "saved").exists()
    assert (exit_of(job, 0)["killed"], exit_of(job, 1)["code"]) == (True, 1)


@pytest.mark.parametrize(
    ("hold_up", "keys"),
    [
        ("threading.Thread(target=lambda: [0 for _ in iter(int, 1) if _]).start()", [IMPATIENT]),
        ("atexit.register(time.sleep, 600)", [IMPATIENT]),
        pytest.param("threading.Thread(target=threading.Event().wait).start()", [], marks=pytest.mark.long),
    ],
)
def test_what_never_ends_does_not_hold_a_failed_job(project, hold_up, keys):
    script = project.write("train.py", f"import atexit, threading, time\n{hold_up}\nraise ValueError('bad batch')")
    said = project.start("-l", "--script", script, *keys).ends(1, timeout=45).err
    assert "raised ValueError: bad batch" in said
    assert "killed before its threads and exit handlers had ended" in said


def test_a_job_whose_thread_is_stopped_at_its_work_is_not_completed(project):
    script = """
        import threading, time
        threading.Thread(target=lambda: threading.main_thread().join() or print("up") or time.sleep(600)).start()
    """
    launch = project.start("-l", "--script", project.write("train.py", script))
    launch.shows("up")
    launch.send_signal(signal.SIGTERM)
    launch.ends(None)
    assert project.jobs()[0]["state"] == "cancelled"


def test_a_pipeline_that_a_script_leaves_behind_finishes_its_file(project):
    os.chmod(
        project.path / project.write("run.sh", "#!/bin/bash\nexec > >(sort -n | xz > f)\nseq 300000 -1 1\n"), 0o755
    )
    assert "warning" not in project.run("-l", "--exec", "./run.sh").err
    assert lzma.decompress((project.path / "f").read_bytes()).split() == [b"%d" % n for n in range(1, 300001)]


def test_an_idle_process_that_is_left_behind_is_ended_and_named(project):
    script = project.write("train.py", "import subprocess\nsubprocess.Popen(['sleep', '600'])")
    assert "it left `sleep` running" in project.run("-l", "--script", script).err


SAVES = """
    import os, signal, sys, time
    def save(*_):
        time.sleep(0.5)
        assert worker == 0 or os.waitpid(worker, os.WNOHANG) == (0, 0), "its worker was signalled too"
        os.kill(worker, signal.SIGKILL)
        open("saved", "w").close()
        sys.exit()
    if (worker := os.fork()) == 0:
        time.sleep(600)
    signal.signal(signal.SIGTERM, save)
    print("up")
    time.sleep(600)
"""


@pytest.mark.parametrize("stop", ["cancel", "time limit"])
def test_the_python_that_a_shell_script_runs_gets_the_stop_and_saves(project, stop):
    project.write("train.py", SAVES)
    script = project.write("run.sh", f"#!/bin/bash\n{sys.executable} train.py\ntouch went_on\n")
    os.chmod(project.path / script, 0o755)
    launch = project.start(
        "-l", "--exec", "./run.sh", *([] if stop == "cancel" else ["hydra.launcher.timeout_min=0.15"])
    )
    launch.shows("up")
    if stop == "cancel":
        project.run("cancel")
    launch.ends(1)
    assert (project.path / "saved").exists()
    assert not (project.path / "went_on").exists()
    assert project.jobs()[0]["state"] == ("cancelled" if stop == "cancel" else "stopped")


def test_an_error_after_a_stop_is_a_note_and_no_failure(project):
    body = "signal.signal(signal.SIGTERM, lambda *_: 1 / 0)\nprint('up')\ntime.sleep(600)"
    launch = project.start("-l", "--app", project.app(body, "import signal"), COLD)
    launch.shows("up")
    project.run("cancel")
    launch.ends(1)
    (job,) = project.jobs()
    assert (job["state"], job["failure"]) == ("cancelled", None)
    assert "after the interruption, rank 0" in launch.err
    assert "ZeroDivisionError" in launch.err


REAPS = """
    import psutil, signal
    HANDLERS = {"0": signal.SIG_IGN, "1": lambda *_: os.waitpid(-1, os.WNOHANG)}
    if "RANK" in os.environ:
        signal.signal(signal.SIGCHLD, HANDLERS[os.environ["RANK"]])
"""
MEETS = """
    me = psutil.Process()
    while not any("-wor" in each.name() for each in me.parent().children(recursive=True)):
        time.sleep(0.02)  # The worker server has yet to take its name.
    print("children:", me.children(), "handler kept:", signal.getsignal(signal.SIGCHLD) is HANDLERS[str(rank)])
"""


def test_a_program_that_reaps_its_own_children_never_meets_one_of_ours(project):
    """The worker server is forked just before the task, when the program has long set its handler."""
    app = project.app(MEETS, REAPS)
    said = project.run("-l", "-n2", "--app", app, "hydra.launcher.start_method=forkserver").out
    assert sorted(said.splitlines()) == [f"[rank {rank}] children: [] handler kept: True" for rank in range(2)]


LATE_GLOO = """
    import torch, torch.distributed as dist
    import os, subprocess, sys, time

    class Rival:  # It keeps gloo's threads from their core until Python finalizes.
        def __init__(self):
            self.pid = subprocess.Popen(["sh", "-c", "while :; do :; done"]).pid
            os.sched_setaffinity(self.pid, core)
        def __del__(self, kill=os.kill, sleep=time.sleep):
            kill(self.pid, 9), sleep(0.2)

    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))
    threads = [int(t) for t in os.listdir("/proc/self/task") if open(f"/proc/{t}/comm").read() == "pt_gloo_runloop\\n"]
    assert threads
    core = [min(os.sched_getaffinity(0))]
    rival = Rival()
    sys.setswitchinterval(100)
    dist.all_reduce(torch.ones(1), async_op=True)
    until = time.monotonic() + 0.3
    while time.monotonic() < until:  # One of them now waits for the GIL, to drop that tensor.
        pass
    for thread in threads:
        os.sched_setaffinity(thread, core), os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
"""


@pytest.mark.long
def test_a_thread_of_gloos_that_is_late_does_not_abort_the_rank(project):
    project.run("-l", "--script", project.write("late.py", LATE_GLOO))
    assert project.jobs()[0]["state"] == "completed"


COMPILED = """
    #include <stdio.h>
    #include <stdlib.h>
    static void at_exit(void) { puts("atexit"); }
    __attribute__((constructor)) static void load(void) { atexit(at_exit); }
    __attribute__((destructor)) static void unload(void) { puts("destructor"); }
"""
LEFT_WITH_A_LIBRARY = """
    import ctypes, os, torch
    ctypes.CDLL(os.path.abspath("../own.so"))
    torch.nn.Module.kept = lambda: None  # Through it, torch holds these globals.
    writer = torch._C.PyTorchFileWriter("archive.zip")  # It has no finalizer, and finishes its file as it is freed.
    writer.write_record("a", b"b", 1)
    print("end")
"""


@pytest.mark.slow
def test_a_warm_rank_frees_what_torch_holds_and_runs_the_destructors_of_a_compiled_library(project):
    project.spawn("cc", "-shared", "-fPIC", "-o", "../own.so", project.write("own.c", COMPILED)).ends()
    done = project.run("-l", "--script", project.write("train.py", LEFT_WITH_A_LIBRARY))
    assert project.jobs()[0]["start"]["warm"]
    assert done.out == "[rank 0] end\n[rank 0] atexit\n[rank 0] destructor\n"
    assert zipfile.ZipFile(project.path / "archive.zip").read("archive/a") == b"b"


HOLDERS = ["torch.writer = writer", "import numpy; numpy.writers = [writer]", "import json; json.kept = {1: writer}"]
HELD_WRITER = """
    import torch
    writer = torch._C.PyTorchFileWriter("archive.zip")
    writer.write_record("a", b"b", 1)
    {}
"""


@pytest.mark.parametrize("start", [[], pytest.param([COLD], marks=pytest.mark.long)], ids=["warm", "cold"])
@pytest.mark.parametrize("holder", [HOLDERS[0], *(pytest.param(each, marks=pytest.mark.long) for each in HOLDERS[1:])])
def test_a_compiled_writer_that_a_library_holds_finishes_its_file(project, holder, start):
    project.run("-l", "--script", project.write("train.py", HELD_WRITER.format(holder)), *start)
    assert zipfile.ZipFile(project.path / "archive.zip").read("archive/a") == b"b"
