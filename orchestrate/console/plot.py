"""Draws one metric's curve for every job."""

import re
from pathlib import Path
from typing import Any

from orchestrate.console import report
from orchestrate.runs import metrics
from orchestrate.runs.folder import RunFolder
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean, plain

_MOST_IN_LEGEND = 20


def draw(run: RunFolder, jobs: list[report.Row], name: str | None, output: Path | None) -> Path:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Refused("plots need matplotlib. Install it, or the extra: pip install '.[plot]'") from None
    names = list(dict.fromkeys(metric for row in jobs for metric in row["metrics"]))
    if not names:
        raise Refused(f"no job of {run} has logged a metric. Call orchestrate.log(step=..., loss=...).")
    name = name or names[0]
    if name not in names:
        raise Refused(f"no job has logged '{name}'.{did_you_mean(name, names)} Choose from: {plain(', '.join(names))}.")
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, (row, overrides) in enumerate(zip(jobs, report.differing(jobs), strict=True)):
        if points := metrics.curve(run.metrics(row["number"]), name):
            style: dict[str, Any] = {
                "marker": "." if len(points) < 50 else "",
                "linestyle": ("-", "--")[index // 10 % 2],
            }
            axes.plot(*zip(*points, strict=True), label=_text(f"job {row['number']} {overrides}"), **style)
    axes.set(xlabel="step", ylabel=_text(name), title=_text(str(run)))
    axes.grid(alpha=0.3)
    if 0 < len(axes.lines) <= _MOST_IN_LEGEND:
        figure.legend(loc="outside right upper", fontsize="small")
    output = output or run.path / (re.sub(r"[/\\]", "_", plain(name))[:200] + ".png")
    try:
        figure.savefig(output, dpi=120)
    except (OSError, ValueError) as error:
        raise Refused(f"cannot write {output} ({error}). Give another --output.") from None
    return output


def _text(label: str) -> str:
    """matplotlib would read `$...$` as a formula."""
    return plain(label).replace("$", r"\$")
