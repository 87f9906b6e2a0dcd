"""Which files go to a host, and what becomes of those that are there."""

import random
import stat
import subprocess
import threading

import pytest
from harness import wait_for

from orchestrate.remote import receiving
from orchestrate.remote.messages import File, checksum
from orchestrate.remote.project import Project
from orchestrate.runs.find import RECEIVED
from orchestrate.util.errors import Refused


@pytest.fixture(autouse=True)
def apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def write(root, contents):
    for name, data in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


def contents_of(root):
    paths = [path for path in root.rglob("*") if path.is_file() and RECEIVED not in path.parts]
    return {str(path.relative_to(root)): path.read_bytes() for path in paths}


def receive(root, sources, meanwhile=lambda: None, mode=0o644):
    """Return the project's lock, and the contents that have travelled. rsync's part is done by hand."""
    by_checksum = {checksum(data): data for data in sources.values()}
    travelled = set()

    def copy(checksums, into):
        write(into, {name: by_checksum[name] for name in checksums})
        travelled.update(by_checksum[name] for name in checksums)
        meanwhile()

    folder = receiving.ProjectFolder(root)
    folder.create(0o755)
    return folder.receive({name: File(checksum(data), mode) for name, data in sources.items()}, copy), travelled


def send(root, sources, **options):
    lock, travelled = receive(root, sources, **options)
    lock.release()
    return travelled


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 5))])
def test_nothing_is_lost_that_a_laptop_did_not_send(tmp_path, seed):
    chance = random.Random(seed)
    root = tmp_path / "there"
    here = {}
    sent = {}
    names = ["a.py", "b c.py", "p/__init__.py", "p/q/m.py", "p/q/[n].py", "conf/x.yaml"]
    for turn in range(120):
        name = chance.choice(names)
        action = chance.choice(["edit"] * 4 + ["delete", "edit there", "delete there"] * 2)
        if action == "edit":
            here[name] = b"%d" % chance.randrange(3)
        elif action == "delete":
            here.pop(name, None)
        elif action == "delete there":
            (root / name).unlink(missing_ok=True)
        elif chance.random() < 0.2:
            write(root, {name: b"theirs %d" % turn})
        before = contents_of(root)
        theirs = {name: data for name, data in before.items() if data.startswith(b"theirs")}
        if theirs.keys() & (here | sent).keys():
            with pytest.raises(Refused, match="would be lost"):
                send(root, here)
            assert contents_of(root) == before
        else:
            travelled = send(root, here)
            sent = dict(here)
            assert contents_of(root) == here | theirs
            assert travelled == {data for name, data in here.items() if before.get(name) != data}


def test_a_deleted_package_cannot_be_imported_there(tmp_path):
    send(tmp_path / "there", {"p/q/m.py": b"", "kept/m.py": b"", "a.py": b"X = 1"})
    stale = ["p/q/__pycache__/m.cpython-311.pyc", "__pycache__/a.cpython-311.pyc"]
    write(tmp_path / "there", dict.fromkeys([*stale, "kept/data.bin"], b""))
    send(tmp_path / "there", {"a.py": b"X = 2"})
    assert contents_of(tmp_path / "there").keys() == {"a.py", "kept/data.bin"}
    assert not (tmp_path / "there/p").exists()


@pytest.mark.parametrize("obstacle", ["a folder", "a link", "a dangling link", "a file above"])
def test_other_things_in_a_files_place_are_kept(tmp_path, obstacle):
    root = tmp_path / "there"
    send(root, {"p/m.py": b"old", "a.py": b"old"})
    (root / "p/m.py").rename(tmp_path / "moved.py")
    if obstacle == "a folder":
        (root / "p/m.py").mkdir()
    elif obstacle == "a file above":
        (root / "p").rmdir()
        (root / "p").touch()
    else:
        (root / "p/m.py").symlink_to(tmp_path / ("moved.py" if obstacle == "a link" else "nothing"))
    with pytest.raises(Refused, match=r"p/m\.py"):
        send(root, {"p/m.py": b"new", "a.py": b"new"})
    assert (root / "a.py").read_bytes() == (tmp_path / "moved.py").read_bytes() == b"old"


def test_an_update_that_was_cut_short_is_made_whole(tmp_path, monkeypatch):
    write_new = receiving.files.write_new

    def interrupted_at_a_py(path, data, mode):
        if (tmp_path / "there/c.py").exists():
            raise KeyboardInterrupt
        write_new(path, data, mode)

    send(tmp_path / "there", {"a.py": b"1", "b.py": b"1"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(receiving.files, "write_new", interrupted_at_a_py)
        send(tmp_path / "there", {"a.py": b"2", "b.py": b"1", "c.py": b"2"})
    send(tmp_path / "there", {"a.py": b"3"})
    assert contents_of(tmp_path / "there") == {"a.py": b"3"}


@pytest.mark.parametrize("repository", [".", "..", None])
def test_the_files_are_a_snapshots_less_the_ignored(tmp_path, repository):
    root = tmp_path / "above/project"
    wanted = ["a.py", "conf/x.yaml", "p/small.json", "p/é f.py"]
    others = ["secret.py", "p/secret.py", "build/m.py", "outputs/r/0/c.yaml", "data/x.txt", "model.pt", ".venv/m.py"]
    write(root, dict.fromkeys(wanted + others, b"") | {".gitignore": b"secret.py\r\n/build/\r\n", "bin/run": b""})
    if repository:
        subprocess.run(["git", "init", "-q", root / repository], check=True)
    assert list(Project(root).to_send().manifest.files) == wanted
    assert "bin/run" in Project(root).to_send(["bin/run"]).manifest.files


def test_a_launch_that_gets_in_while_files_travel_does_not_mix_its_code_in(tmp_path):
    root = tmp_path / "there"
    send(root, {"a.py": b"old", "b.py": b"shared"})
    rivals = [{"a.py": b"theirs", "b.py": b"theirs", "c.py": b"theirs"}]

    def let_a_rival_in():
        if rivals:
            send(root, rivals.pop())

    send(root, {"a.py": b"ours", "b.py": b"shared"}, meanwhile=let_a_rival_in)
    assert contents_of(root) == {"a.py": b"ours", "b.py": b"shared"}


def test_a_launch_waits_until_the_one_before_has_its_snapshot(tmp_path, capsys):
    root = tmp_path / "there"
    lock, _ = receive(root, {"a.py": b"first"})
    second = threading.Thread(target=send, args=(root, {"a.py": b"second"}))
    second.start()
    try:
        wait_for(lambda: "waiting for another launch" in capsys.readouterr().err, timeout=10)
        assert contents_of(root) == {"a.py": b"first"}
    finally:
        lock.release()
        second.join()
    assert contents_of(root) == {"a.py": b"second"}


def test_a_file_that_arrives_damaged_changes_nothing(tmp_path):
    root = tmp_path / "there"

    def damage():
        for path in root.glob(f"{RECEIVED}/incoming-*/*"):
            path.write_bytes(b"X =")

    with pytest.raises(Refused, match="Nothing was changed"):
        send(root, {"a.py": b"X = 1"}, meanwhile=damage)
    assert contents_of(root) == {}


def test_a_private_file_is_private_on_its_way_and_there(tmp_path):
    root = tmp_path / "there"
    modes = []

    def note_modes():
        modes.extend(stat.S_IMODE(path.stat().st_mode) for path in root.glob(f"{RECEIVED}/incoming-*"))

    send(root, {"key.yaml": b"k: 1"}, meanwhile=note_modes, mode=0o600)
    assert modes == [0o700]
    assert stat.S_IMODE((root / "key.yaml").stat().st_mode) == 0o600
    assert not list(root.glob(f"{RECEIVED}/incoming-*"))
