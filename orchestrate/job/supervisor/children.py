"""Runs in the supervisor: an attempt's child processes, which are its store and the tasks that stand for its guards."""

import signal
import socket
from collections.abc import Collection, Iterable

from orchestrate.job.supervisor import store
from orchestrate.job.supervisor.allocation import Allocation
from orchestrate.job.supervisor.guards import Guards
from orchestrate.runs.records import Size
from orchestrate.util import processes
from orchestrate.util.clock import Clock

_TERMINATE_S = 0.2


class ProcessTable:
    """All that a job's attempts do to processes. A test gives the attempt a table of its own."""

    def __init__(self) -> None:
        self._freeze_watch = processes.FreezeWatch()
        self._store = store.Server()

    def start_store(self, listener: socket.socket) -> int:
        return self._store.serve(listener)

    def reap(self) -> dict[int, int]:
        """Return the exit code of each child that has ended."""
        ended = processes.reap()
        if self._store.kept_pid in ended:
            self._store.forget()
        return ended

    def unfreeze(self, pids: Iterable[int]) -> None:
        self._freeze_watch.check(pids)

    def terminate(self, pid: int) -> None:
        processes.send(pid, signal.SIGTERM)

    def kill_all(self, spare: Collection[int]) -> None:
        processes.end_descendants([*spare, self._store.kept_pid])

    def close(self) -> None:
        """Call this after the last attempt."""
        self._store.close()


class Store:
    """The store's port is open from the start. Its process may wait until a rank calls, as many jobs never do."""

    def __init__(self, size: Size, table: ProcessTable) -> None:
        self._has_peers = size.ranks > 1
        self._table = table
        self.listener = store.reserve_port(size.all_nodes, size.ranks)
        self.pid = 0
        self.exit_code: int | None = None  # Set if the store died while the job needed it.

    @property
    def port(self) -> int:
        return int(self.listener.getsockname()[1])

    @property
    def awaits_first_call(self) -> bool:
        return self._has_peers and not self.pid

    def start(self) -> None:
        self.pid = self._table.start_store(self.listener)


class Tasks:
    """The children that the allocation has started: guards, their wrappers, or an srun that stands for many."""

    def __init__(self, allocation: Allocation, guards: Guards, table: ProcessTable) -> None:
        self._allocation = allocation
        self._guards = guards
        self._table = table
        self.ranks: dict[int, list[int]] = {}  # The ranks that end with each live child.

    def reap(self) -> dict[int, int]:
        """Note which ranks were lost with their task. Return the exit code of each child that has ended."""
        ended = self._table.reap()
        self._guards.listen()
        for pid in ended:
            ranks = self.ranks.pop(pid, [])
            if self._allocation.starts_guards_itself:  # A guard may outlive its wrapper. Its link shows its end.
                ranks = [rank for rank in ranks if self._guards.ends[rank].placement is None]
            self._guards.lose(ranks)
        self._guards.services.note_ended_tasks(ended)
        return ended

    def unfreeze(self, store_pid: int) -> None:
        self._table.unfreeze(filter(None, [*self.ranks, *self._guards.services.tasks, store_pid]))

    def kept(self) -> list[int]:
        """Return the keeper, which serves the next attempt too. It may stay only if each of its guards ended well."""
        is_done = all(end.exit for end in self._guards.ends)
        return [pid for pid in self.ranks if pid == self._allocation.keeper_pid and is_done]

    def unfinished(self) -> set[int]:
        return self.ranks.keys() - self.kept()

    def terminate(self, clock: Clock) -> None:
        """After SIGTERM, srun kills its tasks, which SIGKILL would leave running."""
        left = [*self.unfinished(), *self._guards.services.tasks]
        for pid in left:
            self._table.terminate(pid)
            clock.sleep(_TERMINATE_S / len(left))

    def kill_all(self, spare: Collection[int] = ()) -> None:
        """Kill all that is below the supervisor, other than the keeper and the children in `spare`."""
        self._table.kill_all(spare=[*self.kept(), *spare])
