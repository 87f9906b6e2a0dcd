"""Runs in the guard: the processes of its rank. The guard adopts their orphans, so they are all its descendants."""

import contextlib
import operator
import time
from typing import NamedTuple

import psutil

from orchestrate.util import processes, procfs, system

BUSY_CPU_SHARE = 0.1  # Idle ranks and workers poll, at a few percent at most.
BUSY_BYTES = 32_768
_BUSY_AWAKE_SHARE = 0.8  # On a crowded machine, work mostly waits for a core.


def members() -> list[psutil.Process]:
    """Return the rank, all that it has started, and our own helpers."""
    return psutil.Process().children(recursive=True) if processes.has_children() else []


def of_the_program() -> list[psutil.Process]:
    """Return the live processes that the program itself has started, and the rank if it lives. Parents come first."""
    found = []
    ours = set()
    for process in members():
        with contextlib.suppress(psutil.Error):
            if system.is_helper(process.name()) or process.ppid() in ours:
                ours.add(process.pid)
            elif process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def names(left: list[psutil.Process]) -> str:
    """Return the names of those processes that still run."""
    found = set()
    for process in left:
        with contextlib.suppress(psutil.Error):
            found.add(f"`{process.name()}`")
    return ", ".join(sorted(found))


def is_fork_of_parent(process: psutil.Process) -> bool:
    """Return whether it runs the same program as its parent does, as a loader's or a pool's worker does."""
    with contextlib.suppress(psutil.Error):
        parent = process.parent()
        return bool(parent and parent.cmdline() == process.cmdline())
    return False


class _Totals(NamedTuple):
    cpu_s: float = 0
    awake_s: float = 0
    moved_bytes: float = 0


class Usage:
    """Tells which of the processes have been busy since the last measurement."""

    def __init__(self) -> None:
        self._before: dict[int, _Totals] = {}
        self._measured_at = time.monotonic()

    def measure(self, our_cpu: dict[int, float]) -> tuple[set[int], set[int]]:
        """Return those that have computed, and those that have moved data. `our_cpu` is taken off first."""
        now = time.monotonic()
        elapsed = now - self._measured_at
        self._measured_at = now
        earlier = self._before
        self._before = {}
        computing = set()
        moving = set()
        for process in members():
            with contextlib.suppress(psutil.Error):
                pid = process.pid
                io = process.io_counters()
                cpu_s = sum(process.cpu_times()[:4]) - our_cpu.get(pid, 0)
                totals = _Totals(cpu_s, procfs.seconds_awake(pid), io.read_chars + io.write_chars)
                self._before[pid] = totals
                gain = _Totals(*map(operator.sub, totals, earlier.get(pid, _Totals())))
                if gain.cpu_s > BUSY_CPU_SHARE * elapsed or gain.awake_s > _BUSY_AWAKE_SHARE * elapsed:
                    computing.add(pid)
                if gain.moved_bytes > BUSY_BYTES or process.status() == psutil.STATUS_DISK_SLEEP:
                    moving.add(pid)
        return computing, moving
