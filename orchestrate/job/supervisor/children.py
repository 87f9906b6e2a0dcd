"""Runs in the supervisor: all that an attempt does to its child processes. A test gives it a table of its own."""

import signal
import socket
from collections.abc import Collection, Iterable

from orchestrate.job.supervisor import store
from orchestrate.util import processes


class Children:
    def __init__(self) -> None:
        self._freeze_watch = processes.FreezeWatch()

    def start_store(self, listener: socket.socket) -> int:
        return store.start(listener)

    def reap(self) -> dict[int, int]:
        """Return the exit code of each child that has ended."""
        return processes.reap()

    def revive(self, pids: Iterable[int]) -> None:
        self._freeze_watch.check(pids)

    def terminate(self, pid: int) -> None:
        processes.send(pid, signal.SIGTERM)

    def kill_all(self, spare: Collection[int]) -> None:
        processes.end_descendants(spare)
