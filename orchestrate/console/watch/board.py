"""Reads all that one screen of `watch` shows. It runs in a thread, so that a slow file system holds up no key."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrate.console import activity, last_lines, report
from orchestrate.console.report import Row
from orchestrate.console.watch.curves import Curve, Point
from orchestrate.console.watch.selection import Runs
from orchestrate.console.watch.watched import WatchedRun, stamp_of
from orchestrate.runs.folder import AttemptFolder
from orchestrate.runs.status import JobStatus
from orchestrate.util.errors import Refused

MOST_CURVES = 7
_CURVES_KEPT = 64
_MOST_WRITERS_MERGED = 8
_SHORTEST_PAUSE_S = 1
_LONGEST_PAUSE_S = 5
_CORE_SHARE = 0.015


class Key(NamedTuple):
    """Names one job."""

    run: WatchedRun
    number: int

    @property
    def status(self) -> JobStatus:
        return self.run.statuses[self.number]


@dataclass(frozen=True)
class Focus:
    """What the user wants to see."""

    selected: Key | None = None
    top: int = 0  # The table begins with this job of all.
    rows: int = 0
    metric: str | None = None
    writer: str | None = None  # The label of a rank or a service. None shows several.
    lines: int = 0


@dataclass(frozen=True)
class Picture:
    """What there is to see."""

    focus: Focus = Focus()
    headline: str = "reading the runs"
    notes: Sequence[str] = ()
    keys: Sequence[Key] = ()
    states: Sequence[str] = ()  # For each of the keys.
    rows: dict[Key, Row] = field(default_factory=dict)  # Each has a `label` and its run's `name` too.
    metric: str | None = None
    curves: dict[Key, list[Point]] = field(default_factory=dict)
    writers: Sequence[str] = ()
    output: Sequence[tuple[str, str]] = ()

    @property
    def metrics(self) -> list[str]:
        return report.metric_names(list(self.rows.values()))


class Board:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._focus = Focus()
        self._curves: dict[tuple[Key, str], tuple[Curve, object]] = {}  # Each has the stamp of its last reading.
        self._output: tuple[object, list[tuple[str, str]]] = None, []
        self._is_behind = False
        self._closed = threading.Event()

    def look_at(self, focus: Focus) -> None:
        self._focus = focus
        self._runs.has_news.set()

    def close(self) -> None:
        self._closed.set()
        self._runs.has_news.set()

    def serve(self, show: Callable[[Picture], object]) -> None:
        """The pauses grow with what a round costs, the drawing included."""
        pause_s: float = _SHORTEST_PAUSE_S
        while not self._closed.is_set():
            began = time.process_time()
            self._runs.has_news.clear()
            show(self.read(self._focus))
            if not (self._is_behind or self._runs.is_looking or self._runs.has_news.wait(pause_s)):
                pause_s = min(_LONGEST_PAUSE_S, max(_SHORTEST_PAUSE_S, (time.process_time() - began) / _CORE_SHARE))

    def read(self, focus: Focus) -> Picture:
        self._is_behind = False
        shown = self._keys()[focus.top : focus.top + focus.rows]
        self._runs.refresh(lambda run: [key.number for key in shown if key.run is run])
        keys = self._keys()
        shown = keys[focus.top : focus.top + focus.rows]
        rows = {}
        metric = None
        curves = {}
        writers: list[last_lines.Writer] = []
        output: list[tuple[str, str]] = []
        problems = []
        try:
            for key in shown:
                rows[key] = key.run.row(key.number) | {"label": key.run.label(key.number), "name": key.run.name}
            metric = focus.metric or first_metric(report.metric_names(list(rows.values())))
            if metric and focus.selected in rows:
                curves = self._read_curves(rows, focus.selected, metric)
            if focus.selected in rows:
                writers, output = self._read_output(focus.selected.status, rows[focus.selected], focus)
        except (Refused, OSError) as problem:
            problems.append(str(problem))
        # Only a job's row tells whether it is paused.
        states = [activity.state(rows[key]) if key in rows else key.run.state(key.number) for key in keys]
        notes = [*problems, *self._runs.notes()]
        tally = ", ".join(f"{count} {state}" for state, count in Counter(states).items()) or "no jobs"
        labels = [writer.label for writer in writers]
        return Picture(
            focus, f"{self._runs.title()}: {tally}", notes, keys, states, rows, metric, curves, labels, output
        )

    def _keys(self) -> list[Key]:
        return [Key(run, number) for run in self._runs.watched for number in run.statuses]

    def _read_curves(self, rows: dict[Key, Row], selected: Key, metric: str) -> dict[Key, list[Point]]:
        """Return the selected job's curve, and those of the first others on the screen."""
        having = [key for key, row in rows.items() if metric in row["metrics"]]
        others = [key for key in having if key != selected][: MOST_CURVES - 1]
        found = {}
        for key in (key for key in having if key == selected or key in others):
            folder = key.run.run.metrics(key.number)
            curve, before = self._curves.pop((key, metric), (Curve(folder, metric), None))
            stamp = key.status, (None if key.status.verdict else stamp_of(folder))
            if stamp != before or curve.is_behind:
                curve.read_on()
            self._is_behind |= curve.is_behind
            self._curves[key, metric] = curve, stamp
            if curve.points:
                found[key] = list(curve.points)
        for stale in list(self._curves)[:-_CURVES_KEPT]:
            del self._curves[stale]
        return found

    def _read_output(
        self, status: JobStatus, row: Row, focus: Focus
    ) -> tuple[list[last_lines.Writer], list[tuple[str, str]]]:
        folder = _latest_that_ran(status, row)
        if folder is None:
            return [], []
        writers = last_lines.writers(status.job, folder, (status.attempt or status.job.size).ranks)
        chosen = [each for each in writers if each.label == focus.writer] or _most_telling(writers, row)
        wanted = {path.name for writer in chosen for path in (*writer.logs, writer.times)}
        stamp = folder, chosen, focus.lines, status.verdict or stamp_of(folder.path, wanted)
        if stamp != self._output[0]:
            self._output = stamp, last_lines.read(chosen, folder.names(), focus.lines)
        return writers, self._output[1]


def first_metric(names: Sequence[str]) -> str | None:
    """The frameworks log the epoch and the learning rate too, whose curves say little."""
    return next((name for name in names if "loss" in name.lower()), next(iter(names), None))


def _latest_that_ran(status: JobStatus, row: Row) -> AttemptFolder | None:
    return next((folder for folder in status.attempts if str(folder.path) == row["logs"]), None)


def _most_telling(writers: list[last_lines.Writer], row: Row) -> list[last_lines.Writer]:
    """Of many ranks, return those that are blamed, the services, and the first ones."""
    blamed = [*(row["stall"] or {}).get("ranks", ()), (row["failure"] or {}).get("rank")]
    labels = {*(f"rank {rank}" for rank in blamed), *(service["label"] for service in row["services"])}
    return sorted(writers, key=lambda writer: writer.label not in labels)[:_MOST_WRITERS_MERGED]
