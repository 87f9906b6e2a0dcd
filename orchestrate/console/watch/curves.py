"""A metric's curve, read as it grows, and drawn with Braille dots."""

import bisect
import itertools
import math
from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from orchestrate.console import report
from orchestrate.runs import metrics, splicing
from orchestrate.runs.splicing import Row

Point = tuple[float, float]
_MOST_POINTS = 2000
_BATCHES_AT_ONCE = 16
_BRAILLE = 0x2800
_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))  # The bit of each dot of a cell, by row and column.


class Curve:
    """The values of the lowest rank that logs the metric. A step that is taken again has its later one."""

    def __init__(self, folder: Path, name: str) -> None:
        self.points: list[Point] = []
        self.is_behind = False  # The file has more than was read at once.
        self._folder = folder
        self._name = name
        self._rank: int | None = None
        self._offsets: dict[int, int] = {}
        self._shifts: dict[int, float] = {}  # The steps of each later fit follow those of the fits before it.
        self._count = 0

    def read_on(self) -> None:
        self.is_behind = False
        for rank in metrics.ranks_in(self._folder) if self._rank is None else [self._rank]:
            batches = metrics.rows_of(metrics.file_of(self._folder, rank), self._offsets.get(rank, 0))
            for count, (rows, end) in enumerate(itertools.islice(batches, _BATCHES_AT_ONCE), 1):
                self._offsets[rank] = end
                self.is_behind = count == _BATCHES_AT_ONCE
                for row in rows:
                    self._add(row)
            if self.points:
                self._rank = rank
            if self.points or self.is_behind:
                break
        if len(self.points) > _MOST_POINTS:
            self.points = _extremes(self.points, _MOST_POINTS // 4)

    def _add(self, row: Row) -> None:
        if self._name not in row["metrics"]:
            return
        step = self._count if row["step"] is None else row["step"]
        value = row["metrics"][self._name]
        self._count += 1
        if not report.is_finite(step):
            return
        fit = splicing.fit_of(row)
        if fit not in self._shifts:
            last = self.points[-1][0] if self.points else -math.inf
            self._shifts[fit] = 0 if step > last else last + max(0, 1 - step)
        step += self._shifts[fit]
        del self.points[bisect.bisect_left(self.points, (step, -math.inf)) :]
        if report.is_finite(value):
            self.points.append((step, value))


def _extremes(points: list[Point], parts: int) -> list[Point]:
    """Keep the lowest and the highest point in each part of the range of steps, so that no spike is lost."""
    first = points[0][0]
    width = (points[-1][0] - first) / parts
    kept = {points[0], points[-1]}
    for _, part in itertools.groupby(points, key=lambda point: (point[0] - first) // width):
        by_value = sorted(part, key=lambda point: point[1])
        kept |= {by_value[0], by_value[-1]}
    return sorted(kept)


def draw(curves: Sequence[tuple[str, Sequence[Point]]], width: int, height: int) -> list[Text]:
    """Return the lines of a chart with its axes. Each curve has a style, and later ones lie on top."""
    steps = [step for _, points in curves for step, _ in (points[0], points[-1])]
    values = [value for _, points in curves for _, value in points]
    labels = [f"{max(values):.4g}", *[""] * (height - 3), f"{min(values):.4g}"]
    margin = max(map(len, labels))
    canvas = _Canvas(width - margin - 1, height - 1, (min(steps), max(steps)), (min(values), max(values)))
    for style, points in curves:
        canvas.add(points, style)
    rows = zip(labels, canvas.lines(), strict=True)
    lines = [Text.assemble((f"{label:>{margin}}│", "dim"), line) for label, line in rows]
    first = f"{'':{margin}}└ step {min(steps):.10g} "
    last = f" {max(steps):.10g}"
    return [*lines, Text(first.ljust(width - len(last), "─") + last, "dim")]


class _Canvas:
    def __init__(self, columns: int, rows: int, steps: tuple[float, float], values: tuple[float, float]) -> None:
        self._columns = max(1, columns)
        self._rows = rows
        self._steps = steps
        self._values = values
        self._cells: dict[tuple[int, int], tuple[int, str]] = {}

    def add(self, points: Sequence[Point], style: str) -> None:
        dots = [self._dot(point) for point in points]
        cells: dict[tuple[int, int], int] = {}
        for (x0, y0), (x1, y1) in set(zip(dots[:1] + dots, dots, strict=False)):
            length = max(abs(x1 - x0), abs(y1 - y0), 1)
            for index in range(1, length + 1):
                column, across = divmod(x0 + round((x1 - x0) * index / length), 2)
                row, down = divmod(y0 + round((y1 - y0) * index / length), 4)
                cells[row, column] = cells.get((row, column), 0) | _DOTS[down][across]
        self._cells |= {place: (bits, style) for place, bits in cells.items()}

    def _dot(self, point: Point) -> tuple[int, int]:
        x = _share(point[0], *self._steps) * (2 * self._columns - 1)
        y = (1 - _share(point[1], *self._values)) * (4 * self._rows - 1)
        return round(x), round(y)

    def lines(self) -> list[Text]:
        lines = []
        for row in range(self._rows):
            line = Text()
            cells = (self._cells.get((row, column), (0, "")) for column in range(self._columns))
            for style, alike in itertools.groupby(cells, key=lambda cell: cell[1]):
                line.append("".join(chr(_BRAILLE + bits) if bits else " " for bits, _ in alike), style)
            lines.append(line)
        return lines


def _share(value: float, lowest: float, highest: float) -> float:
    """Halves cannot overflow."""
    span = highest / 2 - lowest / 2
    return (value / 2 - lowest / 2) / span if span else 0.5
