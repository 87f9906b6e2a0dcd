"""Joins what a rank logged in several attempts and fits into one history. These are pure computations.

An attempt that logs step N has gone back to there, so what earlier attempts logged from N on no longer counts. That
holds within each fit. Where a fit's steps would overlap those of the fits before it, they are moved on to follow them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]


@dataclass
class _Metric:
    """For one metric of one fit, it has the lowest and the highest step of each attempt."""

    lowest: dict[int, float] = field(default_factory=dict)
    highest: dict[int, float] = field(default_factory=dict)

    def reach(self, before_attempt: float = math.inf) -> float:
        return max((step for attempt, step in self.highest.items() if attempt < before_attempt), default=-math.inf)


class Splice:
    def __init__(self, rows: Iterable[Row]) -> None:
        fits: dict[int, dict[str, _Metric]] = defaultdict(lambda: defaultdict(_Metric))
        for row in rows:
            if isinstance(step := row["step"], int | float):
                attempt = attempt_of(row)
                for name in row["metrics"]:
                    metric = fits[fit_of(row)][name]
                    metric.lowest[attempt] = min(step, metric.lowest.get(attempt, step))
                    metric.highest[attempt] = max(step, metric.highest.get(attempt, step))
        self._ends: dict[tuple[int, str, int], float] = {}  # An attempt's values of a metric count below this step.
        self._shifts: dict[int, float] = {}
        last = -math.inf
        for fit, metrics in sorted(fits.items()):
            self._ends |= {(fit, *key): end for key, end in _ends(metrics).items()}
            first = min(min(metric.lowest.values()) for metric in metrics.values())
            self._shifts[fit] = 0 if first > last else last + max(0, 1 - first)
            last = self._shifts[fit] + max(metric.reach() for metric in metrics.values())

    def apply(self, row: Row) -> Row:
        """Return the row with the values that still count, and with its step as it is shown."""
        if not isinstance(step := row["step"], int | float):
            return row
        fit = fit_of(row)
        attempt = attempt_of(row)
        values = {k: v for k, v in row["metrics"].items() if step < self._ends.get((fit, k, attempt), math.inf)}
        return row | {"step": step + self._shifts.get(fit, 0), "metrics": values}


def attempt_of(row: Row) -> int:
    return attempt if isinstance(attempt := row.get("attempt"), int) else 0


def fit_of(row: Row) -> int:
    return fit if isinstance(fit := row.get("fit"), int) else 0


def _ends(metrics: dict[str, _Metric]) -> dict[tuple[str, int], float]:
    """Return, for each metric and attempt, the step from which later attempts have replaced its values.

    A metric that has never come half as far as another counts something else, such as epochs, or is logged once at
    step 0. Its steps say nothing about the other's.
    """
    returns: dict[float, dict[int, float]] = defaultdict(dict)  # Of the metrics with a reach, where attempts went back.
    for metric in metrics.values():
        steps = returns[metric.reach()]
        for attempt, step in metric.lowest.items():
            if (
                step >= metric.reach(before_attempt=attempt) and step > 0
            ):  # The row adds to the step that had been reached.
                step = math.nextafter(step, math.inf)
            steps[attempt] = min(step, steps.get(attempt, step))
    ends = {}
    for name, metric in metrics.items():
        firsts = dict(metric.lowest)
        own_reach = metric.reach()
        for steps in (steps for reach, steps in returns.items() if 2 * reach >= own_reach):
            for attempt, step in steps.items():
                firsts[attempt] = min(step, firsts.get(attempt, step))
        end = math.inf
        for attempt in sorted(firsts, reverse=True):
            ends[name, attempt] = end
            end = min(end, firsts[attempt])
    return ends
