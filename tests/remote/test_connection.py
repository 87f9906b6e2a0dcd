"""ssh, rsync and one command on a real sshd, with this process as the laptop."""

import random
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from harness import ROOT, wait_for
from laptop import laptop_in

from orchestrate import __version__
from orchestrate.launch.request import LaunchRequest, Origin
from orchestrate.remote import messages, project, rsync, ssh
from orchestrate.remote.laptop_output import Output
from orchestrate.remote.messages import Describe, Kind, Launch, Manifest, Order, Recall, Report, Subcommand
from orchestrate.remote.session import Session
from orchestrate.remote.ssh import Place
from orchestrate.util.errors import Refused

HARD_FOLDER = 'it\'s a "$dir" !é `id` %s\\'


@pytest.fixture
def host(tmp_path, request):
    with laptop_in(tmp_path, **getattr(request, "param", {})) as laptop, laptop.in_this_process():
        yield laptop.host


@pytest.mark.parametrize("shell", ["bash", "zsh", "tcsh"])
def test_each_shell_starts_the_command_and_rsync_in_any_folder(host, tmp_path, shell, capsys):
    host.use_shell(shell)
    place = Place("box", HARD_FOLDER)
    manifest = Manifest({"a b.py": messages.File(messages.checksum(b"A = 1"), 0o644)})
    with Session(place) as session:
        facts = session.ask(Order(Describe(), manifest=manifest), {messages.checksum(b"A = 1"): b"A = 1"})
    assert facts["project"] == str(host.home / HARD_FOLDER)
    rsync.pull(ssh.connect("box"), place, tmp_path / "back: *", [])
    assert (tmp_path / "back: */a b.py").read_text() == "A = 1"
    assert capsys.readouterr() == ("", "")


def test_megabytes_pass_both_ways_through_the_non_blocking_socket_of_a_macs_rsync(host, tmp_path):
    data = random.Random(0).randbytes(2_000_000)
    (host.home / "there").mkdir()
    rsync.push(ssh.connect("box"), Place("box", "there"), {"big": data})
    assert (host.home / "there/big").stat().st_mode & 0o777 == 0o600
    rsync.pull(ssh.connect("box"), Place("box", "there"), tmp_path / "back", [])
    assert (tmp_path / "back/big").read_bytes() == data


def test_a_transfer_that_fails_says_why(host, tmp_path):
    def with_rsync_there(script):
        (host.home / "bin").mkdir(exist_ok=True)
        (host.home / "bin/rsync").write_text(f"#!/bin/sh\n{script}\n")
        (host.home / "bin/rsync").chmod(0o755)
        (host.home / ".bashrc").write_text(f"PATH={host.home}/bin:$PATH\n")

    def problem(folder="."):
        with pytest.raises(Refused) as raised:
            rsync.pull(ssh.connect("box"), Place("box", folder), tmp_path / "back", [])
        return raised.value

    assert "need rsync" not in str(problem("no-such-folder"))
    with_rsync_there("exec no-such-program")
    assert "Both ends need rsync" in str(problem())

    with_rsync_there("touch begun; exec cat >/dev/null")
    cutter = threading.Thread(target=lambda: wait_for((host.home / "begun").exists) and host.cut())
    cutter.start()
    dropped = problem()
    cutter.join()
    assert isinstance(dropped, ssh.Dropped)
    assert str(dropped) == "the connection to box was lost."


@pytest.mark.parametrize("host", [{"second_factor": True}], indirect=True)
def test_a_jump_hosts_second_factor_has_time_and_is_not_asked_for_unbidden(host, monkeypatch):
    with pytest.raises(ssh.Unreachable, match="wants a password"):
        ssh.connect("behind", may_prompt=False)
    assert host.passwords_typed == 0

    monkeypatch.setattr(ssh, "_CONNECT_S", 1)
    askpass = host.folder / "askpass"
    askpass.write_text(askpass.read_text().replace("\n", f"\n[ -s {host.folder}/asked ] || sleep 2\n", 1))
    ssh.connect("behind")
    assert host.passwords_typed == 2


@pytest.mark.parametrize(
    "script, words",
    [
        (
            '[ "$1" = --version ] && echo 0.1.0 || exit 2',
            f"box has orchestrate 0.1.0, and this machine has {__version__}",
        ),
        ('echo "there is no option $1" >&2; exit 2', "missing or too old on box(.|\n)*there is no option"),
    ],
)
def test_the_projects_environment_goes_first_and_another_version_is_refused(host, script, words):
    command = host.home / "there/.venv/bin/orchestrate"
    command.parent.mkdir(parents=True)
    command.write_text(f"#!/bin/sh\n{script}\n")
    command.chmod(0o755)
    with pytest.raises(ssh.Unreachable, match=words) as raised, Session(Place("box", "there")):
        pass
    assert "/pip install " in str(raised.value)


def test_a_host_refuses_a_laptop_of_another_version():
    command = [sys.executable, ROOT / "launch.py", "--from-laptop=1"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 2
    assert f"this host has orchestrate {__version__}" in done.stderr


def test_a_checkouts_own_launch_py_takes_the_command_over(host, monkeypatch):
    monkeypatch.setattr(project, "PACKAGE", Path.cwd() / "orchestrate")
    Path("launch.py").write_text("print('my own', flush=True)\nfrom orchestrate.cli.main import main\nmain()")
    shipment = project.Project.here().to_send()
    output = Output(out=bytearray())
    with Session(Place("box", "there"), output) as session:
        ending = session.run(Order(Subcommand(["list", "--json"]), manifest=shipment.manifest), shipment.contents)
    assert ending.code == 0
    assert output.out == b"my own\n[]\n"


def test_a_launch_that_was_recalled_before_it_arrived_never_starts(host):
    place = Place("box", "there")
    with Session(place) as late, Session(place) as asking:
        assert asking.ask(Order(Recall("token"))) is None
        with pytest.raises(Refused, match="has abandoned this launch"):
            late.run(Order(Launch(LaunchRequest("local", origin=Origin()), "token"), manifest=Manifest({})))


def test_reports_are_told_from_output_wherever_a_read_ends():
    report = Report(Kind.RESULT, "a\nb")
    lookalike = messages.MARK + b"no JSON\n"
    data = b"(Pdb) \x1e" + report.encode() + lookalike + b"end"
    for cut in range(len(data)):
        first, rest = messages.split(data[:cut])
        second, rest = messages.split(rest + data[cut:])
        parts = first + second
        assert [part for part in parts if isinstance(part, Report)] == [report]
        assert b"".join(part for part in parts if isinstance(part, bytes)) == b"(Pdb) \x1e" + lookalike + b"end"
    assert messages.split(b"(Pdb) ") == ([b"(Pdb) "], b"")


@pytest.mark.parametrize(
    "text, host, folder",
    [
        ("box", "box", "default"),
        ("me@a.b-c:", "me@a.b-c", "default"),
        ("box:~", "box", "."),
        ("box:~/a b/", "box", "a b"),
        ("[::1]:/a", "::1", "/a"),
    ],
)
def test_a_place_is_read(text, host, folder):
    assert Place.parse(text, "default") == Place(host, folder)


@pytest.mark.parametrize(
    "text", ["", "-V", "-a@box", "me@-V", ":dir", "a b", "a;b", "$(a)@b", "box:a\nb", "box:~other"]
)
def test_what_is_no_place_never_reaches_ssh(text):
    with pytest.raises(Refused):
        Place.parse(text, "default")
