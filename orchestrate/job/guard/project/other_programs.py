"""Tells when the job's processes that have no view of the snapshot, such as shells, have been at work."""

import contextlib
import os
import re
import time
from dataclasses import dataclass

import psutil

from orchestrate.job.guard import descendants

_STARTING_S = 30  # A tool such as `tee` is taken to have read its configs by then. An interpreter never is.
_SPAWN_S = 0.2
_INTERPRETER = re.compile(r"(ba|da|k|z|a|t?c|fi)?sh|g?make|(python|perl|ruby|node|lua|julia|R)[\d.]*")


@dataclass(frozen=True)
class Activity:
    may_have_read: bool = False
    may_have_written: bool = False
    written_by_python: int = 0  # The processes that have a view have written so many bytes, beside their logs.


@dataclass(frozen=True)
class _Counts:
    """A process's counts include those of the children that it has waited for."""

    reads: int = 0
    bytes_written: int = 0


class OtherPrograms:
    def __init__(self) -> None:
        self._with_view: dict[int, int] = {}  # Each process has the number of bytes that it had written.
        self._before: dict[int, _Counts] = {}
        self._members: set[int] = set()
        self._started_at: float | None = None  # The job last started a program then.
        self._is_starting = False  # The latest program may start and end between two checks.

    def note_view(self, pid: int) -> None:
        self._with_view.setdefault(pid, 0)

    def note_start(self) -> None:
        """A process is about to start a program."""
        self._started_at = time.monotonic()
        self._is_starting = True

    def activity(self) -> Activity:
        """Return what they may have done since the last call."""
        written_by_python = self._written_by_python()
        if self._started_at is None:
            return Activity(written_by_python=written_by_python)
        was_starting = self._is_starting
        self._is_starting = time.monotonic() < self._started_at + _SPAWN_S
        earlier_members = self._members
        self._members = {process.pid for process in descendants.members()}
        before = self._before
        self._before = {}
        has_read = was_starting
        has_written = was_starting
        with_view: set[int] = set()
        for process in descendants.of_the_program():
            with contextlib.suppress(psutil.Error):  # The process has just ended.
                if self._has_view(process, with_view):
                    with_view.add(process.pid)
                    continue
                io = process.io_counters()
                earlier = before.get(process.pid, _Counts())
                now = _Counts(io.read_count, io.write_chars)
                self._before[process.pid] = now
                has_read |= now.reads != earlier.reads and _may_read_code(process)
                has_written |= now.bytes_written != earlier.bytes_written
        begun = self._members - earlier_members - with_view
        ended = before.keys() - self._before.keys() - with_view
        # The counts of one that has ended become its parent's, but only once that has waited for it.
        is_unaccounted = bool((begun | ended) & self._members - self._before.keys())
        is_unaccounted |= bool(ended) and (bool(with_view) or not self._before)
        return Activity(has_read or bool(begun or ended), has_written or is_unaccounted, written_by_python)

    def _written_by_python(self) -> int:
        total = 0
        for pid, before in list(self._with_view.items()):
            try:
                self._with_view[pid] = psutil.Process(pid).io_counters().write_chars - _printed_by(pid)
                total += max(0, self._with_view[pid] - before)
            except psutil.AccessDenied:  # The process is ending, or has made itself unreadable.
                pass
            except psutil.NoSuchProcess:
                del self._with_view[pid]
        return total

    def _has_view(self, process: psutil.Process, with_view: set[int]) -> bool:
        """`with_view` has its parent, if that has a view."""
        if process.ppid() in with_view and descendants.is_fork_of_parent(process):
            return True
        return process.pid in self._with_view and _name_of(process).startswith(("python", "pypy"))


def _printed_by(pid: int) -> int:
    """Return the size of the logs behind stdout and stderr. psutil has no sizes."""
    sizes = {}
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            found = os.stat(f"/proc/{pid}/fd/{descriptor}")
            sizes[found.st_ino] = found.st_size
    return sum(sizes.values())


def _may_read_code(process: psutil.Process) -> bool:
    return time.time() - process.create_time() < _STARTING_S or bool(_INTERPRETER.fullmatch(_name_of(process)))


def _name_of(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.AccessDenied):
        return os.path.basename(process.exe())
    return process.name()
