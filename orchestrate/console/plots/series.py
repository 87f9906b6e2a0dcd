"""What a figure shows, as numbers and labels."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from orchestrate.console import report
from orchestrate.console.report import Row
from orchestrate.runs import find
from orchestrate.runs.folder import RunFolder, shown

Points = NDArray[np.float64]  # Each row has an x, and then its value or its two bounds.


@dataclass(frozen=True)
class Series:
    label: str
    points: Points
    bounds: Points  # At one deviation. It has no rows where there is none.


@dataclass(frozen=True)
class Plan:
    panels: dict[str, dict[int, Series]]  # For each metric. A series has the same number in all of them.
    x_label: str
    legend_title: str = ""
    ticks: dict[float, str] = field(default_factory=dict)  # Only a swept key has them, at its values.
    is_numeric: bool = True


def labels(overrides: Sequence[str], members: Sequence[Sequence[Row]]) -> list[str]:
    """Name only what differs: the overrides, the run if there are several, and the job if nothing else tells."""
    paths = list(dict.fromkeys(rows[0]["run"] for rows in members))
    runs = _run_names(paths) if len(paths) > 1 else {}
    texts = []
    for text, rows in zip(overrides, members, strict=True):
        words = text if len(members) > 1 else ""
        texts.append(": ".join(filter(None, [runs.get(rows[0]["run"]), _without_pluses(words)])))
    counts = Counter(texts)
    return [
        f"job {rows[0]['number']} {text}".strip() if counts[text] > 1 or (not text and len(texts) > 1) else text
        for text, rows in zip(texts, members, strict=True)
    ]


def differing(sets: Sequence[Sequence[str]]) -> list[str]:
    return report.differing([{"overrides": overrides} for overrides in sets])


def _without_pluses(words: str) -> str:
    return re.sub(r"(?<!\S)\+{1,2}(?=[\w./@-]+=)", "", words)


def _run_names(paths: list[str]) -> dict[str, str]:
    names = {path: find.name_of(RunFolder(path)) for path in paths}
    if len(set(names.values())) == len(paths):
        return names
    return {path: shown(Path(path)) for path in paths}
