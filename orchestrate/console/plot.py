"""Draws one metric's curve for every job, or its mean and deviation for every group of jobs."""

import itertools
import os
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from orchestrate.console import groups, report
from orchestrate.console.report import Row
from orchestrate.console.screen import Screen
from orchestrate.runs import metrics
from orchestrate.runs.folder import RunFolder, shown
from orchestrate.runs.records import State
from orchestrate.util.errors import Refused
from orchestrate.util.words import numbered, plain

_MOST_IN_LEGEND = 20
_LONGEST_LABEL = 70
_PIXELS = 1000
_NEARLY_ALL = 0.9
Points = NDArray[np.float64]  # Each row has a step, and then its value or its two bounds.


def draw(
    runs: list[RunFolder],
    jobs: list[Row],
    name: str | None,
    output: Path | None,
    over: str | None = None,
    smooth: float = 0,
) -> Path:
    """With `over`, the jobs that differ only in those keys make one curve."""
    if not (0 <= smooth < 1 or (1 <= smooth < 1e9 and smooth == int(smooth))):
        raise Refused(f"smooth is {smooth:g}. Give a weight from 0 to below 1, or a whole number of points.")
    names = report.metric_names(jobs)
    if not names:
        raise Refused(f"no job of {runs[0]} has logged a metric. Call orchestrate.log(step=..., loss=...).")
    name = name or names[0]
    report.require_metric(jobs, name)
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Refused("plots need matplotlib. Install it, or the extra: pip install '.[plot]'") from None
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, (label, members) in enumerate(_curves(jobs, over)):
        curves = {row["number"]: curve(RunFolder(row["run"]).metrics(row["number"]), name) for row in members}
        curves = {number: smoothed(points, smooth) for number, points in curves.items() if len(points)}
        if not curves:
            continue
        if over:
            label, means, band = _averaged(label, members, curves)
        else:
            means = curves[members[0]["number"]]
            band = np.empty((0, 3))
        if len(means):
            marker = "." if len(means) < 50 else ""
            dashes = "--" if index // 10 % 2 else "-"  # The colours repeat after ten curves.
            (line,) = axes.plot(*_thinned(means).T, label=_text(label), marker=marker, linestyle=dashes)
        if len(band):
            axes.fill_between(*_thinned(band).T, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set(
        xlabel="step",
        ylabel=_text(f"{name} (smoothed)" if smooth else name),
        title=_text(str(runs[0])) if len(runs) == 1 else "",
    )
    axes.grid(alpha=0.3)
    if 0 < len(axes.lines) <= _MOST_IN_LEGEND:
        figure.legend(loc="outside right upper", fontsize="small")
    output = output or _default_output(runs[0], name)
    try:
        figure.savefig(output, dpi=120)
    except (OSError, ValueError) as error:
        raise Refused(f"cannot write {output} ({error}). Give another --output.") from None
    return output


def _default_output(run: RunFolder, metric: str) -> Path:
    """Outside the run folder, the name holds the run's too, so that it is not the name of a figure of the user's."""
    name = re.sub(r"[/\\]", "_", plain(metric))[:200] + ".png"
    if os.access(run.path, os.W_OK):
        return run.path / name
    return Path(f"{run.path.name[:40]}-{name}")


def _curves(jobs: list[Row], over: str | None) -> list[tuple[str, list[Row]]]:
    """Return each curve's label and jobs."""
    if over:
        sets = groups.split(jobs, over)
        texts = report.differing([{"overrides": overrides} for overrides, _ in sets])
        found = [(text, members) for text, (_, members) in zip(texts, sets, strict=True)]
    else:
        found = [(f"job {row['number']} {text}", [row]) for row, text in zip(jobs, report.differing(jobs), strict=True)]
    found = [(label[:_LONGEST_LABEL], members) for label, members in found]
    if report.has_several_runs(jobs):
        return [(f"{shown(Path(members[0]['run']))}\n{label}", members) for label, members in found]
    return found


def curve(folder: Path, name: str) -> Points:
    """Return a metric's steps in order, with their values. A step that a later attempt took again has its later one."""
    latest_first = np.fromiter(itertools.chain.from_iterable(metrics.points(folder, name)), float).reshape(-1, 2)[::-1]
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


def _averaged(label: str, members: list[Row], curves: dict[int, Points]) -> tuple[str, Points, Points]:
    """Return a group's label, mean and band. As in a table only its completed jobs count, if it has any yet."""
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
        notes.append("is not drawn, as its jobs have no range of steps in common")
    elif means[-1, 0] - means[0, 0] < _NEARLY_ALL * span:
        notes.append(f"is drawn only from step {means[0, 0]:g} to {means[-1, 0]:g}, which all its jobs cover")
    note = "; ".join(filter(None, notes))
    if note:
        Screen().say(f"the curve of {numbered('job', (row['number'] for row in members))}: {note}")
    count = f"{len(used)} of {len(members)}" if len(used) < len(members) else len(used)
    mixed = ", mixed code" if groups.mixes_code(used) else ""
    return f"{label} ({count} jobs{mixed})", means, band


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


def _thinned(points: Points) -> Points:
    """Keep the lowest and the highest point in each column of pixels, so that no spike is lost."""
    if len(points) < 3 * _PIXELS:
        return points
    kept = set()
    for column in np.array_split(np.arange(len(points)), _PIXELS):
        low = points[column, 1]
        high = points[column, -1]
        kept |= {column[np.where(np.isnan(low), np.inf, low).argmin()]}
        kept |= {column[np.where(np.isnan(high), -np.inf, high).argmax()]}
    return points[sorted(kept)]


def _text(label: str) -> str:
    """matplotlib would read `$...$` as a formula."""
    return "\n".join(map(plain, label.split("\n", 1))).replace("$", r"\$")
