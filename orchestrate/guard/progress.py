"""Runs in the guard: judges its rank's progress by two standards.

A job is reported when its main threads have not *advanced*. It is ended only when there is no sign of *work* at all.
"""

import contextlib
import operator
import time
from collections.abc import Callable
from typing import Any

import psutil

from orchestrate.guard.rank_watch import RankWatch, collective_of
from orchestrate.rank import probe
from orchestrate.runs.records import Pulse
from orchestrate.util import stacks, system
from orchestrate.util.stacks import Frame

_BUSY_CPU_SHARE = 0.1  # Idle ranks and workers poll, at a few percent at most.
_BUSY_AWAKE_SHARE = 0.8  # On a crowded machine, work mostly waits for a core.
_BUSY_BYTES = 32_768
_BUSY_SOCKET_BYTES_PER_S = 4096  # The store's own traffic stays below this.


class Progress:
    def __init__(self, watch: RankWatch, log_sizes: Callable[[], list[int]], interval_s: float) -> None:
        self._watch, self._log_sizes, self._interval_s = watch, log_sizes, interval_s
        self._seen: dict[str, Any] = {}
        self._usage: dict[int, tuple[float, float, int]] = {}
        self._checked = time.monotonic()
        self._waited_s = 0.0
        self.is_computing = False

    def pulse(self) -> Pulse:
        """Compare with the last call. A rank that finishes collectives is asked only the quick question."""
        elapsed, self._checked = time.monotonic() - self._checked, time.monotonic()
        rank_computes, moves_data, children_work = self._busy(elapsed)
        awake, moved = system.main_thread_usage(self._watch.pid)
        self.is_computing = self._growth("awake", awake) > _BUSY_CPU_SHARE * elapsed and rank_computes
        main_moves_data = self._growth("moved", moved) > _BUSY_BYTES
        has_printed = self._changed("output", self._log_sizes())
        has_worked = has_printed or moves_data or children_work
        waited_s, self._waited_s = self._waited_s + min(elapsed, self._interval_s + 0.5), 0.0

        answer = self._watch.ask(probe.QUICK)
        if answer and self._changed("collectives", answer["collectives"]):
            return Pulse(has_advanced=True, has_worked=True)
        answer = answer and self._watch.ask(probe.FULL, 1.0)
        if not answer or "facts" not in answer:  # C code holds the GIL, or the program is not Python.
            return Pulse(self.is_computing or has_worked, has_worked or rank_computes)

        stack = [Frame(*frame) for frame in answer["stack"]]
        has_moved = self._changed("position", (answer["position"], answer["variables"]))
        uses_network = self._growth("sockets", answer["socket_bytes"]) > _BUSY_SOCKET_BYTES_PER_S * elapsed
        others_move = self._changed("others", answer["others_variables"])
        if collective := collective_of(answer, stack):
            is_recorded = collective.number is not None
            self._waited_s = waited_s if is_recorded or not has_moved else 0.0
            uses_nccl = any(group.startswith("nccl") for group in answer["collectives"])
            if (uses_nccl and not has_moved) or (self.is_computing and stacks.distributed_call(stack)):
                rank_computes = False  # NCCL spins while it waits or connects.
        helpers_work = rank_computes or children_work or uses_network or others_move
        has_advanced = (
            has_moved
            or main_moves_data
            or (self.is_computing and rank_computes)
            or (children_work and not answer["threads"])  # It can only be waiting for them, as in os.system.
            or (helpers_work and stacks.waits_for_helpers(stack))
            or (uses_network and not answer["threads"])
        )
        return Pulse(has_advanced, has_advanced or has_worked or helpers_work, self._waited_s, collective)

    def _changed(self, name: str, value: Any) -> bool:
        before, self._seen[name] = self._seen.get(name), value
        return bool(before != value)

    def _growth(self, name: str, value: float) -> float:
        before, self._seen[name] = self._seen.get(name, 0), value
        return float(abs(value - before))

    def _busy(self, elapsed: float) -> tuple[bool, bool, bool]:
        """Return whether the rank has computed, whether it has moved data, and whether a child has done either."""
        before, self._usage, rank = self._usage, {}, self._watch.pid
        computing, moving = set(), set()
        with contextlib.suppress(psutil.Error):
            for process in [root := psutil.Process(rank), *root.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    io = process.io_counters()
                    cpu = sum(process.cpu_times()[:4]) - (self._watch.probe_cpu if process.pid == rank else 0)
                    now = self._usage[process.pid] = (
                        cpu,
                        system.seconds_awake(process.pid),
                        io.read_chars + io.write_chars,
                    )
                    cpu, awake, moved = map(operator.sub, now, before.get(process.pid, (0, 0, 0)))
                    if cpu > _BUSY_CPU_SHARE * elapsed or awake > _BUSY_AWAKE_SHARE * elapsed:
                        computing.add(process.pid)
                    if moved > _BUSY_BYTES or process.status() == psutil.STATUS_DISK_SLEEP:
                        moving.add(process.pid)
        return rank in computing, rank in moving, bool((computing | moving) - {rank})
