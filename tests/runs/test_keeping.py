"""Pruning, `clean` and `--continue` delete only what we wrote and nothing needs, whatever the disk does."""

import builtins
import collections
import contextlib
import dataclasses
import errno
import io
import os
import random
import shutil
import types
from pathlib import Path

import pytest
import torch

import orchestrate
from orchestrate.runs import checkpoint_files, cleaning, files, records
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job, Size, State
from orchestrate.runs.settings import Settings
from orchestrate.runs.status import JobStatus
from orchestrate.studies import continuing
from orchestrate.training import checkpoint_folder
from orchestrate.util import environment
from orchestrate.util.errors import Refused

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def job(number):
    return Job(number, [], str(number), "local", Size(1, 1, 0), Settings())


def new_run(path):
    run = RunFolder(path)
    run.create()
    files.write(run.record, records.Run(records.FORMAT, "run", 0))
    return run


def save(folder, step, keep=9, best=None, is_best=False, is_sharded=False, is_finite=True):
    """Commit what `Checkpoints.save` would. The shards are written by hand, as real ones need a process group."""
    content = {"format": 1, "step": step, "best": best, "random": [], "parts": {"w": torch.full([64], step)}}
    content["folder"] = checkpoint_files.DEFAULT_FOLDER
    content["finite"] = is_finite
    content["series"] = {"train.py:1": keep}
    if is_sharded:
        content |= {"format": 2, "shards": checkpoint_files.new_shards_name(step)}
        (folder / content["shards"]).mkdir(parents=True)
        (folder / content["shards"] / "__0_0.distcp").write_bytes(bytes(100))
    checkpoint_folder.commit(folder, content, is_best)
    return folder / checkpoint_files.step_name(step)


def clean(run, state=State.COMPLETED):
    cleaning.remove(cleaning.removable(run, [JobStatus(job(0), state, [])]))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder):
    return sorted(os.listdir(folder))


@contextlib.contextmanager
def faults(rng, chance):
    """Make reads and listings fail with EIO, and writes with ENOSPC after a part has been written."""

    def maybe(code):
        if rng.random() < chance:
            raise OSError(code, os.strerror(code))

    class File(io.FileIO):
        def readinto(self, buffer):
            maybe(errno.EIO)
            return super().readinto(buffer)

        def readall(self):
            maybe(errno.EIO)
            return super().readall()

        def write(self, data):
            written = super().write(bytes(data)[: len(data) // 2 + 1])
            maybe(errno.ENOSPC)
            return written

    def failing(function):
        return lambda *args, **options: maybe(errno.EIO) or function(*args, **options)

    def opened(path, mode="r", *args, real=io.open, **options):
        if mode not in ("rb", "wb"):
            return real(path, mode, *args, **options)
        return (io.BufferedReader if mode == "rb" else io.BufferedWriter)(File(path, mode))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(io, "open", opened)
        patch.setattr(builtins, "open", opened)
        patch.setattr(shutil, "_USE_CP_SENDFILE", False)
        patch.setattr(os, "listdir", failing(os.listdir))
        yield


class History:
    """One job's folder, what its user has made of it, and what must therefore survive."""

    def __init__(self, path, seed):
        self.rng = random.Random(seed)
        self.run = new_run(path / "run")
        self.dir, self.is_sharded = self.run.path / "0", self.rng.random() < 0.6
        self.folder = self.dir / "checkpoints"
        if self.rng.random() < 0.25:
            (path / "scratch").mkdir()
            self.dir.mkdir()
            self.folder.symlink_to(path / "scratch")
        self.root = path
        self.step = 0
        self.best = None
        self.made = []
        self.needed = {}
        self.train(0)

    def steps(self):
        return [path for path in checkpoint_files.own_steps(self.folder) if path.suffix == ".pt"]

    def need(self, path):
        """Note a checkpoint's bytes, and its shards."""
        self.made.append(path.read_bytes())
        if (said := checkpoint_files.header(path)) and said.shards:
            self.needed |= contents(self.folder / said.shards)

    def train(self, chance):
        self.step += 1
        is_best = self.best is None or self.rng.random() < 0.3
        with contextlib.suppress(OSError, ValueError), faults(self.rng, chance):  # torch may raise either for a read.
            best = self.step if is_best else self.best
            save(self.folder, self.step, self.rng.choice([1, 3, 9]), best, is_best, self.is_sharded)
        if said := checkpoint_files.header(self.folder / "best.pt"):
            self.best = said.step

    def keep_a_copy(self, _):
        name = self.rng.choice(["mine.pth", "mine.ckpt", "mine", "step-000000000.pt", "step-7.pt.bak"])
        if self.steps() and not (self.folder / name).exists():
            self.need(Path(shutil.copy(self.rng.choice(self.steps()), self.folder / name)))

    def keep_a_folder(self, _):
        copy = self.dir / f"kept{len(self.needed)}" / "checkpoints"
        self.needed |= contents(shutil.copytree(self.folder, copy, dirs_exist_ok=True))

    def link(self, _):
        if self.steps():
            (link := self.folder / f"paper{len(self.made)}").symlink_to(self.rng.choice(self.steps()).name)
            self.need(link)

    def save_by_hand(self, _):
        path = self.folder / self.rng.choice(["best.pt", checkpoint_files.step_name(self.step + 1)])
        if not path.exists():
            torch.save({"step": self.step + 1, "mine": self.rng.random()}, path)
            self.need(path)

    def damage(self, _):
        for path in [*self.steps()[:1], self.folder / "best.pt"][: self.rng.randint(1, 2)]:
            if path.exists() and (data := path.read_bytes()) not in self.made:
                at = data.find(bytes([checkpoint_files.header(path).step]) + bytes(7)) if self.is_whole(path) else 0
                path.write_bytes(self.rng.choice([data[: len(data) // 2], b"", data[:at] + b"x" + data[at + 1 :]]))

    def is_whole(self, path):
        return checkpoint_files.is_intact(path) and checkpoint_files.header(path)

    def clean(self, chance):
        whole = [path for path in [*self.steps(), self.folder / "best.pt"] if self.is_whole(path)]
        best = [path for path in whole if checkpoint_files.header(path).step == self.best]
        with faults(self.rng, chance), contextlib.redirect_stderr(io.StringIO()):
            clean(self.run)
        assert all(map(self.is_whole, whole[:1]))
        assert not best or any(map(self.is_whole, best))

    def branch(self, chance):
        before = contents(self.dir) | contents(self.folder)
        run = new_run(self.root / f"child{self.rng.random()}")
        try:
            with faults(self.rng, chance / 4), continuing.copies(self.dir, 0, run, [job(0), job(1)]):
                pass
        except (Refused, OSError):
            assert contents(run.path).keys() - contents(run.copying).keys() == {run.record}
        else:
            for child in (run.path / "0/checkpoints", run.path / "1/checkpoints"):
                assert sorted(contents(child).values()) == sorted(contents(self.folder).values())
                save(child, self.step + 1, keep=1, best=99, is_best=True)
        assert contents(self.dir) | contents(self.folder) == before

    def take_a_step(self):
        actions = [self.train] * 5 + [self.keep_a_copy, self.keep_a_folder, self.link, self.save_by_hand]
        action = self.rng.choice([*actions, self.damage, self.clean, self.clean, self.branch])
        had_best = self.is_whole(self.folder / "best.pt")
        action(self.rng.choice([0, 0.03, 0.2]))
        assert set(self.made) <= set(contents(self.folder).values()), action
        assert all(path.read_bytes() == data for path, data in self.needed.items()), action
        assert action == self.damage or not had_best or self.is_whole(self.folder / "best.pt"), action


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 1000), marks=pytest.mark.long)], ids=["few", "many"])
def test_nothing_that_a_user_made_or_needs_is_lost(tmp_path, seeds, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for seed in seeds:
        print("seed", seed)
        history = History(tmp_path / str(seed), seed)
        for _ in range(25):
            history.take_a_step()
        shutil.rmtree(history.root)


def test_what_nothing_needs_does_go(tmp_path):
    run = new_run(tmp_path)
    folder = run.path / "0/checkpoints"
    for orphan in ("shards-0000001.5-0123abcd", "shards-000000001-0123abcd"):
        (folder / orphan).mkdir(parents=True)
        (folder / orphan / ".metadata").touch()
    for step in range(1, 6):
        save(folder, step, keep=3, best=1, is_best=step == 1, is_sharded=True)
    assert [name[:16] for name in names(folder) if "shards" in name] == [f"shards-{n:09}" for n in (1, 3, 4, 5)]
    clean(run, State.STOPPED)
    assert len(names(folder)) == 8
    clean(run)
    assert [name[:14] for name in names(folder)] == ["best.pt", *["shards-0000000"] * 2, "step-000000005"]


def test_clean_spares_the_last_checkpoint_before_a_training_diverged(tmp_path):
    run = new_run(tmp_path)
    paths = [save(tmp_path / "0/checkpoints", step, is_finite=step < 3) for step in range(1, 5)]
    clean(run)
    assert [path.exists() for path in paths] == [False, True, False, True]


def test_clean_spares_the_parent_of_a_job_that_has_not_completed(tmp_path):
    run = new_run(tmp_path)
    first = save(tmp_path / "0/checkpoints", 1)
    _ = save(tmp_path / "0/checkpoints", 2)
    parent = JobStatus(job(0), State.COMPLETED, [])
    child = dataclasses.replace(job(1), parent=str(tmp_path / "0"))
    assert cleaning.removable(run, [parent, JobStatus(child, State.PENDING, [])]) == []
    assert cleaning.removable(run, [parent, JobStatus(child, State.COMPLETED, [])]) == [first]


def test_continuing_copies_the_jobs_own_files_whatever_they_are_called(tmp_path):
    own = {"optuna-journal.log", "inner/.hydra/config.yaml", "inner/multirun.yaml"}
    for name in (*own, ".hydra/config.yaml"):
        (tmp_path / "parent" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "parent" / name).touch()
    with continuing.copies(tmp_path / "parent", 0, new_run(tmp_path / "run"), [job(0)]):
        assert {str(path.relative_to(tmp_path / "run/0")) for path in contents(tmp_path / "run/0")} == own


def test_clean_knows_a_folder_of_another_name_from_a_copy_even_after_a_move(tmp_path, monkeypatch):
    run = new_run(tmp_path / "before")
    monkeypatch.setenv(environment.JOB_DIR, str(run.path / "0"))
    checkpoints = orchestrate.Checkpoints(run.path / "0/saves", model=torch.nn.Linear(1, 1))
    for step in (1, 2.0, torch.tensor(3)):
        checkpoints.save(step)
    shutil.copytree(run.path / "0/saves", run.path / "0/checkpoints")
    clean(run := RunFolder(run.path.rename(tmp_path / "after")))
    assert [len(names(run.path / "0" / name)) for name in ("saves", "checkpoints")] == [1, 3]


def test_a_failed_read_never_passes_for_damage_or_for_a_missing_best(tmp_path):
    checkpoints = orchestrate.Checkpoints(tmp_path, model=torch.nn.Linear(1, 1))
    checkpoints.save(1, score=0.1)
    checkpoints.save(2, score=0.9)
    for seed in range(40):
        with contextlib.suppress(OSError), faults(random.Random(seed), 0.1):
            assert checkpoint_folder.latest_readable(tmp_path).name == "step-000000002.pt"
            assert checkpoint_folder.best_score(tmp_path) == 0.9
    (tmp_path / "step-000000002.pt").write_bytes(b"")
    assert checkpoints.load() == 1
    checkpoints.save(2, score=0.5)
    assert checkpoint_folder.best_score(tmp_path) == 0.9


def test_two_models_cannot_share_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.setenv(environment.JOB_DIR, str(tmp_path))
    generator = torch.nn.Linear(1, 1)
    critic = torch.nn.Linear(1, 1)
    first = orchestrate.Checkpoints(model=generator)
    second = orchestrate.Checkpoints(model=critic)
    assert first.load() == second.load() == 0
    first.save(1)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="a folder of its own"):
        second.save(1)
    assert contents(tmp_path) == before
    with pytest.warns(UserWarning, match="another model"):
        assert orchestrate.Checkpoints(model=torch.nn.Linear(1, 1)).load() == 1
    first.save(2)
    orchestrate.Checkpoints(model=generator).save(3)
    del first, generator
    second.save(4)


def test_continuing_shares_inputs_copies_outputs_and_overwrites_nothing(tmp_path):
    parent = tmp_path / "parent"
    run = new_run(tmp_path / "run")
    for name in ("parent", "data", "weights"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    os.utime(tmp_path / "data/file", (1, 1))
    os.mkfifo(parent / "pipe")
    (parent / "file").chmod(0o444)
    for name, target in {"data": "../data", "weights": "../weights", "top": "..", "loop": "loop"}.items():
        (parent / name).symlink_to(target)
    with continuing.copies(parent, 100, run, [job(0)]) as warnings:
        assert len(warnings) == 2
        assert "data is kept" in warnings[0]
    assert [name for name in names(run.path / "0") if (run.path / "0" / name).is_symlink()] == ["data", "loop", "top"]
    assert (run.path / "0/weights/file").read_text() == "weights"
    assert (run.path / "0/file").stat().st_mode & 0o200
    with pytest.raises(Refused, match="would overwrite"), continuing.copies(parent, 100, run, [job(0)]):
        pass
    with pytest.raises(KeyboardInterrupt), continuing.copies(parent, 100, run, [job(1)]):
        raise KeyboardInterrupt
    assert names(run.path / "1") == []
    with pytest.raises(Refused, match="is within"), continuing.copies(parent, 100, new_run(parent / "in"), [job(0)]):
        pass


def test_a_checkpoint_is_known_as_ours_whatever_classes_its_parts_hold(tmp_path):
    state = {"recent": collections.deque([1, 2]), "seen": {1}, "by_type": {torch.float16: collections.Counter("ab")}}
    checkpoints = orchestrate.Checkpoints(tmp_path, keep=1, part=types.SimpleNamespace(state_dict=lambda: state))
    with torch.serialization.safe_globals([collections.deque]):
        checkpoints.save(1, score=1)
        checkpoints.save(2, score=2)
    assert names(tmp_path) == ["best.pt", "step-000000002.pt"]
