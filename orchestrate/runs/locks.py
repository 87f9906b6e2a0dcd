"""A run's locks. They hold between hosts, and whoever has lost one can no longer write through it.

A lock is a folder with one *holder's folder* in it. It is taken by renaming a new folder into its place, which fails
while a holder is there. The holder writes each file in its own folder and moves it out from there. So once that folder
has been taken away, because the holder gave no sign of life, its writes fail, however late it wakes up.
"""

import contextlib
import enum
import os
import shutil
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrate.runs import files, heartbeats
from orchestrate.runs.folder import RunFolder
from orchestrate.util.errors import Refused
from orchestrate.util.system import ProcessId

_HOLDER = "holder.json"


class Role(enum.Enum):
    """The values are the locks' names on disk."""

    SUBMIT = "turn"  # The holder is choosing jobs now, and no one else may until it has recorded them.
    SWEEP = "sweep"  # The holder is a stage, a search or a sweeper, and will submit more.
    CALLBACKS = "callbacks"  # The holder is a rank that runs a Hydra callback on state which all jobs share.


class Lost(Refused):
    """Another command has taken the lock."""


class Lock:
    """Held by this process until `release`, or the end of a `with` block."""

    def __init__(self, run: RunFolder, folder: Path) -> None:
        self.run = run
        self._folder = folder
        self._released = threading.Event()
        self._heartbeat = heartbeats.beat(folder / _HOLDER, until=self._released)

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def is_released(self) -> bool:
        return self._released.is_set()

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join()  # A rank that has another thread cannot fork its workers safely.
        with contextlib.suppress(OSError):
            _take_away(self._folder)

    def renew(self) -> None:
        """Give a sign of life, or raise Lost."""
        with self._unless_lost():
            os.utime(self._folder / _HOLDER)

    def write(self, path: Path, record: Any) -> None:
        with self._unless_lost():
            files.write_bytes(path, files.encode(record), self._folder)

    def create(self, path: Path, record: Any) -> bool:
        with self._unless_lost():
            return files.create(path, record, self._folder)

    @contextlib.contextmanager
    def _unless_lost(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            if files.is_listed(self._folder) or self.run.is_gone():
                raise
            raise Lost(
                f"this command gave no sign of life for {heartbeats.SILENT_S} s, and another has taken over "
                f"{self.run}. `status` shows its jobs."
            ) from None


def take(run: RunFolder, role: Role) -> Lock | None:
    """Return the lock, or None if another process has it."""
    for folder in _holders_folders(run, role):
        if _holder_in(folder):
            return None
        with contextlib.suppress(FileNotFoundError):
            _take_away(folder)
    run.locks.mkdir(exist_ok=True)
    place = run.locks / role.value
    name = uuid.uuid4().hex
    if not files.create_folder(place, {f"{name}/{_HOLDER}": ProcessId.own()}):
        return None
    return Lock(run, place / name)


def own(run: RunFolder, role: Role) -> Lock | None:
    """Return the lock that this process has taken earlier, if it still has it."""
    for folder in _holders_folders(run, role):
        if files.read_if_whole(ProcessId, folder / _HOLDER) == ProcessId.own():
            return Lock(run, folder)
    return None


def is_own(run: RunFolder, role: Role) -> bool:
    holders = [files.read_if_whole(ProcessId, folder / _HOLDER) for folder in _holders_folders(run, role)]
    return ProcessId.own() in holders


def release_own(run: RunFolder, role: Role) -> None:
    if lock := own(run, role):
        lock.release()


def holder(run: RunFolder, role: Role) -> ProcessId | None:
    """Return the other process that has the lock, if there is one."""
    for folder in _holders_folders(run, role):
        if process := _holder_in(folder):
            return process
    return None


def _holders_folders(run: RunFolder, role: Role) -> list[Path]:
    place = run.locks / role.value
    if not (files.is_listed(run.locks) and files.is_listed(place)):
        return []
    return [place / name for name in files.listing(place, "[0-9a-f]{32}")]


def _holder_in(folder: Path) -> ProcessId | None:
    process = files.read_if_whole(ProcessId, folder / _HOLDER)
    if process is None or process == ProcessId.own():
        return None
    return process if heartbeats.is_beating(process, folder / _HOLDER) else None


def _take_away(folder: Path) -> None:
    shutil.rmtree(folder.rename(folder.parent.with_name(f".{folder.name}.gone")), ignore_errors=True)
