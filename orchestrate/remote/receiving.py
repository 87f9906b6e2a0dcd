"""Brings the project's folder on the host up to date. The agent runs this.

A file is replaced or removed only while it has the very content that a laptop sent, so nothing else can be lost.
"""

import contextlib
import fcntl
import glob
import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from orchestrate.backends import control, stage_status
from orchestrate.remote.project import checksum
from orchestrate.runs import files, find, status
from orchestrate.runs.folder import RunFolder
from orchestrate.util.errors import Refused

Listing = Mapping[str, tuple[str, int]]  # Each file has its checksum and its mode.
_MOST_NAMED = 10


@dataclass(frozen=True)
class Update:
    added: list[str]
    replaced: list[str]
    removed: list[str]


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._meta = root / find.RECEIVED
        self._sent = self._meta / "files.json"  # Each file has its checksum, or two while it is being replaced.
        self._ended = self._meta / "ended.json"

    def is_new(self) -> bool:
        return not self._sent.exists()

    def answer(self, token: str) -> Path:
        """The launch with that token writes its run's folder here."""
        return self._meta / "launches" / token

    def lock(self, on_waiting: Callable[[], None]) -> IO[str]:
        """A launch holds this from its first change of a file until it has its snapshot. Close it to let go."""
        self.answer("").mkdir(parents=True, exist_ok=True)
        (self._meta / ".gitignore").write_text("*\n")
        file = (self._meta / "lock").open("w")
        with contextlib.suppress(OSError):  # Lustre may be mounted without flock.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                on_waiting()
                fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def plan(self, wanted: Listing) -> Update:
        """Return what has to change, or refuse if that would lose anything."""
        sent = _read(self._sent)
        found = {name: self._content(name) for name in wanted.keys() | sent.keys()}
        differing = sorted(name for name, content in found.items() if content != wanted.get(name, [None])[0])
        ours = [name for name in differing if found[name] in sent.get(name, ())]
        ours = [name for name in ours if not (self.root / name).is_symlink()]
        blocked = {name for name in differing if name in wanted and self._lies_below_a_file(name, ours)}
        if others := [name for name in differing if name in blocked or (found[name] and name not in ours)]:
            lines = [f"{name} ({'edited there' if name in sent else 'not sent by us'})" for name in others]
            raise Refused(
                f"these files in {self.root} differ from yours, and would be lost:{_some(lines)}\n"
                "Copy them to this machine, or move them away there, or use another DIR. Nothing was changed."
            )
        added = [name for name in differing if not found[name]]
        update = Update(added, [name for name in ours if name in wanted], [name for name in ours if name not in wanted])
        if differing:
            self._require_no_job_reads(found)
        return update

    def apply(self, update: Update, wanted: Listing, contents: Mapping[str, bytes]) -> None:
        before, after = _read(self._sent), {name: [content] for name, (content, _) in wanted.items()}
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
            files.write_bytes(self.root / name, contents[wanted[name][0]], mode=wanted[name][1])
        for name, (_, mode) in wanted.items():
            path = self.root / name
            now = path.stat().st_mode & 0o777
            allowed = now & mode | mode & 0o700  # The umask here may allow less than the laptop's.
            if now != allowed and not path.is_symlink():
                path.chmod(allowed)
        if before != after:
            files.write(self._sent, after)

    def _content(self, name: str) -> str | None:
        path = self.root / name
        if path.is_file():
            return checksum(files.read_unnoticed(path))
        return "no file" if os.path.lexists(path) else None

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
        for run in (run for folder in folders for run in find.launched_from(folder)):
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
    if found := stage_status.of(run):
        return found.state.live and (found.stage.has_current_code or not run.launch(found.stage.launch).copies())
    has_copy = {number: bool(run.launch(number).with_code()) for number in {each.job.launch for each in live}}
    bare = [each.job.number for each in live if not (each.job.use_snapshot and has_copy[each.job.launch])]
    return any(each.verdict is None for each in control.survey(run, bare))


def _read(path: Path) -> dict[str, list[str]]:
    """Without this record no file counts as ours, which is safe."""
    try:
        return dict(json.loads(files.read_bytes(path)))
    except (FileNotFoundError, ValueError):
        return {}


def _some(lines: Iterable[str]) -> str:
    every = list(lines)
    more = [f"and {len(every) - _MOST_NAMED} more"] if len(every) > _MOST_NAMED else []
    return "".join(f"\n  {line}" for line in [*every[:_MOST_NAMED], *more])
