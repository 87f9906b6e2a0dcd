"""Which files go to a host, and what becomes of those that are there."""

import random
import subprocess

import pytest

from orchestrate.remote import receiving
from orchestrate.remote.project import Project, checksum
from orchestrate.remote.ssh import Place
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


def send(root, sources):
    folder, wanted = receiving.Folder(root), {name: (checksum(data), 0o644) for name, data in sources.items()}
    with folder.lock(print):
        update = folder.plan(wanted)
        folder.apply(
            update, wanted, {checksum(sources[name]): sources[name] for name in update.added + update.replaced}
        )
    return update


@pytest.mark.parametrize("seed", range(5))
def test_nothing_is_lost_that_a_laptop_did_not_send(tmp_path, seed):
    chance, root, here, sent = random.Random(seed), tmp_path / "there", {}, {}
    names = ["a.py", "b c.py", "p/__init__.py", "p/q/m.py", "p/q/[n].py", "conf/x.yaml"]
    for turn in range(120):
        name, action = chance.choice(names), chance.choice(["edit"] * 4 + ["delete", "edit there", "delete there"] * 2)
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
            update, sent = send(root, here), dict(here)
            assert contents_of(root) == here | theirs
            assert {*update.added, *update.replaced} == {name for name in here if before.get(name) != here[name]}


def test_a_deleted_package_cannot_be_imported_there(tmp_path):
    send(tmp_path / "there", {"p/q/m.py": b"", "kept/m.py": b"", "a.py": b"X = 1"})
    stale = ["p/q/__pycache__/m.cpython-311.pyc", "__pycache__/a.cpython-311.pyc"]
    write(tmp_path / "there", dict.fromkeys([*stale, "kept/data.bin"], b""))
    send(tmp_path / "there", {"a.py": b"X = 2"})
    assert contents_of(tmp_path / "there").keys() == {"a.py", "kept/data.bin"} and not (tmp_path / "there/p").exists()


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
    root, wanted = tmp_path / "above/project", ["a.py", "conf/x.yaml", "p/small.json", "p/é f.py"]
    others = ["secret.py", "p/secret.py", "build/m.py", "outputs/r/0/c.yaml", "data/x.txt", "model.pt", ".venv/m.py"]
    write(root, dict.fromkeys(wanted + others, b"") | {".gitignore": b"secret.py\r\n/build/\r\n", "bin/run": b""})
    if repository:
        subprocess.run(["git", "init", "-q", root / repository], check=True)
    assert list(Project(root).to_send().contents) == wanted
    assert "bin/run" in Project(root).to_send(["bin/run"]).contents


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
