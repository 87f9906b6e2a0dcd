"""`status` as data and as a table, and the other tables."""

import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, TextIO

from orchestrate.backends.status import JobStatus
from orchestrate.console.lines import plain
from orchestrate.console.verdicts import short
from orchestrate.errors import Refusal, did_you_mean
from orchestrate.runs import metrics
from orchestrate.runs.folder import RunFolder

Row = dict[str, Any]
_MOST_METRICS = 6
_COLOURS = {"completed": 32, "failed": 31, "running": 36, "stopped": 33, "cancelled": 33}


def rows(run: RunFolder, statuses: Sequence[JobStatus]) -> list[Row]:
    """The jobs of `status --json`. These names are public: add to them, but change none."""
    found = []
    for status in statuses:
        job, verdict = status.job, status.verdict
        ran = [folder for folder in status.attempts if folder.record.exists()]
        attempt = status.attempt or (ran[-1].read() if ran else None)
        timed = attempt and (verdict or status.attempt)
        latest = metrics.latest(run.metrics(job.number))
        found.append(
            {
                "number": job.number,
                "state": status.state.value,
                "overrides": job.overrides,
                "dir": os.path.normpath(run.path / (attempt.dir if attempt else job.dir)),
                "result": verdict.result if verdict else None,
                "metrics": {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in latest.items()},
                "failure": asdict(verdict.failure) if verdict and verdict.failure else None,
                "attempts": len(ran),
                "seconds": round((verdict.time if verdict else time.time()) - attempt.started, 1)
                if attempt and timed
                else None,
                "logs": str(ran[-1].path) if ran else None,
                "slurm_id": status.slurm_id,
                "note": status.reason or (verdict.note if verdict and not verdict.failure else ""),
            }
        )
    return found


def value_of(row: Row, name: str) -> Any:
    result = row["result"]
    return row["metrics"].get(
        name, result.get(name) if isinstance(result, dict) else result if name == "result" else None
    )


def sort(jobs: list[Row], name: str, descending: bool) -> list[Row]:
    """Jobs without that metric come last."""
    have = [row for row in jobs if isinstance(value_of(row, name), int | float)]
    if not have:
        names = sorted({"result", *(metric for row in jobs for metric in row["metrics"])})
        raise Refusal(f"no job has a number for '{name}'.{did_you_mean(name, names)} Choose from: {', '.join(names)}.")
    rest = [row for row in jobs if not isinstance(value_of(row, name), int | float)]
    return sorted(have, key=lambda row: value_of(row, name), reverse=descending) + rest


def differing(jobs: Sequence[Row]) -> list[str]:
    """For each job, those of its overrides that not all share."""
    shared = set.intersection(*(set(row["overrides"]) for row in jobs)) if len(jobs) > 1 else set()
    return [" ".join(o for o in row["overrides"] if o not in shared) for row in jobs]


def group(jobs: list[Row], over: str) -> list[Row]:
    """One row for all the completed jobs that differ only in the key `over`, with means and deviations."""
    keys = {override.partition("=")[0].lstrip("+") for row in jobs for override in row["overrides"]}
    if over not in keys:
        raise Refusal(f"no job overrides '{over}'.{did_you_mean(over, keys)} Name the key of the seed.")
    groups = defaultdict(list)
    for row in jobs:
        groups[tuple(o for o in row["overrides"] if o.partition("=")[0].lstrip("+") != over)].append(row)
    found = []
    for overrides, members in groups.items():
        done = [row for row in members if row["state"] == "completed"]
        names = dict.fromkeys(["result", *(name for row in done for name in row["metrics"])])
        values = {n: v for n in names if (v := [x for r in done if isinstance(x := value_of(r, n), int | float)])}
        found.append(
            {
                "overrides": list(overrides),
                "jobs": [row["number"] for row in members],
                "completed": len(done),
                "result": None,
                "metrics": {name: statistics.fmean(each) for name, each in values.items()},
                "deviations": {name: statistics.stdev(each) for name, each in values.items() if len(each) > 1},
            }
        )
    return found


def job_table(jobs: list[Row], first_metric: str | None = None) -> list[list[str]]:
    names = _metric_names(jobs, first_metric)
    table = [["job", "overrides", "state", "attempts", "time", "result", *names, "note"]]
    for row, overrides in zip(jobs, differing(jobs), strict=True):
        note = row["failure"]["message"] if row["failure"] else row["note"]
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


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    minutes, hours = int(seconds // 60 % 60), int(seconds // 3600)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{int(seconds % 60):02}s" if minutes else f"{seconds:.0f}s"


def render(table: list[list[str]], stream: TextIO) -> str:
    """Aligned, without its empty columns. rich's own tables take a second for a thousand rows."""
    from rich.cells import cell_len

    columns = [list(map(plain, column)) for column in zip(*table, strict=True) if any(column[1:])]
    colour = stream.isatty() and not os.environ.get("NO_COLOR")
    for column in columns:
        width = max(map(cell_len, column))
        codes = [1, *(_COLOURS.get(text, 0) if column[0] == "state" else 0 for text in column[1:])]
        painted = [
            f"\x1b[{code}m{text}\x1b[0m" if colour and code else text for code, text in zip(codes, column, strict=True)
        ]
        column[:] = [shown + " " * (width - cell_len(text)) for shown, text in zip(painted, column, strict=True)]
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))
