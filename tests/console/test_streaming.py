import os
import pty
import select
import subprocess

import pytest
from harness import COLD, Project, log_of, wait_for


def test_every_kind_of_output_arrives_unflushed_while_the_job_runs(project):
    body = """
        print("python")
        print("complaint", file=sys.stderr)
        ctypes.CDLL(None).printf(b"from C\\n")
        os.system("echo child")
        os.write(1, b"bad \\xff [bold]markup[/] {braces}\\n")
        print("y" * 3_000_000)
        while not os.path.exists("go"):
            time.sleep(0.05)
        print("no newline", end="")
    """
    launch = project.start("-l", "-n2", "--app", project.app(body, "import ctypes"), COLD)
    launch.shows("y\n", 2)
    project.write("go", "")
    launch.ends()
    lines = ["python", "from C", "child", "bad \\xff [bold]markup[/] {braces}", "y" * 3_000_000, "no newline"]
    for label in ("[rank 0] ", "[rank 1] "):
        assert [line.removeprefix(label) for line in launch.out.splitlines() if line.startswith(label)] == lines
        assert f"{label}complaint\n" in launch.err
    assert len(launch.out.splitlines()) == 12
    assert "\x1b" not in launch.out + launch.err
    assert log_of(project.jobs()[0], "rank1.out").endswith("y\nno newline")
    assert project.run("logs", "--rank", "1").out.splitlines() == [f"[rank 1] {line}" for line in lines]


def test_lines_of_ranks_and_their_children_are_never_torn(project):
    body = """
        child = os.fork()
        for number in range(5000):
            print("child" if child == 0 else "rank", number, "end")
        os.waitpid(child, 0) if child else os._exit(0)
    """
    lines = project.run("-l", "-n2", "--app", project.app(body)).out.splitlines()
    for label in ("[rank 0] rank", "[rank 0] child", "[rank 1] rank", "[rank 1] child"):
        assert [line for line in lines if line.startswith(label)] == [f"{label} {n} end" for n in range(5000)]


BAR = """
    for percent in range(101):
        print(f"\\r{percent}%", end="", file=sys.stderr)
        time.sleep(0.01)
    print(file=sys.stderr)
"""


def test_in_a_pipe_a_bar_is_thinned(project):
    lines = [line for line in project.run("-l", "--app", project.app(BAR)).err.splitlines() if "%" in line]
    assert lines[-1] == "[rank 0] 100%"
    assert len(lines) <= 3


@pytest.mark.slow
def test_in_a_pipe_a_bar_that_ends_as_it_was_last_shown_is_not_shown_again(project):
    body = "while not os.path.exists('go'):\n    print('\\rsaved', end='')\n    time.sleep(0.05)\nprint('\\nsaved')"
    launch = project.start("-l", "--app", project.app(body))
    launch.shows("saved")
    project.write("go", "")
    assert launch.ends().out == "[rank 0] saved\n" * 2


@pytest.mark.slow
def test_on_a_terminal_bars_and_the_summary_update_in_place(project):
    master, terminal = pty.openpty()
    launch = project.start(
        "-l", "-n2", "--app", project.app(BAR), "+n=1,2", stdout=terminal, stderr=terminal, env={"TERM": "xterm"}
    )
    screen = b""
    while launch.poll() is None or select.select([master], [], [], 0)[0]:
        screen += os.read(master, 65536) if select.select([master], [], [], 0.1)[0] else b""
    os.close(master)
    os.close(terminal)
    assert launch.returncode == 0
    assert screen.count(b"\x1b[3F\x1b[J") > 3  # two bars and the summary, erased and drawn again
    assert b"1 done, 1 running, 0 queued, 0 failed, about" in screen
    assert b"\x1b[36m[job 0 rank 0]" in screen


FLOOD = "for n in range(40_000):\n    print(n)\nopen('done', 'w').close()"


def test_a_closed_pipe_does_not_stop_the_job(project):
    with project.start("-l", "--app", project.app(FLOOD), stdout=subprocess.PIPE) as launch:
        assert launch.stdout.readline() == b"[rank 0] 0\n"
        launch.stdout.close()
        launch.ends(0)
    assert len(log_of(project.jobs()[0], "rank0.out").splitlines()) == 40_000


@pytest.mark.long
def test_a_blocked_terminal_does_not_hold_up_the_sweep(project):
    with project.start("-l", "-n2", "--app", project.app(FLOOD), "+n=1,2", stdout=subprocess.PIPE) as launch:
        wait_for((project.path / "done").exists)
        wait_for(lambda: [job["state"] for job in project.jobs()] == ["completed"] * 2)
        assert launch.poll() is None
        assert len(launch.stdout.read().splitlines()) == 160_000
        launch.ends(0)


def test_the_console_can_be_limited_to_some_ranks(project):
    body = "print('hello')\nprint('50%', file=sys.stderr)\nprint('Error: lost a file', file=sys.stderr)"
    done = project.run("-l", "-n2", "--app", project.app(body), "hydra.launcher.console_ranks=[0]")
    assert done.out == "[rank 0] hello\n"
    assert [line for line in done.err.splitlines() if "[rank 1]" in line] == ["[rank 1] Error: lost a file"]


@pytest.mark.long
def test_spaces_accents_and_a_c_locale(tmp_path):
    project = Project(tmp_path / "mon projét")
    app = project.app("print('naïve ✓', cfg.word)", name="entraîner.py")
    done = project.run("-l", "--app", app, "+word='é b',c", "--name", "ein Lauf $HOME {x} ü", env={"LC_ALL": "C"})
    assert "naïve ✓ é b" in done.out
    assert "é b" in project.run("status", "ein Lauf $HOME {x} ü", env={"LC_ALL": "C"}).out
    project.close()
