"""Runs in the supervisor: notices that no rank makes progress, and gathers their samples."""

import contextlib
import time
from collections.abc import Mapping

from orchestrate.runs import files
from orchestrate.runs.folder import AttemptFolder
from orchestrate.runs.records import Job, Sample


class StallClock:
    """Counts the time that we watched without seeing progress. Time spent suspended does not count."""

    def __init__(self, job: Job, folder: AttemptFolder) -> None:
        self._folder, self._interval = folder, job.settings.pulse_interval_s
        self._pulses: dict[int, bytes] = {}
        self._checked = time.monotonic()
        self.idle = 0.0

    def tick(self, ranks: set[int]) -> None:
        elapsed = time.monotonic() - self._checked
        if elapsed < self._interval / 2:
            return
        self._checked += elapsed
        before, self._pulses = self._pulses, dict.fromkeys(ranks, b"")
        for rank in ranks:
            with contextlib.suppress(OSError):
                self._pulses[rank] = self._folder.of_rank(rank, "pulse").read_bytes()
        self.idle = self.idle + min(elapsed, self._interval + 0.5) if self._pulses == before else 0.0


def read_samples(folder: AttemptFolder, ranks: set[int], look: int) -> dict[int, Sample | None]:
    samples = {rank: files.read(Sample, folder.of_rank(rank, "sample")) for rank in ranks}
    return {rank: sample if sample and sample.look == look else None for rank, sample in samples.items()}


def save_stacks(folder: AttemptFolder, samples: Mapping[int, Sample | None]) -> None:
    sections = [f"== rank {rank}\n{s.stacks if s else 'no answer'}" for rank, s in sorted(samples.items())]
    files.append(folder.stacks, "\n".join([f"==== {time.strftime('%Y-%m-%d %H:%M:%S')}", *sections, ""]))
