"""Lays out tables for the terminal."""

import os
from collections.abc import Sequence
from typing import TextIO

from orchestrate.console.report import Row, differing
from orchestrate.util.words import duration, plain, short

_MOST_METRICS = 6
_COLOURS = {"completed": 32, "failed": 31, "running": 36, "stopped": 33, "cancelled": 33}


def job_table(jobs: list[Row], first_metric: str | None = None) -> list[list[str]]:
    names = _metric_names(jobs, first_metric)
    table = [["job", "overrides", "state", "attempts", "time", "result", *names, "note"]]
    for row, overrides in zip(jobs, differing(jobs), strict=True):
        note = row["failure"]["message"] if row["failure"] else row["note"] or "; ".join(row["warnings"])
        table.append(
            [
                *(str(row["number"]), overrides, row["state"], str(row["attempts"]), duration(row["seconds"])),
                short(row["result"], 30),
                *(short(row["metrics"].get(name), 20) for name in names),
                note if len(note) <= 80 else note[:77] + "...",
            ]
        )
    return table


def group_table(groups: list[Row], first_metric: str | None) -> list[list[str]]:
    names = _metric_names(groups, first_metric)

    def cell(row: Row, name: str) -> str:
        deviation = f" ± {row['deviations'][name]:.2g}" if name in row["deviations"] else ""
        return short(row["metrics"].get(name), 20) + deviation

    return [["overrides", "completed", *names]] + [
        [overrides, f"{row['completed']} of {len(row['jobs'])}", *(cell(row, name) for name in names)]
        for row, overrides in zip(groups, differing(groups), strict=True)
    ]


def _metric_names(jobs: Sequence[Row], first: str | None) -> list[str]:
    names = dict.fromkeys(name for row in jobs for name in row["metrics"])
    return sorted(names, key=lambda name: name != first)[:_MOST_METRICS]


def without_empty_columns(table: list[list[str]]) -> list[list[str]]:
    kept = [index for index in range(len(table[0])) if any(row[index] for row in table[1:])]
    return [[row[index] for index in kept] for row in table]


def render(table: list[list[str]], stream: TextIO) -> str:
    """Aligned, without its empty columns. rich's own tables take a second for a thousand rows."""
    from rich.cells import cell_len

    columns = [list(map(plain, column)) for column in zip(*without_empty_columns(table), strict=True)]
    colour = stream.isatty() and not os.environ.get("NO_COLOR")
    for column in columns:
        width = max(map(cell_len, column))
        codes = [1, *(_COLOURS.get(text, 0) if column[0] == "state" else 0 for text in column[1:])]
        painted = [
            f"\x1b[{code}m{text}\x1b[0m" if colour and code else text for code, text in zip(codes, column, strict=True)
        ]
        column[:] = [shown + " " * (width - cell_len(text)) for shown, text in zip(painted, column, strict=True)]
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))
