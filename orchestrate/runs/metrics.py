"""Reads what `orchestrate.log` wrote: a file of JSON lines for each rank that logs."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrate.runs import files

_CHUNK = 1 << 22


@dataclass(frozen=True)
class Summary:
    """It holds the latest values up to an offset in each file, so that `status` need not read it all."""

    offsets: dict[str, int] = field(default_factory=dict)
    values: dict[str, dict[str, Any]] = field(default_factory=dict)


def file_of(folder: Path, rank: int) -> Path:
    return folder / f"{rank}.jsonl"


def latest(folder: Path) -> dict[str, Any]:
    """Return the latest value of each metric. Where several ranks log a name, the lowest counts."""
    merged: dict[str, Any] = {}
    for _, values in sorted(_summarise(folder).values.items(), key=lambda item: -int(item[0])):
        merged.update(values)
    return merged


def save_summary(folder: Path) -> None:
    if (summary := _summarise(folder)).offsets:
        files.try_write(folder / "summary.json", summary)


def curve(folder: Path, name: str) -> list[tuple[float, float]]:
    """(step, value) pairs. A step that a later attempt took again has its later value."""
    points = [(row["step"], row["metrics"].get(name)) for row in history(folder)]
    return [(step, value) for step, value in points if isinstance(value, int | float)]


def history(folder: Path) -> list[dict[str, Any]]:
    """Return a row for each step, in order. A step that a later attempt took again has its later values.

    Calls without a step are numbered for each metric as they come.
    """
    steps: dict[Any, dict[str, Any]] = defaultdict(dict)
    for rank in reversed(_ranks(folder)):
        counts: Counter[str] = Counter()
        for row, _ in _rows(file_of(folder, rank), 0):
            for name, value in row["metrics"].items():
                step = row.get("step")
                steps[counts[name] if step is None else step][name] = value
                counts[name] += 1
    return [{"step": step, "metrics": steps[step]} for step in sorted(steps, key=lambda s: (isinstance(s, str), s))]


def _ranks(folder: Path) -> list[int]:
    return sorted(int(name.removesuffix(".jsonl")) for name in files.listing(folder, r"[0-9]+\.jsonl"))


def _summarise(folder: Path) -> Summary:
    summary = Summary()
    if "summary.json" in files.listing(folder):
        summary = files.read_if_whole(Summary, folder / "summary.json") or summary
    for rank in _ranks(folder):
        for row, end in _rows(file_of(folder, rank), summary.offsets.get(str(rank), 0)):
            summary.values.setdefault(str(rank), {}).update(row["metrics"])
            summary.offsets[str(rank)] = end
    return summary


def _rows(path: Path, offset: int) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield each row with the offset of its end."""
    rest = b""
    while chunk := files.read_bytes(path, offset + len(rest), _CHUNK):
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            offset += len(line) + 1
            try:
                row = json.loads(line)
            except ValueError:  # The line was cut by a full disk.
                continue
            if isinstance(row, dict) and isinstance(row.get("metrics"), dict):
                yield row, offset
        if len(chunk) < _CHUNK:
            return
