"""Runs in the supervisor of a job in a held allocation. It starts its own node's guards as a local one does."""

import functools
import math
import os
import time
from collections.abc import Callable, Mapping

from orchestrate.backends.held import node_server
from orchestrate.backends.held.messages import Peer
from orchestrate.backends.local.queue import LocalAllocation
from orchestrate.backends.slurm import scheduler, stops
from orchestrate.job.messages import OWN_NODE, REMOTE
from orchestrate.job.patches import submitit_hooks
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job, Stop
from orchestrate.util import processes, system

_NOT_SLURMS = (Stop.INTERRUPT, Stop.CANCEL)


class HeldAllocation(LocalAllocation):
    has_distant_console = sends_warnings = True

    def __init__(self, run: RunFolder, job: Job, slurm_id: str, job_id: str, peers: list[Peer]) -> None:
        super().__init__(run, job)
        self.handle = slurm_id
        self.job_id = job_id
        self._slurm_id = slurm_id
        self._peers = peers
        self._own_limit_at = time.monotonic() + (self.time_limit_s or math.inf)

    def start(
        self, folder: AttemptFolder, in_child: Callable[[], None], variables: Mapping[str, str]
    ) -> dict[int, list[int]]:
        self.time_limit_s = self._own_limit_at - time.monotonic()  # As under -g, restarts share the one limit.
        size = self._job.size
        children = {}
        for rank in range(size.ranks):
            arguments = [str(self._run.path), str(folder.job), str(folder.number), str(rank), REMOTE]
            own = submitit_hooks.local_variables(self.job_id, size.ranks, rank, size.nodes)
            start = functools.partial(self._start_on, rank // size.tasks_per_node, "guard", arguments, own, in_child)
            children[processes.fork(start, system.ORPHANED)] = [rank]
        return children

    def start_service(self, job: Job, own_node: int | None, arguments: list[str], in_child: Callable[[], None]) -> int:
        if own_node is None:
            return super().start_service(job, own_node, arguments, in_child)
        node = job.size.nodes + own_node
        start = functools.partial(self._start_on, node, "service", [*arguments, OWN_NODE], {}, in_child)
        return processes.fork(start, system.ORPHANED)

    def _start_on(
        self, node: int, role: str, arguments: list[str], variables: dict[str, str], in_child: Callable[[], None]
    ) -> int:
        before = dict(os.environ)
        in_child()
        os.setsid()  # A program that signals its process group then reaches only itself and its guard.
        os.environ.update(variables)
        if node == 0:
            return node_server.become_guard(self._job, role, arguments)
        return node_server.stand_in(self._peers[node - 1], role, arguments, dict(os.environ.items() - before.items()))

    def lost_node(self) -> str | None:
        return next((peer.address for peer in self._peers if not node_server.answers(peer)), None)

    def signals_every_process(self) -> bool:
        return scheduler.signals_every_process()

    def is_being_ended(self) -> bool:
        return stops.is_ending(self._slurm_id)

    def classify_stop(self, stop: Stop, has_saved: bool) -> tuple[Stop, bool]:
        """Nothing starts the job again by itself, as its allocation is not requeued."""
        if stop in _NOT_SLURMS:
            return stop, False
        if stop is Stop.TIMEOUT and time.monotonic() >= self._own_limit_at:
            return stop, False
        if stop is Stop.TIMEOUT or self.is_being_ended():
            return Stop.EVICT, False
        return stop, False
