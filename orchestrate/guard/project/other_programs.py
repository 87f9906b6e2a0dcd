"""Tells when the job's processes that have no view of the snapshot, such as shells, have been at work."""

import contextlib
import os
import re
import time
from dataclasses import dataclass

import psutil

from orchestrate.guard import family

_STARTING_S = 30  # A tool such as `tee` is taken to have read its configs by then. An interpreter never is.
_SPAWN_S = 0.2
_INTERPRETER = re.compile(r"(ba|da|k|z|a|t?c|fi)?sh|g?make|(python|perl|ruby|node|lua|julia|R)[\d.]*")


@dataclass(frozen=True)
class Activity:
    may_have_read: bool = False
    may_have_written: bool = False
    written_by_python: int = 0  # The processes that have a view have written so many bytes.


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
        self._started_at: float | None = None  # A program may start and end between two looks.

    def note_view(self, pid: int) -> None:
        self._with_view.setdefault(pid, 0)

    def note_start(self) -> None:
        """A process is about to start a program."""
        self._started_at = time.monotonic()

    def look(self) -> Activity:
        """Return what they may have done since the last look."""
        written_by_python = self._written_by_python()
        was_starting = self._started_at is not None
        if not (was_starting or self._before):
            return Activity(written_by_python=written_by_python)
        if self._started_at is not None and time.monotonic() > self._started_at + _SPAWN_S:
            self._started_at = None
        earlier_members, self._members = self._members, {process.pid for process in family.members()}
        before, self._before = self._before, {}
        has_read = has_written = was_starting
        for process in family.of_the_program():
            try:
                if self._has_view(process):
                    continue
                io, earlier = process.io_counters(), before.get(process.pid, _Counts())
                now = self._before[process.pid] = _Counts(io.read_count, io.write_chars)
                has_read |= now.reads != earlier.reads and _may_read_code(process)
                has_written |= now.bytes_written != earlier.bytes_written
            except psutil.Error:  # It has just ended, and has counts that we may not read.
                has_read = True
        begun = self._members - earlier_members - self._with_view.keys()  # A zombie's counts are nobody's yet.
        ended = before.keys() - self._before.keys() - self._with_view.keys()
        # The counts of one that has ended are its parent's now. Those tell us nothing if the parent has a view.
        is_unaccounted = bool(ended) and (bool(self._with_view) or not self._before)
        return Activity(has_read or bool(begun or ended), has_written or is_unaccounted, written_by_python)

    def _written_by_python(self) -> int:
        total = 0
        for pid, before in list(self._with_view.items()):
            try:
                self._with_view[pid] = psutil.Process(pid).io_counters().write_chars
                total += self._with_view[pid] - before
            except psutil.AccessDenied:  # It is ending, or has made itself unreadable.
                pass
            except psutil.NoSuchProcess:
                del self._with_view[pid]
        return total

    def _has_view(self, process: psutil.Process) -> bool:
        """Parents are asked about before their children."""
        if process.ppid() in self._with_view and family.is_fork_of_parent(process):
            self.note_view(process.pid)
        if process.pid in self._with_view and not _name_of(process).startswith(("python", "pypy")):
            del self._with_view[process.pid]  # It has become another program.
        return process.pid in self._with_view


def _may_read_code(process: psutil.Process) -> bool:
    return time.time() - process.create_time() < _STARTING_S or bool(_INTERPRETER.fullmatch(_name_of(process)))


def _name_of(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.AccessDenied):
        return os.path.basename(process.exe())
    return process.name()
