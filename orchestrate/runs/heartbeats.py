"""Tells whether a process that works for a run still lives, from any host.

On its own host, /proc knows. For the others, the process touches a file every few seconds.
"""

import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from orchestrate.runs import files
from orchestrate.runs.folder import RunFolder
from orchestrate.util.system import ProcessId

_BEAT_S = 5
SILENT_S = 60  # A process that cannot be seen from here counts as dead after this long without a beat.


@dataclass(frozen=True)
class Heartbeat:
    """The file of a driver, or of a command that is submitting jobs. The process removes it when it is done."""

    process: ProcessId
    is_driver: bool
    runs_program: bool = False  # The driver is within the user's program, for a stage or a search.


def beat(path: Path, until: threading.Event) -> threading.Thread:
    """Keep touching the file, in the background."""

    def keep_touching() -> None:
        while not until.wait(_BEAT_S):
            with contextlib.suppress(OSError):  # The file server is away, or the file has been taken from us.
                os.utime(path)

    thread = threading.Thread(target=keep_touching, name="orchestrate-heartbeat", daemon=True)
    thread.start()
    return thread


def is_beating(process: ProcessId, path: Path) -> bool:
    lives = process.alive()
    if lives is None:
        return files.is_listed(path) and time.time() - files.modified(path) < SILENT_S
    return lives


def is_alive(run: RunFolder, process: ProcessId) -> bool:
    return is_beating(process, _file_of(run, process))


def add(run: RunFolder, heartbeat: Heartbeat) -> Path:
    run.heartbeats.mkdir(exist_ok=True)
    path = _file_of(run, heartbeat.process)
    files.write(path, heartbeat)
    return path


def remove(run: RunFolder, process: ProcessId) -> None:
    with contextlib.suppress(OSError):
        _file_of(run, process).unlink()


@contextlib.contextmanager
def while_submitting(run: RunFolder) -> Iterator[None]:
    """Let other hosts see that this command lives."""
    me = ProcessId.own()
    is_done = threading.Event()
    beat(add(run, Heartbeat(me, is_driver=False)), until=is_done)
    try:
        yield
    finally:
        is_done.set()
        remove(run, me)


def other_live_drivers(run: RunFolder) -> list[Heartbeat]:
    return [each for each in _drivers(run) if each.process != ProcessId.own() and is_alive(run, each.process)]


def dead_drivers(run: RunFolder) -> list[ProcessId]:
    """Return the drivers that have died before their work was done."""
    dead = [each.process for each in _drivers(run) if not is_alive(run, each.process)]
    # A driver that has finished since the listing has removed its file first.
    return [process for process in dead if files.is_listed(_file_of(run, process))]


def _drivers(run: RunFolder) -> list[Heartbeat]:
    names = files.listing(run.heartbeats) if files.is_listed(run.heartbeats) else []
    found = [files.read_if_whole(Heartbeat, run.heartbeats / name) for name in names]
    return [each for each in found if each and each.is_driver]


def _file_of(run: RunFolder, process: ProcessId) -> Path:
    return run.heartbeats / hashlib.sha256(files.encode(process)).hexdigest()[:16]
