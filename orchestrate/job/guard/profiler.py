"""Runs in the guard, and only when `profile` asks: samples where its rank's time goes."""

import random
import time
from collections import Counter, deque

from orchestrate.job.guard.rank_watch import RankWatch
from orchestrate.job.rank import probe
from orchestrate.runs.records import Profile
from orchestrate.util import gpus, procfs, stacks
from orchestrate.util.stacks import Frame

_MEAN_PAUSE_S = 0.02
_WATCHDOG_S = 0.15  # NCCL's watchdog checks every 100 ms, and a collective counts as unfinished until it has.
_ASK_GPU_EVERY = 25  # NVML itself averages over up to a second.


class Profiler:
    def __init__(self, watch: RankWatch, own_gpus: list[str], request: int, seconds: float) -> None:
        self._watch = watch
        self._gpus = own_gpus
        self._request = request
        self._end = time.monotonic() + seconds
        self._kinds: Counter[str] = Counter()
        self._lines: Counter[str] = Counter()
        self._loads: list[gpus.Load] = []
        self._uses_nccl = False
        # Each sample that counts as computing so far: its time, and how far each busy NCCL group had finished.
        self._maybe_waits: deque[tuple[float, dict[str, int]]] = deque()

    def pause(self) -> float:
        """The pause varies, so that the samples cannot fall into step with the program."""
        return random.uniform(0.5, 1.5) * _MEAN_PAUSE_S

    def step(self) -> Profile | None:
        """Take one sample. Return the profile once the time is up."""
        if self._kinds.total() % _ASK_GPU_EVERY == 0:
            self._loads += filter(None, map(gpus.load, gpus.describe(self._gpus)))
        is_running = procfs.is_running(self._watch.pid)
        answer = self._watch.ask(probe.QUICK)
        stack = [Frame(*frame) for frame in answer["stack"]] if answer else []
        counts: dict[str, list[int]] = answer["collectives"] if answer else {}
        nccls = {group: numbers for group, numbers in counts.items() if group.startswith("nccl")}
        self._uses_nccl |= bool(nccls)
        self._reclassify(nccls)
        is_in_gloo = any(began > ended for group, (began, ended) in counts.items() if group not in nccls)
        if stacks.loads_data(stack):
            kind = "data"
        elif stacks.distributed_call(stack) or (is_in_gloo and not is_running):
            kind = "ranks"
        else:
            kind = "computing"
            behind = {group: ended for group, (began, ended) in nccls.items() if began != ended}
            self._maybe_waits.append((time.monotonic(), behind))
        self._kinds[kind] += 1
        self._lines[stacks.where(stack) or "C code that holds the GIL"] += 1
        return self._profile() if time.monotonic() >= self._end else None

    def _reclassify(self, nccls: dict[str, list[int]]) -> None:
        """An earlier sample was a wait if its collective is still unfinished now that the watchdog has checked."""
        while self._maybe_waits and time.monotonic() - self._maybe_waits[0][0] > _WATCHDOG_S:
            _, before = self._maybe_waits.popleft()
            if any(before.get(group) == ended for group, (_, ended) in nccls.items()):
                self._kinds.update(computing=-1, ranks=1)

    def _profile(self) -> Profile:
        data, ranks, computing = (self._kinds[kind] / self._kinds.total() for kind in ("data", "ranks", "computing"))
        gpu = ""
        if self._loads:
            use = sum(load.percent for load in self._loads) / len(self._loads)
            fullest = max(self._loads)
            gpu = f"{use:.0f}%, {fullest.used_bytes / 2**30:.1f} of {fullest.total_bytes / 2**30:.0f} GiB"
        return Profile(self._request, data, ranks, computing, self._lines.most_common(1)[0][0], gpu, self._uses_nccl)
