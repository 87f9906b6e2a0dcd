"""`status` as data: a row for each job, sorted or grouped."""

import math
import os
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from orchestrate.backends.control import survey
from orchestrate.runs import metrics
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.status import JobStatus
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean, plain

Row = dict[str, Any]


def rows(run: RunFolder) -> list[Row]:
    """Return the jobs of `status --json`. These names are public: add to them, but change none."""
    return [_row(run, status) for status in survey(run)]


def _row(run: RunFolder, status: JobStatus) -> Row:
    job, verdict = status.job, status.verdict
    ran = [folder for folder in status.attempts if folder.has_started()]
    attempt = status.attempt or (ran[-1].read() if ran else None)
    latest = metrics.latest(run.metrics(job.number)) if status.attempts else {}
    seconds, note = None, status.reason
    if attempt and verdict and verdict.time:
        seconds = round(verdict.time - attempt.started, 1)
    elif status.attempt and not verdict:
        seconds = round(time.time() - status.attempt.started, 1)
    if verdict and not verdict.failure:
        note = note or verdict.note
    return {
        "number": job.number,
        "state": status.state.value,
        "overrides": job.overrides,
        "dir": os.path.normpath(run.path / (attempt or job).dir),
        "result": verdict and verdict.result,
        "metrics": {name: _finite(value) for name, value in latest.items()},
        "failure": asdict(verdict.failure) if verdict and verdict.failure else None,
        "attempts": len(ran),
        "seconds": seconds,
        "logs": str(ran[-1].path) if ran else None,
        "slurm_id": job.slurm_id,
        "note": note or None,
        "warnings": verdict.warnings if verdict else [],
    }


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def value_of(row: Row, name: str) -> Any:
    """Return a metric, or else the result or its entry of that name."""
    result = row.get("result")
    if name in row["metrics"]:
        return row["metrics"][name]
    if isinstance(result, dict):
        return result.get(name)
    return result if name == "result" else None


def sort(jobs: list[Row], name: str, descending: bool) -> list[Row]:
    """Jobs without that metric come last."""
    have = [row for row in jobs if isinstance(value_of(row, name), int | float)]
    if not have:
        names = sorted({"result", *(metric for row in jobs for metric in row["metrics"])})
        raise Refused(
            f"no job has a number for '{name}'.{did_you_mean(name, names)} Choose from: {plain(', '.join(names))}."
        )
    rest = [row for row in jobs if not isinstance(value_of(row, name), int | float)]
    return sorted(have, key=lambda row: value_of(row, name), reverse=descending) + rest


def differing(jobs: Sequence[Row]) -> list[str]:
    """Return, for each job, those of its overrides that not all jobs share."""
    shared = set.intersection(*(set(row["overrides"]) for row in jobs)) if len(jobs) > 1 else set()
    return [" ".join(o for o in row["overrides"] if o not in shared) for row in jobs]


def group(jobs: list[Row], over: str) -> list[Row]:
    """Return one row for all the completed jobs that differ only in the key `over`, with means and deviations."""
    keys = {override.partition("=")[0].lstrip("+") for row in jobs for override in row["overrides"]}
    if over not in keys:
        raise Refused(f"no job overrides '{over}'.{did_you_mean(over, keys)} Name the key of the seed.")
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
                "metrics": {name: statistics.fmean(each) for name, each in values.items()},
                "deviations": {name: statistics.stdev(each) for name, each in values.items() if len(each) > 1},
            }
        )
    return found


def tally(jobs: list[Row]) -> str:
    return ", ".join(f"{count} {state}" for state, count in Counter(row["state"] for row in jobs).items()) or "no jobs"
