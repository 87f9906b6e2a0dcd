"""The project's folder on the host, and how it is brought up to date.

A file is replaced or removed only while it has the very content that a laptop sent, so nothing else can be lost.
rsync cannot tell that, so it fills a private folder, from which the files are put in place here.
"""

import contextlib
import fcntl
import glob
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from orchestrate.remote.messages import File, checksum
from orchestrate.runs import files, find, status
from orchestrate.runs.folder import RunFolder
from orchestrate.util.errors import Refused

_MOST_NAMED = 10
_NO_FILE = "no file"  # In place of a checksum, for a folder or a dangling link.


@dataclass(frozen=True)
class ProjectLock:
    """The right to change the project's files. A launch holds it until it has its snapshot."""

    fd: int

    def release(self) -> None:
        with contextlib.suppress(OSError):
            fcntl.flock(self.fd, fcntl.LOCK_UN)  # Closing is not enough if the program has forked as it was imported.
        os.close(self.fd)


@dataclass(frozen=True)
class _Update:
    added: list[str]
    replaced: list[str]
    removed: list[str]


class ProjectFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._meta = root / find.RECEIVED
        self._sent = self._meta / "files.json"  # Each file's checksum, or two while it is being replaced.
        self._ended = self._meta / "ended.json"  # The runs that were seen to have ended.
        self._answers = self._meta / "launches"

    def create(self, mode: int) -> None:
        self.root.mkdir(mode & 0o777 | 0o700, parents=True, exist_ok=True)
        self._answers.mkdir(parents=True, exist_ok=True)
        (self._meta / ".gitignore").write_text("*\n")

    def is_new(self) -> bool:
        return not self._sent.exists()

    def _lock(self) -> ProjectLock:
        fd = os.open(self._meta / "lock", os.O_WRONLY | os.O_CREAT, 0o666)
        with contextlib.suppress(OSError):  # Lustre may be mounted without flock.
            if not files.flock(fd, wait=False):
                with contextlib.suppress(OSError):  # The laptop has gone.
                    print(f"waiting for another launch in {self.root}", file=sys.stderr)
                files.flock(fd)
        return ProjectLock(fd)

    # What became of each launch

    def answer(self, token: str) -> Path:
        """Return the file that has the folder of that launch's run. It is empty if the launch was given up."""
        return self._answers / token

    def has_answer(self, token: str) -> bool:
        return files.is_listed(self.answer(token))

    def run_of(self, token: str) -> RunFolder | None:
        path = files.read_bytes(self.answer(token)) if self.has_answer(token) else b""
        return RunFolder(os.fsdecode(path)) if path else None

    def recall(self, token: str) -> RunFolder | None:
        """Return the launch's run. A launch that is planning is waited for, and one that has not begun never will."""
        lock = self._lock()
        try:
            if not self.has_answer(token):
                self.answer(token).touch()
            return self.run_of(token)
        finally:
            lock.release()

    # The files

    def receive(self, wanted: Mapping[str, File], ask_for: Callable[[list[str], Path], None]) -> ProjectLock:
        """Make the folder hold the `wanted` files, and return the lock. Nothing changes until all have arrived.

        The lock is not held while files travel, as the laptop may fall silent. So the plan is made again after that.
        """
        contents: dict[str, bytes] = {}
        while True:
            with contextlib.ExitStack() as locked:
                lock = self._lock()
                locked.callback(lock.release)
                update = self._plan(wanted)
                needed = {wanted[name].checksum for name in update.added + update.replaced} - contents.keys()
                if not needed:
                    self._apply(update, wanted, contents)
                    locked.pop_all()
                    return lock
            contents |= self._transfer(sorted(needed), ask_for)

    def _transfer(self, checksums: list[str], ask_for: Callable[[list[str], Path], None]) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory(prefix="incoming-", dir=self._meta) as incoming:
            ask_for(checksums, Path(incoming))
            arrived = [files.read_bytes(Path(incoming, name)) for name in files.listing(Path(incoming))]
        contents = {checksum(data): data for data in arrived}
        if not contents.keys() >= set(checksums):
            raise Refused("rsync did not copy all the files completely. Nothing was changed. Try again.")
        return contents

    def _plan(self, wanted: Mapping[str, File]) -> _Update:
        """Return what has to change, or refuse if that would lose anything."""
        sent = _read(self._sent)
        found = {name: self._checksum_of(name) for name in wanted.keys() | sent.keys()}
        checksums = {name: file.checksum for name, file in wanted.items()}
        differing = sorted(name for name in found if found[name] != checksums.get(name))
        ours = [name for name in differing if found[name] in sent.get(name, ())]
        ours = [name for name in ours if not (self.root / name).is_symlink()]
        blocked = {name for name in differing if name in wanted and self._lies_below_a_file(name, ours)}
        others = [name for name in differing if name in blocked or (found[name] and name not in ours)]
        if others:
            lines = [f"{name} ({'edited there' if name in sent else 'not sent by us'})" for name in others]
            raise Refused(
                f"these files in {self.root} differ from yours, and would be lost:{_some(lines)}\n"
                "Copy them to this machine, or move them away there, or use another DIR. Nothing was changed."
            )
        if differing:
            self._require_no_job_reads(found)
        return _Update(
            added=[name for name in differing if not found[name]],
            replaced=[name for name in ours if name in wanted],
            removed=[name for name in ours if name not in wanted],
        )

    def _apply(self, update: _Update, wanted: Mapping[str, File], contents: Mapping[str, bytes]) -> None:
        before = _read(self._sent)
        after = {name: [file.checksum] for name, file in wanted.items()}
        if before != after:  # Should we be killed halfway, both versions are then known to be ours.
            files.write(self._sent, {name: before.get(name, []) + after.get(name, []) for name in before | after})
        for name in update.removed + update.replaced:
            path = self.root / name  # Python would trust bytecode of the same size and second.
            for stale in path.parent.glob(f"__pycache__/{glob.escape(path.stem)}.*.pyc"):
                stale.unlink()
        for name in update.removed:
            (self.root / name).unlink()
            self._remove_if_empty((self.root / name).parent)
        for name in update.added + update.replaced:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            files.write_bytes(self.root / name, contents[wanted[name].checksum], mode=wanted[name].mode)
        for name, file in wanted.items():
            path = self.root / name
            now = path.stat().st_mode & 0o777
            allowed = now & file.mode | file.mode & 0o700  # The umask here may allow less than the laptop's.
            if now != allowed and not path.is_symlink():
                path.chmod(allowed)
        if before != after:
            files.write(self._sent, after)

    def _checksum_of(self, name: str) -> str | None:
        path = self.root / name
        if path.is_file():
            return checksum(files.read_unnoticed(path))
        return _NO_FILE if os.path.lexists(path) else None

    def _lies_below_a_file(self, name: str, ours: list[str]) -> bool:
        above = [self.root / folder for folder in Path(name).parents if str(folder) not in ours]
        return any(os.path.lexists(path) and not path.is_dir() for path in above)

    def _remove_if_empty(self, folder: Path) -> None:
        """Python would import an empty folder as a package."""
        while folder != self.root and folder != Path.cwd():
            with contextlib.suppress(OSError):
                (folder / "__pycache__").rmdir()
            try:
                folder.rmdir()
            except OSError:
                return
            folder = folder.parent

    def _require_no_job_reads(self, names: Iterable[str]) -> None:
        """A run is read only until it has been seen to end, as a project may have thousands."""
        ended = _read(self._ended)
        folders = {Path.cwd(), *(self.root / folder for name in names for folder in Path(name).parents)}
        runs = [run for folder in folders for run in find.launched_from(folder)]
        for run in runs:
            touched = [str(run.record.stat().st_mtime_ns)]  # Each new submission rewrites that record.
            if ended.get(str(run.path)) == touched:
                continue
            with contextlib.suppress(files.Damaged):
                live = [each for each in status.read_all(run).values() if each.verdict is None]
                if not (live or run.waiting_stage()):
                    ended[str(run.path)] = touched
                elif _reads_the_project(run, live):
                    raise Refused(
                        f"the run in {run.path} is live and has no snapshot, so your changes would change its code. "
                        "Wait for it, `cancel` it, or use another DIR. Nothing was changed."
                    )
        files.try_write(self._ended, ended)


def _reads_the_project(run: RunFolder, live: list[status.JobStatus]) -> bool:
    from orchestrate.backends import control, stage_status

    if found := stage_status.of(run):
        return found.state.live and (found.stage.has_current_code or not run.launch(found.stage.launch).copies())
    has_copy = {number: bool(run.launch(number).with_code()) for number in {each.job.launch for each in live}}
    bare = [each.job.number for each in live if not (each.job.use_snapshot and has_copy[each.job.launch])]
    return any(each.verdict is None for each in control.survey(run, bare))


def _read(path: Path) -> dict[str, list[str]]:
    """Without the record no file counts as ours, which is safe."""
    try:
        return dict(json.loads(files.read_bytes(path)))
    except (FileNotFoundError, ValueError):
        return {}


def _some(lines: list[str]) -> str:
    shown = lines[:_MOST_NAMED]
    if len(lines) > _MOST_NAMED:
        shown.append(f"and {len(lines) - _MOST_NAMED} more")
    return "".join(f"\n  {line}" for line in shown)
