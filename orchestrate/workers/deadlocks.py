"""Runs in the rank: a thread that finds forked loader workers that have deadlocked.

A worker has deadlocked when every thread of the program in it waits, with no timeout, for a lock that no other
process can reach. That is a proof, so a worker that is merely slow is never taken for a deadlocked one.
"""

import _thread
import functools
import os
import signal
import time
from collections.abc import Callable

from orchestrate.util import file_descriptors, processes, procfs, stacks, system

_CHECK_EVERY_S = 0.2
_CALM_S = 0.8  # The thread waits this long instead while no worker is new or under suspicion.
_NEW_FOR_S = 2
_STACK_WAIT_S = 0.3

_watched: dict[int, Callable[[], None]] = {}
_newest = 0.0


def watch(pid: int, on_deadlock: Callable[[], None]) -> None:
    """Call `on_deadlock`, once and from another thread, if that child process deadlocks."""
    global _newest
    _newest = time.monotonic()
    _start_thread()
    _watched[pid] = on_deadlock


def forget(pid: int) -> None:
    _watched.pop(pid, None)


@functools.cache
def stack_file() -> int:
    """Return the descriptor to which the watched workers write their stacks."""
    return file_descriptors.memory_file()


def line_of(pid: int) -> str:
    """Return the line at which a watched worker stands."""
    start = os.fstat(stack_file()).st_size
    deadline = time.monotonic() + _STACK_WAIT_S
    if procfs.catches(pid, system.DUMP_WORKER_STACK):
        processes.send(pid, system.DUMP_WORKER_STACK)
    while time.monotonic() < deadline:
        time.sleep(0.01)
        if os.fstat(stack_file()).st_size > start and procfs.deadlocked_threads(pid):  # The dump is whole.
            break
    threads = stacks.parse_dump(os.pread(stack_file(), 1 << 20, start).decode(errors="replace"))
    return stacks.where(threads[-1]) if threads else "an unknown line"


@functools.cache
def _start_thread() -> None:
    """The thread is not one of `threading`'s, so the program neither sees it nor waits for it."""
    _thread.start_new_thread(_check_for_ever, ())


def _check_for_ever() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    system.name_own_thread("deadlocks")
    before: dict[int, dict[int, int]] = {}
    while True:
        is_calm = not any(before.values()) and time.monotonic() > _newest + _NEW_FOR_S
        time.sleep(_CALM_S if is_calm else _CHECK_EVERY_S)
        # The threads cannot be read at one instant. Two equal readings show that none ran in between.
        now = {pid: procfs.deadlocked_threads(pid) for pid in list(_watched)}
        for pid, threads in now.items():
            if threads and threads == before.get(pid) and pid in _watched:
                _watched.pop(pid, lambda: None)()
        before = now
