"""`--on`, through a real sshd."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from harness import ROOT, wait_for
from laptop import WAITS, laptop_in

from orchestrate import __version__

pytestmark = pytest.mark.slow
WAITS_IN_RANKS = "if 'RANK' in os.environ:\n" + WAITS
HARD = ["two words", "it's", '"x"', "$HOME", "`id`", "a\nb", "!!", "*", "back\\slash", "é\udcff", "", "-x", "a;b&c"]


@pytest.fixture
def laptop(tmp_path):
    with laptop_in(tmp_path) as made:
        yield made


def commands_on_host(laptop):
    flag = f"--from-laptop={__version__}"
    return [each for each in laptop.processes() if flag in each.cmdline()]


@pytest.mark.parametrize("shell", ["tcsh", *(pytest.param(name, marks=pytest.mark.long) for name in ("bash", "zsh"))])
def test_arguments_and_folders_arrive_as_typed(laptop, shell):
    laptop.host.use_shell(shell)
    laptop.write("show.py", "import json, os, sys; print(json.dumps([os.getcwd(), *sys.argv[1:]])); sys.exit(3)")
    folder = 'it\'s a "$dir" !é `id` %s\\'
    done = laptop.run("-l", "--on", f"box:~/{folder}", "--script", "show.py", "--", "${job_dir}", *HARD, code=1)
    cwd, job_dir, *arguments = json.loads(done.out.removeprefix("[rank 0] "))
    assert arguments == HARD
    assert cwd == str(laptop.host.home / folder)
    assert job_dir.startswith(f"{cwd}/outputs/show/")
    assert "exited with status 3" in done.err
    assert "Welcome" not in done.err
    assert "quota" not in done.err


def test_uncommitted_code_runs_and_comes_home_for_one_password(tmp_path):
    with laptop_in(tmp_path, second_factor=True) as laptop:
        laptop.write(".gitignore", "secret.py\n.*.out\n.*.err\n.state\n")
        laptop.write("lib/scale.py", "BY = 1\n")
        laptop.git("init", "-q")
        laptop.git("add", ".")
        laptop.git("commit", "-qm", "First")
        laptop.write("lib/scale.py", "BY = 2\n")
        laptop.write("secret.py", "KEY = 1\n")
        body = """
            orchestrate.log(step=1, loss=cfg.x * BY)
            print("x is", cfg.x)
            open(os.environ["ORCHESTRATE_JOB_DIR"] + "/model.pt", "w").write("weights")
        """
        laptop.app(body, "import orchestrate\nfrom lib.scale import BY")
        assert "[job 1 rank 0] x is 5" in laptop.launch("--app", laptop.path / "app.py", "+x=3,5").out
        assert not (laptop.there / "secret.py").exists()

        (there,) = laptop.runs_there()
        copy = laptop.path / there.relative_to(laptop.there)
        assert "+BY = 2" in (there / ".orchestrate/launches/0/laptop.diff").read_text()
        laptop.run("fetch", "app")
        assert (copy / "0/.hydra/config.yaml").exists()
        assert not (copy / "0/model.pt").exists()
        assert not (copy / ".orchestrate/orchestrate").exists()
        laptop.ask("fetch", "--all")
        assert (copy / "1/model.pt").read_text() == "weights"
        assert (copy / ".orchestrate/orchestrate").exists()
        assert laptop.host.passwords_typed == 1

        laptop.host.stop()
        status = laptop.status()
        assert status["git_commit"] == laptop.git("rev-parse", "HEAD")
        assert status["git_dirty"] is True
        assert [job["metrics"]["loss"] for job in status["jobs"]] == [6, 10]
        assert "x is 5" in laptop.run("logs", "-f").out
        assert "2 completed on box" in laptop.ask("list")
        assert "x: 3 -> 5" in laptop.ask("diff", copy / "0", copy / "1")
        assert "loss" in laptop.ask("metrics")
        laptop.ask("wait")
        assert "cannot reach box" in laptop.ask("cancel", code=2)


@pytest.mark.long
def test_a_run_outlives_its_connection_and_a_later_launch(laptop):
    laptop.write("late.py", "WORD = 'first'")
    laptop.write("waits.py", WAITS + "    import late; print(late.WORD)")
    launch = laptop.start("-l", "--on", "box", "--script", "waits.py")
    launch.shows("started")
    laptop.host.stop()
    assert "The run continues there" in launch.ends(255).err
    assert laptop.states() == ["unknown"]
    assert "unknown" in laptop.ask("wait", code=2)

    laptop.host.start()
    assert "1 running on box" in laptop.ask("list")
    assert "has not ended" in laptop.ask("fetch")
    laptop.write("late.py", "WORD = 'other'")
    laptop.launch("--script", "late.py", "--dry-run")
    assert "other" in (laptop.there / "late.py").read_text()

    follower = laptop.start("logs", "-f")
    follower.shows("started")
    assert len(commands_on_host(laptop)) == 2
    follower.send_signal(signal.SIGHUP)
    assert "The run continues there" in follower.ends(255).err
    wait_for(lambda: len(commands_on_host(laptop)) == 1, "the host's `logs -f` to end")

    laptop.let_go()
    assert "first" in laptop.ask("logs", "-f")
    laptop.host.stop()
    assert laptop.states() == ["unknown"]  # The copy is of a live run.


def test_ctrl_c_stops_the_run_and_resume_starts_it_again(laptop):
    launch = laptop.start("-l", "--on", "box", "--script", laptop.write("waits.py", WAITS), start_new_session=True)
    launch.shows("started")
    os.killpg(launch.pid, signal.SIGINT)
    assert "stopping" in launch.ends(130).err

    laptop.write("waits.py", "print('changed')")
    copy = laptop.run("resume", "--detach", "--current-code").out.strip()
    assert Path(copy).parent == laptop.path / "outputs/waits"
    assert "changed" in laptop.ask("logs", "-f", copy)


def test_a_launch_whose_answer_is_lost_is_found_and_not_made_twice(laptop):
    top = "if 'RANK' not in os.environ:\n" + WAITS + "    print('to nobody', flush=True)"  # While it is planned.
    command = ["-l", "--on", "box", "--app", laptop.app("print('trained')", top)]
    launch = laptop.start(*command)
    launch.shows("started")
    laptop.host.stop()
    assert "may have started" in launch.ends(255).err
    assert "unknown" in laptop.ask("cancel", code=2)
    laptop.let_go()
    laptop.host.start()
    assert "has already started" in laptop.refused(*command)
    assert "trained" in laptop.ask("logs", "-f")
    assert len(laptop.runs_there()) == 1


def test_a_run_grows_with_a_program_that_a_snapshot_would_only_link(laptop):
    (laptop.path / laptop.write("bin/train", "#!/bin/sh\necho first $1")).chmod(0o755)
    laptop.write("data/points.csv", "1")
    first = laptop.run("-l", "--on", "box:else", "--exec", "bin/train", "+x=1", "--", "${x}")
    assert "first 1" in first.out
    assert "are sent, and not data." in first.err
    laptop.write("bin/train", "#!/bin/sh\necho second $1")
    assert "second 2" in laptop.run("-l", "--into", "train", "+x=2").out
    (kept,) = laptop.host.home.glob("else/outputs/train/*/.orchestrate/launches/0/code/*/bin/train")
    assert "first" in kept.read_text()
    assert "only on Linux" in laptop.refused("-l", "--exec", "bin/train")

    (run,) = laptop.runs_there()
    warning = "warning: hydra.launcher.notify has exited with status 7"
    (run / ".orchestrate/driver.log").write_text(f"{warning}\n")
    assert warning in laptop.ask("status", "--on", "box")
    assert warning in laptop.ask("wait")

    (laptop.host.home / "else/bin/train").write_text("edited")
    assert "bin/train (edited there)" in laptop.ask("resume", "--current-code", code=2)


def test_a_stage_waits_on_the_host_and_a_job_without_a_snapshot_keeps_its_code(laptop):
    laptop.write("next.py", "print('next')")
    laptop.launch("--detach", "--script", laptop.write("pre.py", WAITS), "hydra.launcher.snapshot=false")
    stage = laptop.start("-l", "--script", "next.py", "--after", "pre")
    stage.shows("pending: it waits for")
    laptop.host.stop()
    stage.ends(255)
    assert laptop.states() == ["unknown"]

    laptop.host.start()
    laptop.write("pre.py", "print('changed')")
    assert "is live and has no snapshot" in laptop.ask("resume", "pre", "--current-code", code=2)
    assert "started" in (laptop.there / "pre.py").read_text()
    assert "before it started" in laptop.ask("cancel", "next")


@pytest.mark.long
def test_stages_wait_on_the_host_with_the_code_that_they_were_launched_with(laptop):
    laptop.launch("--detach", "--script", laptop.write("pre.py", WAITS), "+x=1,2", "--", "${x}", "${job_dir}")
    laptop.write("next.py", "import sys; print('early', sys.argv[1])")
    laptop.launch("--detach", "--script", "next.py", "--name", "each", "--each", "pre", "--", "${parent:x}")
    laptop.write("next.py", "print('late')")
    laptop.run("-l", "--detach", "--script", "next.py", "--after", "each")
    listed = json.loads(laptop.run("list", "--json").out)
    assert [(run["host"], run["stage"]["state"]) for run in listed[:2]] == [("box", "pending")] * 2
    assert "pre.py:4" in laptop.run("stacks", "pre").out
    laptop.let_go()
    assert "late" in laptop.run("logs", "-f").out
    assert "[job 1 rank 0] early 2" in laptop.run("logs", "each").out
    assert "early 1" in laptop.launch("--from", "each/0", "--same-code").out


@pytest.mark.long
def test_a_detached_search_is_known_here_and_lets_the_next_launch_in(laptop):
    search = ["--search", 3, "--minimize", "result", "+x=interval(0,1)"]
    copy = laptop.launch("--detach", "--app", laptop.app("return cfg.x", WAITS_IN_RANKS), *search).out.strip()
    assert Path(copy).parent == laptop.path / "outputs/app"
    assert "other" in laptop.launch("--debug", "--script", laptop.write("other.py", "print('other')")).out
    laptop.let_go()
    assert "The best result" in laptop.ask("wait", copy)


@pytest.mark.long
def test_debug_ends_on_the_host_when_the_laptops_command_is_killed(laptop):
    debugging = laptop.start("--debug", "--on", "box", "--script", laptop.write("waits.py", WAITS))
    debugging.shows("started")
    assert commands_on_host(laptop)
    debugging.kill()
    debugging.wait()
    wait_for(lambda: not commands_on_host(laptop), "the host's command to end", 20)


def test_debug_has_pdb_and_the_pythonpath_of_a_command_typed_there(laptop):
    with (laptop.host.home / ".profile").open("a") as profile:
        profile.write("export PYTHONPATH=lib\n")
    laptop.write("lib/answer.py", "VALUE = 41")
    laptop.write("bug.py", "import answer\n1 / 0")
    debugging = laptop.start("--debug", "--on", "box", "--script", "bug.py", stdin=subprocess.PIPE)
    debugging.shows("(Pdb) ")
    debugging.communicate(b"p answer.VALUE + 1\n")
    assert "(Pdb) 42" in debugging.ends(1).out
    assert "ZeroDivisionError" in debugging.err


@pytest.mark.long
def test_doctor_checks_the_way_there_and_then_the_host(laptop):
    laptop.write("a.py", "")
    said = laptop.run("doctor", "--on", "box", code=None).out
    assert "rsync fetches from there" in said
    assert "torch" in said
    laptop.host.put_on_path("/nowhere")
    assert "PROBLEM orchestrate is missing" in laptop.run("doctor", "--on", "box", code=1).out


@pytest.mark.long
def test_a_checkout_runs_with_its_own_conf(laptop):
    for name in ("orchestrate", "hydra_plugins", "conf"):
        shutil.copytree(ROOT / name, laptop.path / name)
    shutil.copy(ROOT / "launch.py", laptop.path)
    laptop.write("conf/config.yaml", (ROOT / "conf/config.yaml").read_text() + "\nmine: 41\n")
    assert "mine: 41" in laptop.python("launch.py", "--on", "box", "--cfg", "job").out


@pytest.mark.long
def test_a_laptop_that_sleeps_does_not_hold_the_launcher_up(laptop):
    script = laptop.write("chats.py", WAITS + "    for line in range(400_000): print('x' * 100)")
    launch = laptop.start("-l", "--on", "box", "--script", script)
    launch.shows("started")
    (launcher,) = commands_on_host(laptop)
    launch.send_signal(signal.SIGSTOP)
    try:
        laptop.let_go()
        wait_for(lambda: launcher.io_counters().read_chars > 40_000_000, "the launcher to read all the output", 200)
    finally:
        launch.send_signal(signal.SIGCONT)
    assert "some output was left out" in launch.ends().err


def test_a_notebook_launches_and_reads(laptop):
    laptop.app("return 1 / cfg.x")
    notebook = """
        import os, orchestrate
        run = orchestrate.launch(["+x=4"], app="app.py", on="box").wait()
        assert [(job.state, job.result) for job in run.jobs] == [("completed", 0.25)]
        assert run.dir.is_relative_to(os.getcwd())
        assert run.clean() == []
        try:
            run.resume(["x=1"])
        except orchestrate.Refused as refusal:
            print(refusal)
    """
    done = laptop.python(laptop.write("notebook.py", notebook))
    assert done.out.startswith("resume can change only hydra.launcher")
    assert "follow it" not in done.err


def test_a_terminal_stays_a_terminal(laptop):
    ours, theirs = os.openpty()
    script = laptop.write("hello.py", "print('hello')\n" + textwrap.dedent(WAITS))
    variables = {"TERM": "xterm", "NO_COLOR": None}
    launch = laptop.start(
        "-l", "--on", "box", "--script", script, "+x=1,2", stdout=theirs, stderr=theirs, env=variables
    )
    os.set_blocking(ours, False)
    shown = bytearray()

    def shows(text):
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(ours, 1 << 16))
        return text in shown

    wait_for(lambda: shows(b"\x1b[36m[job 0 rank 0]\x1b[0m hello\r\n"), "colour")
    wait_for(lambda: shows(b"\x1b[?7l"), "the live lines")
    laptop.let_go()
    launch.ends()
    os.close(ours)
    os.close(theirs)


def test_a_local_status_does_not_load_what_reaches_a_host(project):
    shutil.copytree(ROOT / "tests/fixtures/run-format-1", project.path / "old")
    imported = project.python("-X", "importtime", ROOT / "launch.py", "status", "old").err
    assert set(re.findall(r"orchestrate\.remote\.(\w+)", imported)) - {"interface"} == {"copy_state", "run_names"}


@pytest.mark.long
def test_the_release_before_is_refused_on_either_end_and_its_copies_open(laptop, tmp_path):
    old = tmp_path / "old"
    old.mkdir()
    archive = subprocess.run(["git", "archive", "6a3dd21"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", old], input=archive.stdout, check=True)
    (old / "hydra_orchestrate-0.1.0.dist-info").mkdir()
    (old / "hydra_orchestrate-0.1.0.dist-info/METADATA").write_text("Name: hydra-orchestrate\nVersion: 0.1.0\n")
    command = laptop.there / ".venv/bin/orchestrate"
    command.parent.mkdir(parents=True)
    command.write_text(f'#!/bin/sh\nPYTHONPATH={old} exec {sys.executable} {old}/launch.py "$@"\n')
    command.chmod(0o755)
    launch = ["-l", "--on", "box", "--script", laptop.write("hello.py", "print('hello')")]
    old_laptop = {"PATH": os.defpath, "PYTHONPATH": str(old)}
    laptop.python(old / "launch.py", *launch, env=old_laptop)
    laptop.python(old / "launch.py", "fetch", env=old_laptop)
    refusal = laptop.refused(*launch)
    assert "box has orchestrate 0.1.0" in refusal
    assert f"this machine has {__version__}" in refusal
    assert "hello" in laptop.ask("logs")
    assert laptop.states() == ["completed"]

    command.unlink()
    assert (
        f"this host has orchestrate {__version__}"
        in laptop.python(old / "launch.py", *launch, env=old_laptop, code=2).err
    )
    assert "fetched" not in laptop.ask("status")
    laptop.write("hello.py", "print('again')")
    assert "again" in laptop.run("-l", "--into", "hello", "+x=2").out
