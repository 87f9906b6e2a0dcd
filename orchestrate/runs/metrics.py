"""Reads what `orchestrate.log` wrote: a file of JSON lines for each rank that logs."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrate.runs import files, reruns, splicing
from orchestrate.runs.splicing import Row

_CHUNK = 1 << 16
_LAST_BYTES = 1 << 15
_NUMBERS = (int, float)
_SOURCE = re.compile(rb'"attempt": [0-9]+(?:, "fit": [0-9]+)?}')
_MAYBE_HUGE = b"0" * 300
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


@dataclass(frozen=True)
class Summary:
    """The latest values up to an offset in each file, so that `status` need not read it all."""

    offsets: dict[str, int] = field(default_factory=dict)
    values: dict[str, dict[str, Any]] = field(default_factory=dict)
    attempts: dict[str, dict[str, int]] = field(default_factory=dict)  # Each metric was last logged in this attempt.


def file_of(folder: Path, rank: int) -> Path:
    return folder / f"{rank}.jsonl"


def latest(folder: Path) -> dict[str, Any]:
    """Return the latest value of each metric. Where several ranks log a name, the lowest counts."""
    if reruns.recorded(folder):  # The summary knows nothing of those.
        return {name: row["metrics"][name] for _, name, row in _values(folder)}
    merged: dict[str, Any] = {}
    for _, values in sorted(_summarise(folder).values.items(), key=lambda item: -int(item[0])):
        merged.update(values)
    return merged


def last_rows(folder: Path) -> list[Row]:
    """Return the last few hundred rows of the lowest rank that logs."""
    for rank in ranks_in(folder)[:1]:
        path = file_of(folder, rank)
        offset = max(0, path.stat().st_size - _LAST_BYTES)
        return [row for rows, _ in rows_of(path, offset) for row in rows]  # A first line that is cut is left out.
    return []


def cut_by_reruns(folder: Path) -> reruns.Cut:
    if not (found := reruns.recorded(folder)):
        return reruns.Cut()
    return reruns.cut(found, (row for rank in ranks_in(folder) for row in _all_rows(file_of(folder, rank))))


def diverged(folder: Path) -> list[str]:
    """Return the metrics that have had a finite value, and have ended as NaN or infinite."""
    names = []
    for name, values in _series(folder).items():
        numbers = [value for value in values.values() if isinstance(value, _NUMBERS)]
        if any(map(math.isfinite, numbers)) and not math.isfinite(numbers[-1]):
            names.append(name)
    return names


def save_summary(folder: Path) -> None:
    if (summary := _summarise(folder)).offsets:
        files.try_write(folder / "summary.json", summary)


def points(folder: Path, name: str) -> Iterator[tuple[float, float]]:
    """Yield a metric's (step, value) pairs that are numbers. Of those with the same step, the last counts."""
    for step, found, row in _values(folder):
        if found == name and isinstance(step, _NUMBERS) and isinstance(value := row["metrics"][name], _NUMBERS):
            yield step, value


def rows_with(folder: Path, name: str) -> Iterator[tuple[float, Row]]:
    """Yield the step and the whole row of each of a metric's `points`."""
    for step, found, row in _values(folder):
        if found == name and isinstance(step, _NUMBERS) and isinstance(row["metrics"][name], _NUMBERS):
            yield step, row


def at(folder: Path, mode: str) -> dict[str, tuple[Any, Any]]:
    """Return each metric's `last`, `max` or `min` as a (step, value) pair. Of equal values the first counts."""
    found = {}
    for name, values in _series(folder).items():
        numbers = [point for point in _numbers(values) if not math.isnan(point[1])]
        if mode == "last" or not numbers:
            found[name] = next(reversed(values.items()))
        else:
            found[name] = (max if mode == "max" else min)(numbers, key=lambda point: point[1])
    return found


def at_best(folder: Path, name: str, mode: str) -> dict[str, tuple[Any, Any]]:
    """Return each metric's step and value where `name` had its `max` or `min`. Both are None if it has none there."""
    series = _series(folder)
    numbers = [point for point in _numbers(series.get(name, {})) if not math.isnan(point[1])]
    step, _ = (max if mode == "max" else min)(numbers, key=lambda point: point[1], default=(None, None))
    return {each: (step, values[step]) if step in values else (None, None) for each, values in series.items()}


def mean_of_last(folder: Path, count: int) -> dict[str, tuple[Any, Any]]:
    """Return each metric's last step, and the mean of its last `count` values. A text has its last value."""
    found = {}
    for name, values in _series(folder).items():
        if last := _numbers(values)[-count:]:
            found[name] = last[-1][0], sum(value for _, value in last) / len(last)
        else:
            found[name] = next(reversed(values.items()))
    return found


def history(folder: Path) -> list[dict[str, Any]]:
    """Return a row for each step, in order. `splicing` says which values count."""
    steps: dict[Any, dict[str, Any]] = {}
    for step, name, row in _values(folder):
        entry = steps.setdefault(step, {"step": step, "metrics": {}})
        entry.update(time=row.get("time"), attempt=row.get("attempt"))
        entry["metrics"][name] = row["metrics"][name]
    return [steps[step] for step in sorted(steps, key=lambda step: (isinstance(step, str), step))]


class Watcher:
    """Reads one metric of a running job, bit by bit."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._offsets: Counter[int] = Counter()
        self._values: dict[int, dict[tuple[int, Any], float]] = defaultdict(dict)  # The key is the fit and the step.
        self._sources: set[tuple[int, int, int]] = set()

    def values(self) -> list[float]:
        """Return one value for each step so far, from the lowest rank that logs the metric."""
        for rank in ranks_in(self._folder):
            for rows, end in rows_of(file_of(self._folder, rank), self._offsets[rank]):
                self._offsets[rank] = end
                for row in rows:
                    if isinstance(value := row["metrics"].get(self._name), int | float):
                        self._add(rank, row, value)
            if len(values := self._values[rank]) > (1 if rank else 0):  # Rank 0 may be only a moment behind.
                return list(values.values())
        return []

    def _add(self, rank: int, row: Row, value: float) -> None:
        values = self._values[rank]
        fit = splicing.fit_of(row)
        step = row["step"]
        if isinstance(step, _NUMBERS) and (source := (rank, splicing.attempt_of(row), fit)) not in self._sources:
            self._sources.add(source)
            for key in [key for key in values if key[0] == fit and isinstance(key[1], _NUMBERS) and key[1] >= step]:
                del values[key]
        values[fit, len(values) if step is None else step] = value


def _numbers(values: dict[Any, Any]) -> list[tuple[float, float]]:
    return sorted(pair for pair in values.items() if isinstance(pair[0], _NUMBERS) and isinstance(pair[1], _NUMBERS))


def _series(folder: Path) -> dict[str, dict[Any, Any]]:
    """Return each metric's value at each step, in the order in which they were last logged."""
    series: dict[str, dict[Any, Any]] = defaultdict(dict)
    for step, name, row in _values(folder):
        series[name].pop(step, None)
        series[name][step] = row["metrics"][name]
    return series


def _values(folder: Path) -> Iterator[tuple[Any, str, dict[str, Any]]]:
    """Yield the step, name and row of each value, the lowest rank's last. Calls without a step are numbered."""
    cut = cut_by_reruns(folder)
    for rank in reversed(ranks_in(folder)):
        counts: Counter[str] = Counter()
        for row in _spliced(file_of(folder, rank), cut):
            for name in row["metrics"]:
                if (step := row["step"]) is None:
                    step = counts[name]
                    counts[name] += 1
                yield step, name, row


def _spliced(path: Path, cut: reruns.Cut) -> Iterator[Row]:
    """Most files are of one attempt and one fit, and are parsed only once."""
    if cut != reruns.Cut():
        return map(splicing.Splice(map(cut.apply, _all_rows(path))).apply, map(cut.apply, _all_rows(path)))
    first = _SOURCE.search(files.read_bytes(path, 0, _CHUNK))
    if first and all(lines.count(first[0]) > lines.count(b"\n") for lines, _ in _lines(path, 0) if lines):
        return _all_rows(path)
    return map(splicing.Splice(_all_rows(path)).apply, _all_rows(path))


def _all_rows(path: Path) -> Iterator[Row]:
    for rows, _ in rows_of(path, 0):
        yield from rows


def ranks_in(folder: Path) -> list[int]:
    return sorted(int(name.removesuffix(".jsonl")) for name in files.listing(folder, r"[0-9]+\.jsonl"))


def _summarise(folder: Path) -> Summary:
    summary = Summary()
    if files.is_listed(folder / "summary.json"):
        summary = files.read_if_whole(Summary, folder / "summary.json") or summary
    for rank in ranks_in(folder):
        _update(summary, str(rank), file_of(folder, rank))
    return summary


def _update(summary: Summary, rank: str, path: Path) -> None:
    """Read the new rows. Read all of them only if a new attempt may have dropped a metric's latest value."""
    values = summary.values.get(rank, {})
    attempts = summary.attempts.get(rank, dict.fromkeys(summary.values.get(rank, {}), 0))
    earlier = dict(attempts)
    for rows, end in rows_of(path, summary.offsets.get(rank, 0)):
        for row in rows:
            values.update(row["metrics"])
            attempts.update(dict.fromkeys(row["metrics"], splicing.attempt_of(row)))
        summary.offsets[rank] = end
    if attempts != earlier and len(set(attempts.values())) > 1:
        values = {}
        for row in _spliced(path, reruns.Cut()):
            values.update(row["metrics"])
    if attempts:
        summary.values[rank] = values
        summary.attempts[rank] = attempts


def rows_of(path: Path, offset: int) -> Iterator[tuple[list[Row], int]]:
    """Yield the whole rows in batches, each with the offset of its end. A step is a number, a text or None."""
    for lines, end in _lines(path, offset):
        rows = [row for row in _parse(lines) if isinstance(row, dict) and isinstance(row.get("metrics"), dict)]
        for row in rows:
            if isinstance(row.setdefault("step", None), (list, dict)):
                row["step"] = None
        yield rows, end


def _lines(path: Path, offset: int) -> Iterator[tuple[bytes, int]]:
    rest = b""
    while chunk := files.read_bytes(path, offset + len(rest), _CHUNK):
        lines, newline, rest = (rest + chunk).rpartition(b"\n")
        offset += len(lines) + len(newline)
        yield lines, offset
        if len(chunk) < _CHUNK:
            return


def _integer(text: str) -> float:
    """An integer that no float can hold is infinite."""
    return number if math.isinf(number := float(text)) else int(text)


def _parse(lines: bytes) -> list[Any]:
    """One call for all the lines is several times faster than one for each."""
    parse_int = _integer if _MAYBE_HUGE in lines.translate(_DIGITS_AS_ZEROS) else None
    try:
        return list(json.loads(b"[" + lines.replace(b"\n", b",") + b"]", parse_int=parse_int))
    except ValueError:  # A line was cut by a full disk.
        return [row for line in lines.split(b"\n") for row in _parse(line)] if b"\n" in lines else []
