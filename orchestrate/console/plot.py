"""Draws one metric's curve for every job, or its mean and deviation for every group of jobs."""

import re
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from orchestrate.console import report
from orchestrate.console.report import Row
from orchestrate.runs import metrics
from orchestrate.runs.folder import RunFolder, shown
from orchestrate.util.errors import Refused
from orchestrate.util.words import plain

_MOST_IN_LEGEND, _LONGEST_LABEL = 20, 70
_PIXELS = 1000
Points = list[tuple[float, float]]


def draw(runs: list[RunFolder], jobs: list[Row], name: str | None, output: Path | None, over: str | None) -> Path:
    """With `over`, the jobs that differ only in that key make one curve."""
    if not (names := report.metric_names(jobs)):
        raise Refused(f"no job of {runs[0]} has logged a metric. Call orchestrate.log(step=..., loss=...).")
    report.require_metric(jobs, name := name or names[0])
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Refused("plots need matplotlib. Install it, or the extra: pip install '.[plot]'") from None
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, (label, members) in enumerate(_curves(jobs, over)):
        curves = [metrics.curve(RunFolder(row["run"]).metrics(row["number"]), name) for row in members]
        means, band = mean_and_band(curves) if over else (curves[0], [])
        if means:
            style: dict[str, Any] = {"marker": "." * (len(means) < 50), "linestyle": ("-", "--")[index // 10 % 2]}
            (line,) = axes.plot(*zip(*_thinned(means), strict=True), label=_text(label), **style)
        if band:
            steps, low, high = zip(*band, strict=True)
            axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set(xlabel="step", ylabel=_text(name), title=_text(str(runs[0])) if len(runs) == 1 else "")
    axes.grid(alpha=0.3)
    if 0 < len(axes.lines) <= _MOST_IN_LEGEND:
        figure.legend(loc="outside right upper", fontsize="small")
    output = output or runs[0].path / (re.sub(r"[/\\]", "_", plain(name))[:200] + ".png")
    try:
        figure.savefig(output, dpi=120)
    except (OSError, ValueError) as error:
        raise Refused(f"cannot write {output} ({error}). Give another --output.") from None
    return output


def _curves(jobs: list[Row], over: str | None) -> list[tuple[str, list[Row]]]:
    """Return each curve's label and jobs."""
    if over:
        groups = report.grouped(jobs, over)
        texts = report.differing([{"overrides": overrides} for overrides, _ in groups])
        found = [(f"{text} ({len(members)} jobs)", members) for text, (_, members) in zip(texts, groups, strict=True)]
    else:
        found = [(f"job {row['number']} {text}", [row]) for row, text in zip(jobs, report.differing(jobs), strict=True)]
    found = [(label[:_LONGEST_LABEL], members) for label, members in found]
    if report.has_several_runs(jobs):
        return [(f"{shown(Path(members[0]['run']))}\n{label}", members) for label, members in found]
    return found


def mean_and_band(curves: list[Points]) -> tuple[Points, list[tuple[float, float, float]]]:
    """Return the mean at each step and, where several curves have that step, the bounds at one deviation."""
    steps = defaultdict(list)
    for step, value in (point for curve in curves for point in curve):
        steps[step].append(value)
    means, band = [], []
    for step, values in sorted(steps.items()):
        means.append((step, mean := statistics.fmean(values)))
        if len(values) > 1:
            deviation = (sum((value - mean) ** 2 for value in values) / (len(values) - 1)) ** 0.5
            band.append((step, mean - deviation, mean + deviation))
    return means, band


def _thinned(points: Points) -> Points:
    """Keep the lowest and the highest point in each column of pixels, so that no spike is lost."""
    if (size := len(points) // _PIXELS) < 3:
        return points
    columns = (points[start : start + size] for start in range(0, len(points), size))
    return [point for column in columns for point in sorted(pick(column, key=lambda p: p[1]) for pick in (min, max))]


def _text(label: str) -> str:
    """matplotlib would read `$...$` as a formula."""
    return "\n".join(map(plain, label.split("\n", 1))).replace("$", r"\$")
