import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from harness import wait_for
from keyboard import PROMPT, Shell

from orchestrate.util import channels

PAUSES = """
import os, pdb, sys, time
def step(count):
    if os.environ["RANK"] == "1":
        {call}
    print("after", count)
for count in range({times}):
    step(count)
while not os.path.exists("done") and os.environ["RANK"] == "0":
    time.sleep(0.05)
open("done", "w").close()
"""


def pausing(project, call="breakpoint()", times=1):
    return project.write("train.py", PAUSES.format(call=call, times=times))


def attach(project, keys, *args):
    with project.start("attach", *args, stdin=subprocess.PIPE) as command:
        command.stdin.write(keys.encode())
        command.stdin.close()
        return command.ends()


def test_attach_reads_from_a_pipe_and_leaves_the_rank_paused_until_it_is_told_to_continue(project):
    launch = project.start("-l", "-n2", "--script", pausing(project, times=2))
    launch.shows("rank 1 paused at train.py:4 in step: breakpoint()")
    launch.shows("torch's own timeout")
    assert project.jobs()[0]["paused"] == [1]
    assert len(project.jobs("--state=paused")) == 1
    assert len(json.loads(project.run("list", "--state=paused", "--json").out)) == 1
    assert "rank 0 is not paused. These are: rank 1 of job 0" in project.refused("attach", "--rank=0")

    first = attach(project, "p count + 40\ninteract\nprint(count + 50)\n")
    assert "(Pdb) 40" in first.out
    assert ">>> 50" in first.out
    assert "still paused" in first.err
    assert project.jobs()[0]["paused"] == [1]

    assert "(Pdb) 41" in attach(project, "continue\np count + 40\ncontinue\n", "--rank=1").out
    assert "[rank 1] after 1" in launch.ends().out
    assert project.jobs()[0]["paused"] == []


@pytest.mark.long
def test_a_pause_is_no_stall(project):
    limits = [f"hydra.launcher.{key}" for key in ("stall_report_s=3", "stall_kill_s=3")]
    launch = project.start("-l", "-n2", "--script", pausing(project), *limits)
    launch.shows("rank 1 paused")
    attach(project, "time.sleep(8)\ncontinue\n")
    assert "no progress" not in launch.ends().err


CALLERS = {
    "a loop that skips errors": "try:\n    pause()\nexcept Exception:\n    pass",
    "a thread": "import threading\nhelper = threading.Thread(target=pause)\nhelper.start()\nhelper.join()",
    "a child": "import multiprocessing\nhelper = multiprocessing.Process(target=pause)\nhelper.start()\nhelper.join()",
}
PAUSE = "import pdb\ndef pause():\n    pdb.set_trace()\n    print('ran on')\n"


@pytest.mark.parametrize(
    "caller", ["a child", *(pytest.param(each, marks=pytest.mark.long) for each in list(CALLERS)[:2])]
)
def test_a_breakpoint_that_nobody_attaches_to_fails_the_job(project, caller):
    script = project.write("train.py", PAUSE + CALLERS[caller])
    project.run("-l", "--script", script, "hydra.launcher.debugger_wait_s=0.5", code=1)
    failure = project.jobs()[0]["failure"]
    assert failure["rank"] == 0
    assert "waited 0.5 s at the breakpoint at train.py:3 in pause: pdb.set_trace(), and nobody" in failure["message"]


@pytest.mark.long
@pytest.mark.parametrize("caller", CALLERS)
def test_quit_fails_the_job(project, caller):
    launch = project.start("-l", "--script", project.write("train.py", PAUSE + CALLERS[caller]))
    launch.shows("paused at")
    assert "its job fails" in attach(project, "quit\n").err
    assert "was ended by `quit` in the debugger, at train.py:3" in launch.ends(1).err


@pytest.mark.long
@pytest.mark.parametrize("caller", CALLERS)
def test_a_stop_ends_a_pause_anywhere_in_the_rank(project, caller):
    handler = "import signal\nsignal.signal(signal.SIGTERM, lambda *_: None)\n"
    launch = project.start("-l", "--script", project.write("train.py", handler + PAUSE + CALLERS[caller]))
    launch.shows("paused at")
    project.run("cancel")
    assert "ran on" in launch.ends(1, timeout=30).out


def test_on_a_terminal_the_launch_goes_into_the_rank_and_ctrl_c_stops_the_job(project):
    with Shell(project) as shell:
        shell.run(f"orchestrate -l -n 2 --script {pausing(project, times=9)}", until="(Pdb) ")
        assert "\n40\n" in shell.run("p count + 40", until="(Pdb) ")
        shell.run("c", until="(Pdb) ")
        assert "\n41\n" in shell.run("p count + 40", until="(Pdb) ")
        shell.type("\x03")
        shell.until(PROMPT, timeout=30)
        assert shell.status() == 130
    assert project.jobs()[0]["state"] == "cancelled"


def test_a_paused_program_with_a_handler_gets_to_save_at_a_stop(project):
    script = project.write(
        "train.py",
        """
        import signal
        stops = []
        signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
        while not stops:
            breakpoint()
        breakpoint()
        print("saved")
        """,
    )
    launch = project.start("-l", "--script", script)
    launch.shows("paused at")
    launch.send_signal(signal.SIGTERM)
    assert "saved" in launch.ends(130, timeout=30).out
    assert project.jobs()[0]["state"] == "stopped"


def test_a_paused_rank_opens_no_port_and_serves_no_other_user(project):
    if os.geteuid():
        pytest.skip("needs root, to act as another user")
    launch = project.start("-l", "--script", project.write("train.py", "breakpoint()\nprint('ran on')"))
    launch.shows("paused at")
    rank = next(each for each in project.processes() if "rank" in each.cmdline())
    assert not [each for each in rank.net_connections("inet") if each.status == psutil.CONN_LISTEN]
    (name,) = [each.laddr for each in rank.net_connections("unix") if each.laddr.startswith("@orchestrate-")]
    with socket.socket(socket.AF_UNIX) as stranger:
        os.seteuid(65534)
        try:
            stranger.connect("\0" + name[1:])
        finally:
            os.seteuid(0)
        channels.Channel(stranger.fileno(), stranger.fileno()).send(line="continue")
        with pytest.raises(ConnectionError):
            wait_for(lambda: stranger.send(b"\n") and False, "the rank to hang up", 10)
    assert project.jobs()[0]["paused"] == [0]
    attach(project, "continue\n")
    assert "ran on" in launch.ends().out


@pytest.mark.long
def test_the_time_in_a_debugger_does_not_count_for_the_jobs_limit(project):
    launch = project.start("-l", "-n2", "--script", pausing(project), "hydra.launcher.timeout_min=0.1")
    launch.shows("paused at")
    wait_for(lambda: project.jobs()[0]["seconds"] > 9)
    attach(project, "continue\n")
    launch.ends()


@pytest.mark.long
def test_a_python_that_a_shell_script_starts_pauses_too(project):
    project.write("run.sh", f"#!/bin/sh\n{sys.executable} {pausing(project)}\n")
    (project.path / "run.sh").chmod(0o755)
    launch = project.start("-l", "-n2", "--exec", "./run.sh")
    launch.shows("rank 1 paused at train.py:4")
    assert "(Pdb) 40" in attach(project, "p count + 40\nc\n").out
    launch.ends()


@pytest.mark.long
def test_torchs_own_breakpoint_pauses_its_rank(project):
    launch = project.start("-l", "-n2", "--script", project.copy("paused.py"), "--", "torch")
    launch.shows("rank 1 paused at paused.py:18")
    assert "(Pdb) 41" in attach(project, "up\np secret\nc\n").out
    assert launch.ends().out.count("has stepped") == 2


@pytest.mark.long
@pytest.mark.parametrize("method", ["auto", "forkserver"])
def test_a_loader_worker_pauses_too(project, method):
    body = """
        class Data:
            def __len__(self):
                return 4
            def __getitem__(self, index):
                if index < 2:
                    breakpoint()
                return index
        return sum(map(int, torch.utils.data.DataLoader(Data(), num_workers=2)))
    """
    launch = project.start("-l", "--app", project.app(body, "import torch"), f"hydra.launcher.start_method={method}")
    seen = set()
    for _ in range(2):
        wait_for(lambda: "in __getitem__" in launch.err and project.jobs()[0]["paused"])
        seen.add(attach(project, "p index + 40\nc\n").out.split("(Pdb) ")[1].strip())
    launch.ends()
    assert seen == {"40", "41"}
    assert project.jobs()[0]["result"] == 6


@pytest.mark.long
def test_a_debugger_with_an_input_of_its_own_is_left_alone(project):
    text = (
        "import io, pdb\nx = 41\npdb.Pdb(stdin=io.StringIO('p x + 1\\nc\\n'), stdout=open('said', 'w')).set_trace()\n"
    )
    project.run("-l", "--script", project.write("train.py", text + "y = 1"))
    assert "42" in (project.path / "said").read_text()
