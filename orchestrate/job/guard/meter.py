"""Runs in the guard: measures what its rank uses, and sees on which GPUs it computes.

The meter has a thread of its own, because the driver, or a read of a large process's pages, can take seconds.
"""

import math
import resource
import signal
import threading
import time
from dataclasses import dataclass
from typing import Any

from orchestrate.job.guard import descendants
from orchestrate.runs.records import Resources
from orchestrate.util import gpus, procfs
from orchestrate.util.clock import Backoff

_FIRST_GPU_SAMPLE_S = 2
_LAST_SEARCH_S = 0.5
_MEMORY_CPU_SHARE = 0.01  # Reading the processes' pages may take this much of a core.
_RECENT_S = 30
_IDLE_PERCENT = 1


@dataclass
class _GpuUse:
    """The sums over a GPU's samples. Each counts for the time since the one before."""

    seconds: float = 0
    percent_seconds: float = 0
    peak_bytes: int | None = None
    total_bytes: int | None = None

    def add(self, load: gpus.Load, seconds: float) -> None:
        self.percent_seconds += load.percent * seconds
        self.seconds += seconds
        self.peak_bytes = max(self.peak_bytes or 0, load.used_bytes)
        self.total_bytes = load.total_bytes

    def summary(self, is_unopened: bool) -> dict[str, Any]:
        percent = round(self.percent_seconds / self.seconds, 1) if self.seconds else None
        is_idle = is_unopened if percent is None else percent < _IDLE_PERCENT
        return {"percent": percent, "peak_bytes": self.peak_bytes, "total_bytes": self.total_bytes, "is_idle": is_idle}


class Meter:
    def __init__(self, pid: int, host: str, own_gpus: list[str], others_gpus: list[str]) -> None:
        self._pid = pid
        self._host = host
        self._others_gpus = others_gpus
        self._gpus = {id: _GpuUse() for id in own_gpus}
        self._began = time.monotonic()
        self._gpus_sampled = self._began
        self._memory_due = self._began
        self._peak_bytes = 0
        self._kills = procfs.kills_for_memory()
        self._kill_seen_at = -math.inf
        self.strays: list[str] = []  # The rank holds a context on these GPUs of other ranks.
        self._has_named_strays = False
        self.has_seen_a_process = False  # Some process, perhaps a child of the rank, has opened one of its GPUs.
        threading.Thread(target=self._keep_sampling, daemon=True).start()

    def find_strays_quickly(self) -> None:
        """The rank is about to be killed, which must not wait for a driver that is slow or stuck."""
        if self._others_gpus:
            search = threading.Thread(target=self._find_strays, daemon=True)
            search.start()
            search.join(_LAST_SEARCH_S)

    def take_new_strays(self) -> list[str]:
        """Return `strays` the first time that there are any, and nothing from then on."""
        if self._has_named_strays or not self.strays:
            return []
        self._has_named_strays = True
        return self.strays

    def _find_strays(self) -> None:
        if not self.strays:
            self.strays = [gpu.id for gpu in gpus.describe(self._others_gpus) if self._pid in gpu.pids]

    def memory_ran_out(self) -> bool:
        """Return whether the kernel has just killed some process of this node for memory."""
        kills = procfs.kills_for_memory()
        if kills != self._kills:
            self._kills = kills
            self._kill_seen_at = time.monotonic()
        return time.monotonic() - self._kill_seen_at < _RECENT_S

    def total(self, is_unopened: bool) -> Resources:
        """Call this once all the rank's processes have been reaped. `is_unopened` says that none has opened a GPU."""
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        peak = max(self._peak_bytes, ended.ru_maxrss << 10)  # The kernel has the largest process's exact peak.
        used = [{"host": self._host, "id": id} | use.summary(is_unopened) for id, use in self._gpus.items()]
        return Resources(round(time.monotonic() - self._began, 2), ended.ru_utime + ended.ru_stime, peak, used)

    def _keep_sampling(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        backoff = Backoff(longest_s=15, shortest_s=0.4, share=0.2)
        while True:
            backoff.sleep()
            self.memory_ran_out()
            if time.monotonic() >= self._memory_due:
                self._sample_memory()
            if backoff.waited_s() >= _FIRST_GPU_SAMPLE_S:
                self._sample_gpus()

    def _sample_memory(self) -> None:
        before = time.thread_time()
        self._peak_bytes = max(self._peak_bytes, sum(map(procfs.memory_share, descendants.members())))
        self._memory_due = time.monotonic() + (time.thread_time() - before) / _MEMORY_CPU_SHARE

    def _sample_gpus(self) -> None:
        seconds = time.monotonic() - self._gpus_sampled
        self._gpus_sampled = time.monotonic()
        self._find_strays()
        for gpu in gpus.describe(list(self._gpus)):
            self.has_seen_a_process |= bool(gpu.pids)
            if load := gpus.load(gpu):
                self._gpus[gpu.id].add(load, seconds)
