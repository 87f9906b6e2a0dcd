"""Each job's curve of a metric, or each group's mean and deviation, over the steps or another axis that grows."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from orchestrate.console import groups, report
from orchestrate.console.plots import series
from orchestrate.console.plots.series import Plan, Points, Series
from orchestrate.console.report import Row
from orchestrate.console.screen import Screen
from orchestrate.runs import metrics, splicing
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State
from orchestrate.util.errors import Refused
from orchestrate.util.words import numbered

STEP = "step"
EPOCH = "epoch"
TIME = "time"
AXES = (STEP, EPOCH, TIME)
_NEARLY_ALL = 0.9
_UNITS = {"h": 3600, "min": 60}  # An axis of time has the first unit of which it spans three.
_NO_BOUNDS = np.empty((0, 3))


def plan(jobs: list[Row], names: Sequence[str], x: str, over: str | None, smooth: float) -> Plan:
    """With `over`, the jobs that differ only in those keys make one curve."""
    if not (0 <= smooth < 1 or (1 <= smooth < 1e9 and smooth == int(smooth))):
        raise Refused(f"smooth is {smooth:g}. Give a weight from 0 to below 1, or a whole number of points.")
    members, labels = _sets(jobs, names, over)
    panels: dict[str, dict[int, Series]] = {name: {} for name in names}
    counts: dict[int, set[str]] = {}  # For each group, how many jobs its curves have.
    for name, (number, rows) in itertools.product(names, enumerate(members)):
        curves = {row["number"]: _over(x, row, name, smooth) for row in rows}
        curves = {job: points for job, points in curves.items() if len(points)}
        if curves and over:
            count, means, band = _averaged(rows, curves, x)
            if len(means):
                counts.setdefault(number, set()).add(count)
                panels[name][number] = Series(labels[number], means, band)
        elif curves:
            panels[name][number] = Series(labels[number], curves[rows[0]["number"]], _NO_BOUNDS)
    if x != STEP and not any(panels.values()):
        fix = "Log it beside the metrics, as in orchestrate.log(step=step, epoch=epoch, loss=loss)"
        raise Refused(f"no job has its {x} on record for {', '.join(names)}.{f' {fix}.' if x == EPOCH else ''}")
    found = _with_counts(Plan(panels, x), counts, over) if over else Plan(panels, x)
    return _in_a_fitting_unit(found) if x == TIME else found


def _sets(jobs: list[Row], names: Sequence[str], over: str | None) -> tuple[list[list[Row]], list[str]]:
    """Return the jobs of each curve, and its label. A job that has logged none of the metrics has no part in those."""

    def has_logged(row: Row) -> bool:
        return not row["metrics"].keys().isdisjoint(names)

    if over:
        sets = [(overrides, rows) for overrides, rows in groups.split(jobs, over) if any(map(has_logged, rows))]
        members = [rows for _, rows in sets]
        return members, series.labels(series.differing([overrides for overrides, _ in sets]), members)
    logged = list(filter(has_logged, jobs))
    members = [[row] for row in logged]
    return members, series.labels(report.differing(logged), members)


def _with_counts(found: Plan, counts: dict[int, set[str]], over: str) -> Plan:
    """The number of jobs stands once, in the legend's title, if all curves have all of the same number."""
    every = set().union(*counts.values())
    if len(every) == 1 and re.fullmatch(r"\d+ jobs?", count := min(every)):
        return replace(found, legend_title=f"mean ± s.d. over {over} ({count})")
    panels = {}
    for name, panel in found.panels.items():
        labels = {number: f"{each.label} ({' or '.join(sorted(counts[number]))})" for number, each in panel.items()}
        panels[name] = {number: replace(each, label=labels[number].strip()) for number, each in panel.items()}
    return replace(found, panels=panels, legend_title=f"mean ± s.d. over {over}")


def _in_a_fitting_unit(found: Plan) -> Plan:
    every = [each for panel in found.panels.values() for each in panel.values()]
    longest_s = max((each.points[-1, 0] for each in every if len(each.points)), default=0)
    unit = next((name for name, seconds in _UNITS.items() if longest_s >= 3 * seconds), "s")
    for each in every:
        each.points[:, 0] /= _UNITS.get(unit, 1)
        each.bounds[:, 0] /= _UNITS.get(unit, 1)
    return replace(found, x_label=f"{TIME} ({unit})")


def _over(x: str, row: Row, name: str, smooth: float) -> Points:
    """Return a job's curve over that axis. Values that share an x, as those of one epoch may, give their mean."""
    run = RunFolder(row["run"])
    points = smoothed(curve(run.metrics(row["number"]), name), smooth)
    if x == STEP or not len(points):
        return points
    if x == TIME:
        axis = _times(run, row["number"], name)
    elif x == EPOCH and EPOCH not in row["metrics"]:
        axis = _in_order((step, each.get(EPOCH)) for step, each in metrics.rows_with(run.metrics(row["number"]), name))
    else:
        axis = curve(run.metrics(row["number"]), x)
    axis = axis[np.isfinite(axis[:, 1])]
    if not len(axis):
        Screen().say(f"job {row['number']} has no {x} on record for {name}, and is not drawn")
        return axis
    points = points[(points[:, 0] >= axis[0, 0]) & (points[:, 0] <= axis[-1, 0])]
    places, groups_of_points = np.unique(np.interp(points[:, 0], *axis.T), return_inverse=True)
    return np.column_stack([places, np.bincount(groups_of_points, points[:, 1]) / np.bincount(groups_of_points)])


def _times(run: RunFolder, number: int, name: str) -> Points:
    """Return the seconds that the job had run by each step. The waits between its attempts do not count."""
    records = {folder.number: folder.read() for folder in run.attempts([number])[number]}
    started = {attempt: record.started for attempt, record in records.items() if record}
    logged = dict(metrics.rows_with(run.metrics(number), name))
    zeros: dict[int, float] = {}  # For each attempt, the time of day at which the job's own clock would have been 0.
    seconds = 0.0
    found = []
    for step, row in sorted(logged.items()):
        if report.is_finite(row.get("time")):
            attempt = splicing.attempt_of(row)
            when: float = row["time"]
            seconds = when - zeros.setdefault(attempt, min(started.get(attempt, when), when) - seconds)
            found.append((step, seconds))
    return _in_order(found)


def curve(folder: Path, name: str) -> Points:
    return _in_order(metrics.points(folder, name))


def _in_order(pairs: Iterable[tuple[float, float | None]]) -> Points:
    """Sort by step. A step that a later attempt took again has its later value, and None becomes NaN."""
    latest_first = np.fromiter(itertools.chain.from_iterable(pairs), float).reshape(-1, 2)[::-1]
    return latest_first[np.unique(latest_first[:, 0], return_index=True)[1]]


def smoothed(points: Points, amount: float) -> Points:
    """Below 1, the amount is the weight of an exponential average. From 1, it is the number of points in a window.

    A value that is not finite stays as it is, and has no part in the others.
    """
    if not amount:
        return points
    is_finite = np.isfinite(points[:, 1])
    values = points[is_finite, 1]
    result = points.copy()
    if not len(values):
        return points
    if amount < 1:
        sums = np.fromiter(itertools.accumulate(values.tolist(), lambda past, value: amount * past + value), float)
        weights = (1 - amount ** np.arange(1, len(values) + 1)) / (1 - amount)
    else:
        window = min(int(amount), len(values))
        sums = np.convolve(values, np.ones(window))[: len(values)]
        weights = np.minimum(np.arange(1, len(values) + 1), window)
    result[is_finite, 1] = sums / weights
    return result


def _averaged(members: list[Row], curves: dict[int, Points], x: str) -> tuple[str, Points, Points]:
    """Return a group's count in words, mean and band. As in a table only its completed jobs count, if any has."""
    logged = [row for row in members if row["number"] in curves]
    used = [row for row in logged if row["state"] == State.COMPLETED]
    used = used or [row for row in logged if State(row["state"]).live] or logged
    chosen = [curves[row["number"]] for row in used]
    means, band = mean_and_band(chosen)
    notes = [groups.caveats(members, used)]
    states = sorted({row["state"] for row in used} - {State.COMPLETED})
    if states:
        notes.append(f"its jobs are {' or '.join(states)}")
    span = max(each[-1, 0] for each in chosen) - min(each[0, 0] for each in chosen)
    if not len(means):
        notes.append(f"is not drawn, as its jobs have no range of {x}s in common")
    elif means[-1, 0] - means[0, 0] < _NEARLY_ALL * span:
        notes.append(f"is drawn only from {x} {means[0, 0]:g} to {means[-1, 0]:g}, which all its jobs cover")
    note = "; ".join(filter(None, notes))
    if note:
        Screen().say(f"the curve of {numbered('job', (row['number'] for row in members))}: {note}")
    count = f"{len(used)} of {len(members)}" if len(used) < len(members) else len(used)
    mixed = ", mixed code" if groups.mixes_code(used) else ""
    return f"{count} job{'s' if len(members) > 1 else ''}{mixed}", means, band


def mean_and_band(curves: list[Points]) -> tuple[Points, Points]:
    """Return the mean and, if there are several curves, the bounds at one deviation.

    Jobs seldom log at the same steps, so each curve is interpolated to the steps of the others. None is extrapolated,
    and a mean over fewer of them would jump, so the result has only the range of steps that all of them cover.
    """
    curves = [np.asarray(each, float) for each in curves]
    steps = np.unique(np.concatenate([each[:, 0] for each in curves]))
    steps = steps[(steps >= max(each[0, 0] for each in curves)) & (steps <= min(each[-1, 0] for each in curves))]
    with np.errstate(all="ignore"):  # A value may be infinite.
        values = np.array([np.interp(steps, each[:, 0], each[:, 1]) for each in curves])
        means = values.mean(axis=0)
        if len(curves) == 1:
            return np.column_stack([steps, means]), np.empty((0, 3))
        deviations = values.std(axis=0, ddof=1)
        return np.column_stack([steps, means]), np.column_stack([steps, means - deviations, means + deviations])
