"""Runs in the guard, and only when `profile` asks: samples where its rank's time goes."""

import random
import time
from collections import Counter

from orchestrate.guard.rank_watch import RankWatch
from orchestrate.rank import probe
from orchestrate.runs.records import Profile
from orchestrate.util import gpus, stacks, system
from orchestrate.util.stacks import Frame

_MEAN_PAUSE_S = 0.02
_ASK_GPU_EVERY = 25  # NVML itself averages over up to a second.


class Profiler:
    def __init__(self, watch: RankWatch, own_gpus: list[str], look: int, seconds: float) -> None:
        self._watch, self._gpus, self._look, self._end = watch, own_gpus, look, time.monotonic() + seconds
        self._kinds: Counter[str] = Counter()
        self._lines: Counter[str] = Counter()
        self._loads: list[gpus.Load] = []

    def pause(self) -> float:
        """It varies, so that the samples cannot fall into step with the program."""
        return random.uniform(0.5, 1.5) * _MEAN_PAUSE_S

    def step(self) -> Profile | None:
        """Take one sample. Return the profile once the time is up."""
        if self._kinds.total() % _ASK_GPU_EVERY == 0:
            self._loads += gpus.load(self._gpus)
        is_running, answer = system.is_running(self._watch.pid), self._watch.ask(probe.QUICK)
        stack = [Frame(*frame) for frame in answer["stack"]] if answer else []
        unfinished = (
            [group for group, (began, ended) in answer["collectives"].items() if began > ended] if answer else []
        )
        if stacks.loads_data(stack):
            kind = "data"
        elif stacks.distributed_call(stack) or any(not is_running or group.startswith("nccl") for group in unfinished):
            kind = "ranks"
        else:
            kind = "computing"
        self._kinds[kind] += 1
        self._lines[stacks.where(stack) or "C code that holds the GIL"] += 1
        return self._profile() if time.monotonic() >= self._end else None

    def _profile(self) -> Profile:
        data, ranks, computing = (self._kinds[kind] / self._kinds.total() for kind in ("data", "ranks", "computing"))
        gpu = ""
        if self._loads:
            use, fullest = sum(load.percent for load in self._loads) / len(self._loads), max(self._loads)
            gpu = f"{use:.0f}%, {fullest.used_bytes / 2**30:.1f} of {fullest.total_bytes / 2**30:.0f} GiB"
        return Profile(self._look, data, ranks, computing, self._lines.most_common(1)[0][0], gpu)
