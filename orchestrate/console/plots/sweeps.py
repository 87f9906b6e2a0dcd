"""A metric over a swept key: a point for each of its values, with an error bar over the seeds."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from orchestrate.console import distinctions, groups, report
from orchestrate.console.plots import series
from orchestrate.console.plots.series import Plan, Series
from orchestrate.console.report import Row
from orchestrate.console.screen import Screen
from orchestrate.util.configs import key_of
from orchestrate.util.errors import Refused
from orchestrate.util.words import numbered


def plan(jobs: list[Row], names: Sequence[str], key: str, over: str | None) -> Plan:
    """As in the table of `status --group`, only completed jobs count."""
    over = _keys_to_average(jobs, key, over)
    lines: dict[tuple[Any, ...], list[tuple[str, Row]]] = defaultdict(list)  # Each point has its override of the key.
    others: dict[tuple[Any, ...], list[str]] = {}
    for group in groups.means(jobs, over):
        own = next((each for each in group["overrides"] if key_of(each) == key), None)
        _say_what_is_missing(group, names, key, has_key=own is not None)
        if own and group["completed"]:
            rest = [each for each in group["overrides"] if each != own]
            line = group["run"], *((key_of(each), distinctions.value_in(each)) for each in rest)
            others[line] = rest
            lines[line].append((own, group))
    if not lines:
        raise Refused(f"--x {key} draws completed jobs, and there are none: {report.tally(jobs)}.")

    overrides = [own for points in lines.values() for own, _ in points]
    is_numeric = all(type(value) in (int, float) and report.is_finite(value) for value in map(_value, overrides))
    categories = list(dict.fromkeys(map(_value, overrides)))
    places = {own: float(_value(own) if is_numeric else categories.index(_value(own))) for own in overrides}
    members = [[{"run": line[0], "number": points[0][1]["jobs"][0]}] for line, points in lines.items()]
    labels = series.labels(series.differing(list(others.values())), members)
    panels = {}
    for name in names:
        drawn = (_series(label, points, places, name) for label, points in zip(labels, lines.values(), strict=True))
        panels[name] = {number: each for number, each in enumerate(drawn) if len(each.points)}
    counts = sorted({group["completed"] for points in lines.values() for _, group in points})
    count = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
    title = f"mean ± s.d. over {over} (n = {count})" if counts[-1] > 1 and over else ""
    return Plan(panels, key, title, {place: distinctions.text_in(own) for own, place in places.items()}, is_numeric)


def _value(override: str) -> Any:
    return distinctions.value_in(override)


def _keys_to_average(jobs: list[Row], key: str, over: str | None) -> str:
    """Without a word from the user, that is the seed, if the jobs have one."""
    if over and key in over.split(","):
        raise Refused(
            f"{key} is the axis, so it cannot be averaged over. Give --group another setting, or leave it out."
        )
    if over:
        return over
    with contextlib.suppress(Refused):
        if groups.known_key(groups.SEED, {each for own in distinctions.of(jobs) for each in own}) != key:
            return groups.SEED
    return ""


def _say_what_is_missing(group: Row, names: Sequence[str], key: str, has_key: bool) -> None:
    notes = [group["note"]]
    lacking = [name for name in names if group["metrics"].get(name) is None]
    if not has_key:
        notes = [f"is not drawn, as it has no {key}"]
    elif group["completed"] and lacking:
        notes.append(f"is not drawn for {', '.join(lacking)}, of which some job has no finite value")
    if any(notes):
        Screen().say(f"the point of {numbered('job', group['jobs'])}: {'; '.join(filter(None, notes))}")


def _series(label: str, points: list[tuple[str, Row]], places: dict[str, float], name: str) -> Series:
    means = []
    bounds = []
    for own, group in sorted(points, key=lambda point: places[point[0]]):
        mean = group["metrics"].get(name)
        if mean is not None:
            means.append((places[own], mean))
        if name in group["deviations"]:
            bounds.append((places[own], mean - group["deviations"][name], mean + group["deviations"][name]))
    return Series(label, np.array(means).reshape(-1, 2), np.array(bounds).reshape(-1, 3))
