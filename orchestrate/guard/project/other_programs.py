"""Tells when the job's processes that have no view of the snapshot, such as shells, have been at work."""

import contextlib
import os
import re
import time
from dataclasses import dataclass

import psutil

from orchestrate.guard import family

_STARTING_S = 30  # A tool such as `tee` is taken to have read its configs by then. An interpreter never is.
_INTERPRETER = re.compile(r"(ba|da|k|z|a|t?c|fi)?sh|g?make|(python|perl|ruby|node|lua|julia|R)[\d.]*")


@dataclass(frozen=True)
class Activity:
    may_have_read: bool = False
    may_have_written: bool = False


@dataclass(frozen=True)
class _Counts:
    """A process's counts include those of the children that it has waited for."""

    reads: int = 0
    bytes_written: int = 0


class OtherPrograms:
    def __init__(self) -> None:
        self._with_view: set[int] = set()
        self._before: dict[int, _Counts] = {}
        self._starts = 0  # So many more looks have to allow for a program that starts and ends between two of them.

    @property
    def may_be_running(self) -> bool:
        return bool(self._before or self._starts)

    def note_view(self, pid: int) -> None:
        self._with_view.add(pid)

    def note_start(self) -> None:
        """A process is about to start a program."""
        self._starts = 2

    def look(self) -> Activity:
        """Return what they may have done since the last look."""
        before, self._before = self._before, {}
        has_read = has_written = self._starts > 0
        self._starts = max(0, self._starts - 1)
        alive = family.of_the_program()
        self._with_view &= {process.pid for process in alive}
        for process in alive:
            try:
                if self._has_view(process):
                    continue
                io, earlier = process.io_counters(), before.get(process.pid, _Counts())
                now = self._before[process.pid] = _Counts(io.read_count, io.write_chars)
                has_read |= now.reads != earlier.reads and _may_read_code(process)
                has_written |= now.bytes_written != earlier.bytes_written
            except psutil.Error:  # It has just ended, and has counts that we may not read.
                has_read = True
        ended = before.keys() - self._before.keys() - self._with_view
        # The counts of one that has ended are its parent's now. Those tell us nothing if the parent has a view.
        is_unaccounted = bool(ended) and (bool(self._with_view) or not self._before)
        return Activity(has_read or bool(ended), has_written or is_unaccounted)

    def _has_view(self, process: psutil.Process) -> bool:
        """Parents are asked about before their children."""
        if process.ppid() in self._with_view and family.is_fork_of_parent(process):
            self._with_view.add(process.pid)
        if process.pid in self._with_view and not _name_of(process).startswith(("python", "pypy")):
            self._with_view.remove(process.pid)  # It has become another program.
        return process.pid in self._with_view


def _may_read_code(process: psutil.Process) -> bool:
    return time.time() - process.create_time() < _STARTING_S or bool(_INTERPRETER.fullmatch(_name_of(process)))


def _name_of(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.AccessDenied):
        return os.path.basename(process.exe())
    return process.name()
