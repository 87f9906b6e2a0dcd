"""Draws one metric's curve for every job, or its mean and deviation for every group of jobs."""

import itertools
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from orchestrate.console import report
from orchestrate.console.report import Row
from orchestrate.runs import metrics
from orchestrate.runs.folder import RunFolder, shown
from orchestrate.util.errors import Refused
from orchestrate.util.words import plain

_MOST_IN_LEGEND, _LONGEST_LABEL = 20, 70
_PIXELS = 1000
Points = NDArray[np.float64]  # Each row has a step, and then its value or its two bounds.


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
        curves = [curve(RunFolder(row["run"]).metrics(row["number"]), name) for row in members]
        means, band = mean_and_band(curves) if over else (curves[0], np.empty((0, 3)))
        if len(means):
            marker = "." if len(means) < 50 else ""
            dashes = "--" if index // 10 % 2 else "-"  # The colours repeat after ten curves.
            (line,) = axes.plot(*_thinned(means).T, label=_text(label), marker=marker, linestyle=dashes)
        if len(band):
            axes.fill_between(*_thinned(band).T, color=line.get_color(), alpha=0.2, linewidth=0)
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


def curve(folder: Path, name: str) -> Points:
    """Return a metric's steps in order, with their values. A step that a later attempt took again has its later one."""
    latest_first = np.fromiter(itertools.chain.from_iterable(metrics.points(folder, name)), float).reshape(-1, 2)[::-1]
    return latest_first[np.unique(latest_first[:, 0], return_index=True)[1]]


def mean_and_band(curves: list[Points]) -> tuple[Points, Points]:
    """Return the mean at each step and, where several curves have that step, the bounds at one deviation."""
    all_steps, values = np.concatenate(curves).T
    steps, places, counts = np.unique(all_steps, return_inverse=True, return_counts=True)
    with np.errstate(all="ignore"):  # A value may be infinite, and a step may have only one.
        means = np.bincount(places, values) / counts
        deviations = np.sqrt(np.bincount(places, (values - means[places]) ** 2) / (counts - 1))
        band = np.column_stack([steps, means - deviations, means + deviations])
    return np.column_stack([steps, means]), band[counts > 1]


def _thinned(points: Points) -> Points:
    """Keep the lowest and the highest point in each column of pixels, so that no spike is lost."""
    if len(points) < 3 * _PIXELS:
        return points
    kept = set()
    for column in np.array_split(np.arange(len(points)), _PIXELS):
        low, high = points[column, 1], points[column, -1]
        kept |= {column[np.where(np.isnan(low), np.inf, low).argmin()]}
        kept |= {column[np.where(np.isnan(high), -np.inf, high).argmax()]}
    return points[sorted(kept)]


def _text(label: str) -> str:
    """matplotlib would read `$...$` as a formula."""
    return "\n".join(map(plain, label.split("\n", 1))).replace("$", r"\$")
