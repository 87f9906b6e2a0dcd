"""How far a job has come, and whether it is stalled. What no record shows is None."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrate.runs import files, metrics, splicing
from orchestrate.runs.folder import AttemptFolder

LONGEST_PAUSE_S = 5  # The record of a job that moves is at most this old.
_LOGGED_AFTER_S = 2  # Steps that are logged this long after a bar's end are of other work than the bar's.


@dataclass(frozen=True)
class Progress:
    time: float  # When the step was reached.
    step: int | None
    total: int | None = None
    steps_per_s: float | None = None
    seconds_left: float | None = None
    is_rough: bool = False  # The step is only a count of batches, so the steps that the program logs say more.

    @property
    def is_at_its_end(self) -> bool:
        return self.step is not None and self.total is not None and self.step >= self.total

    def at_rest(self) -> "Progress":
        """Return the progress of a job that does not move: it waits, is stalled, or has ended."""
        return replace(self, steps_per_s=None, seconds_left=None)

    def by_now(self) -> "Progress":
        """Count the time left down, but only as far as the next record is due: the job may have slowed."""
        if self.seconds_left is None or not self.steps_per_s:
            return self
        age_s = min(max(0, time.time() - self.time), LONGEST_PAUSE_S + 1 / self.steps_per_s)
        return replace(self, seconds_left=max(0, self.seconds_left - age_s))


@dataclass(frozen=True)
class Stall:
    since: float
    reported_after_s: float
    ranks: list[int]
    message: str

    def seconds(self) -> float:
        """The job's host may have another clock than ours."""
        return max(self.reported_after_s, time.time() - self.since)


def stall_of(folder: AttemptFolder, names: Collection[str]) -> Stall | None:
    """`names` is the folder's listing."""
    return files.read_if_whole(Stall, folder.stall) if folder.stall.name in names else None


def recorded(folder: AttemptFolder, names: Collection[str]) -> Progress | None:
    return files.read_if_whole(Progress, folder.progress) if folder.progress.name in names else None


def of_attempt(folder: AttemptFolder, names: Collection[str], metrics_folder: Path) -> Progress | None:
    """Return what rank 0's guard has seen, or else what the logged steps show."""
    seen = recorded(folder, names)
    if seen and not (seen.is_rough or seen.is_at_its_end):
        return seen
    logged = _logged(metrics_folder, folder.number)
    if not (seen and logged):
        return seen or logged
    is_later_work = logged.step != seen.step and logged.time > seen.time + _LOGGED_AFTER_S
    return logged if seen.is_rough or is_later_work else seen


def _logged(metrics_folder: Path, attempt: int) -> Progress | None:
    """Go by the metric that was logged most often of late. Another may count epochs where that one counts steps."""
    series: dict[str, list[tuple[int, float]]] = {}
    for row in metrics.last_rows(metrics_folder):
        step = row["step"]
        if splicing.attempt_of(row) != attempt or type(step) is not int or not isinstance(row.get("time"), int | float):
            continue
        for name in row["metrics"]:
            points = series.setdefault(name, [])
            if points and step < points[-1][0]:
                points.clear()
            if not points or step > points[-1][0]:
                points.append((step, row["time"]))
    if not series:
        return None
    points = max(series.values(), key=len)
    first_step, first_time = points[0]
    step, latest_time = points[-1]
    rate = (step - first_step) / (latest_time - first_time) if latest_time > first_time else None
    return Progress(latest_time, step, steps_per_s=rate)
