"""Draws a figure with a panel for each metric."""

import math
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from orchestrate.console import distinctions, report
from orchestrate.console.plots import curves, sweeps
from orchestrate.console.plots.series import Plan, Points, Series
from orchestrate.console.report import Row
from orchestrate.console.screen import Screen
from orchestrate.console.views import View
from orchestrate.runs.folder import RunFolder
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean, plain

_MOST_IN_LEGEND = 20
_LONGEST_LABEL = 70
_PIXELS = 1000
_PANELS_A_ROW = 3
_MOST_TICKS = 10
_NEAREST_TICKS = 0.08  # As a share of the axis.
_ARROWS = {"min": " ↓", "max": " ↑", None: ""}


@dataclass(frozen=True)
class Request:
    metrics: Sequence[str] = ()  # As for `status`, each may end in :min or :max.
    x: str = curves.STEP
    over: str | None = None  # The jobs that differ only in these keys are averaged.
    smooth: float = 0
    at: str | None = None  # Which of a job's values counts, over a swept key.
    log_x: bool = False
    log_y: bool = False
    numbers: Collection[int] = ()
    states: Collection[str] = ()


def draw(runs: list[RunFolder], every: list[Row], request: Request, output: Path | None) -> Path:
    """`every` has the rows of all the runs' jobs, with their values at `request.at`."""
    jobs, _ = View(numbers=request.numbers, states=request.states).of(every)
    if not jobs:
        raise Refused(f"there is no such job to draw. The jobs: {report.tally(every)}.")
    is_over_key = _is_swept_key(request.x, jobs)
    aims = _aims(request.metrics, jobs, is_over_key)
    if is_over_key and request.smooth:
        raise Refused(f"--smooth is for curves. Over {request.x}, use --at mean:N.")
    if request.at and not is_over_key:
        raise Refused("--at chooses one value of each job, so it goes with --x and a swept setting.")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Refused("plots need matplotlib. Install it, or the extra: pip install '.[plot]'") from None
    if is_over_key:
        plan = sweeps.plan(jobs, list(aims), request.x, request.over)
    else:
        plan = curves.plan(jobs, list(aims), request.x, request.over, request.smooth)
    if request.log_x and not plan.is_numeric:
        raise Refused(f"the values of {request.x} are not all numbers. Leave out --log-x.")
    figure = Figure(layout="constrained")
    _fill(figure, plan, aims, request)
    output = output or _default_output(runs[0], ",".join(aims) + ("" if request.x == curves.STEP else f"-{request.x}"))
    try:
        figure.savefig(output, dpi=150)
    except (OSError, ValueError) as error:
        raise Refused(f"cannot write {output} ({error}). Give another --output.") from None
    return output


def _is_swept_key(x: str, jobs: list[Row]) -> bool:
    """A learning rate may be both a key and a metric, and is then the key."""
    if x in curves.AXES:
        return False
    keys = list(dict.fromkeys(key for own in distinctions.of(jobs) for key in own))
    if x in keys or x in report.metric_names(jobs):
        return x in keys
    choices = [*curves.AXES, *keys]
    nearest = next((f" Did you mean '{key}'?" for key in keys if key.endswith(f".{x}")), did_you_mean(x, choices))
    raise Refused(f"--x is {x!r}.{nearest} Choose from {plain(', '.join(choices))}, or a logged metric.")


def _aims(words: Sequence[str], jobs: list[Row], is_over_key: bool) -> dict[str, str | None]:
    """Return the metrics to draw, each with the end that is best, if the user has said so."""
    known = report.value_names(jobs) if is_over_key else report.metric_names(jobs)
    if not known:
        raise Refused(f"no job has logged a metric ({report.tally(jobs)}). Call orchestrate.log(step=..., loss=...).")
    aims: dict[str, str | None] = {}
    for word in words or (report.metric_names(jobs) or known)[:1]:
        aims |= {word: None} if word in known else dict(map(report.name_and_aim, word.split(",")))
    for name in aims.keys() - set(known):
        report.require_metric(jobs, name)
    return aims


def _fill(figure: Any, plan: Plan, aims: dict[str, str | None], request: Request) -> None:
    rows = math.ceil(len(aims) / _PANELS_A_ROW)
    columns = math.ceil(len(aims) / rows)
    lines = {}
    for index, (name, panel) in enumerate(plan.panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        for number, each in panel.items():
            shift = 0 if plan.is_numeric else _shift(number, plan)
            line = _add(axes, each, number, plan, shift, request.log_x)
            line.set_label(_text(each.label[:_LONGEST_LABEL]))
            if each.label:
                lines[number] = line
        how = "smoothed" if request.smooth else request.at
        axes.set(xlabel=_text(plan.x_label), ylabel=_text(name + (f" ({how})" if how else "") + _ARROWS[aims[name]]))
        axes.grid(alpha=0.3)
        _scale(axes, name, list(panel.values()), plan, request)

    entries = [lines[number] for number in sorted(lines)]
    legend_width = 0.0
    if 0 < len(entries) <= _MOST_IN_LEGEND:
        labels = [line.get_label() for line in entries]
        options = {"fontsize": "small", "title_fontsize": "small", "frameon": False}
        legend = figure.legend(entries, labels, loc="outside right upper", title=_text(plan.legend_title), **options)
        legend_width = legend.get_window_extent().width / figure.dpi
    elif plan.legend_title:
        figure.suptitle(_text(plan.legend_title), fontsize="small")
    if len(entries) > _MOST_IN_LEGEND:
        Screen().say(f"{len(entries)} curves are too many for a legend. Choose with --job, or average with --group")
    panel_width, panel_height = (6, 4) if len(aims) == 1 else (4.2, 3.2)
    legend_height = 0.6 + 0.19 * len(entries) if legend_width else 0
    figure.set_size_inches(panel_width * columns + legend_width, max(panel_height * rows, legend_height))


def _shift(number: int, plan: Plan) -> float:
    """Over categories, the series stand side by side, so that no error bar hides another."""
    count = 1 + max(each for panel in plan.panels.values() for each in panel)
    return (number - (count - 1) / 2) * min(0.12, 0.6 / count)


def _add(axes: Any, series: Series, number: int, plan: Plan, shift: float, is_log_x: bool) -> Any:
    colour = f"C{number % 10}"
    dashes = "--" if number // 10 % 2 else "-"  # The colours repeat after ten curves.
    if plan.ticks:
        x, low, high = series.bounds.T
        if len(x):
            axes.errorbar(x + shift, (low + high) / 2, (high - low) / 2, fmt="none", color=colour, capsize=3)
        x, y = series.points.T
        joined = dashes if plan.is_numeric else ""
        return axes.plot(x + shift, y, color=colour, marker="o", markersize=4, linestyle=joined)[0]
    if len(series.bounds):
        axes.fill_between(*thinned(series.bounds, is_log_x).T, color=colour, alpha=0.2, linewidth=0)
    marker = "." if len(series.points) < 50 else ""
    return axes.plot(*thinned(series.points, is_log_x).T, color=colour, marker=marker, linestyle=dashes)[0]


def _scale(axes: Any, name: str, drawn: list[Series], plan: Plan, request: Request) -> None:
    x, y = np.concatenate([np.empty((0, 2)), *(each.points for each in drawn)]).T
    if request.log_y:
        if not (y > 0).any():
            raise Refused(f"{name} has no value above 0. Leave out --log-y.")
        if (y <= 0).any():
            Screen().say(f"warning: --log-y leaves out {(y <= 0).sum()} value(s) of {name} that are not above 0")
        axes.set_yscale("log", nonpositive="clip" if (y > 0).all() else "mask")
    if request.log_x and plan.ticks and min(plan.ticks) <= 0:  # A weight decay of 0 must keep its point.
        axes.set_xscale("symlog", linthresh=min((abs(place) for place in plan.ticks if place), default=1))
    elif request.log_x and (x > 0).any():
        axes.set_xscale("log", nonpositive="mask")
    if not plan.is_numeric:
        axes.set_xlim(-0.5, len(plan.ticks) - 0.5)
    if plan.ticks and (not plan.is_numeric or _have_room(axes, list(plan.ticks))):
        is_crowded = sum(map(len, plan.ticks.values())) > 40
        turn = {"rotation": 30, "horizontalalignment": "right"} if is_crowded else {}
        axes.set_xticks(list(plan.ticks), [_text(text[:30]) for text in plan.ticks.values()], **turn)
        axes.set_xticks([], minor=True)


def _have_room(axes: Any, ticks: list[float]) -> bool:
    places = np.sort(axes.xaxis.get_transform().transform(np.array(ticks)))
    return len(ticks) <= _MOST_TICKS and bool((np.diff(places) >= _NEAREST_TICKS * np.ptp(places)).all())


def thinned(points: Points, is_log_x: bool = False) -> Points:
    """Keep the lowest and the highest point in each column of pixels, so that no spike is lost."""
    if len(points) < 3 * _PIXELS:
        return points
    spacing = np.geomspace if is_log_x else np.linspace
    edges = np.unique(spacing(1, len(points), _PIXELS, endpoint=False).astype(int))
    kept = set()
    for column in np.split(np.arange(len(points)), edges if is_log_x else edges[1:]):
        low = points[column, 1]
        high = points[column, -1]
        kept |= {column[np.where(np.isnan(low), np.inf, low).argmin()]}
        kept |= {column[np.where(np.isnan(high), -np.inf, high).argmax()]}
    return points[sorted(kept)]


def _default_output(run: RunFolder, stem: str) -> Path:
    """Outside the run folder, the name holds the run's too, so that it is not the name of a figure of the user's."""
    name = re.sub(r"[/\\]", "_", plain(stem))[:200] + ".png"
    if os.access(run.path, os.W_OK):
        return run.path / name
    return Path(f"{run.path.name[:40]}-{name}")


def _text(label: str) -> str:
    """matplotlib would read `$...$` as a formula."""
    return plain(label).replace("$", r"\$")
