"""Runs in the supervisor: notices that no rank makes progress, and saves the stacks."""

import time
from collections.abc import Mapping

from orchestrate.runs import files
from orchestrate.runs.folder import AttemptFolder
from orchestrate.runs.records import Sample


class StallClock:
    """It counts the time that we watched without seeing progress. Time spent suspended or blocked does not count."""

    def __init__(self, pulse_interval_s: float) -> None:
        self._longest_step = min(pulse_interval_s + 0.5, 1.5)
        self._progress: object = None
        self._checked = time.monotonic()
        self.idle = 0.0

    def tick(self, progress: object) -> None:
        """`progress` is anything that changes when the job does."""
        elapsed = time.monotonic() - self._checked
        self._checked += elapsed
        if progress == self._progress:
            self.idle += min(elapsed, self._longest_step)
        else:
            self._progress, self.idle = progress, 0.0


def save_stacks(folder: AttemptFolder, samples: Mapping[int, Sample | None]) -> None:
    sections = [f"== rank {rank}\n{s.stacks if s else 'no answer'}" for rank, s in sorted(samples.items())]
    files.append(folder.stacks, "\n".join([f"==== {time.strftime('%Y-%m-%d %H:%M:%S')}", *sections, ""]))
