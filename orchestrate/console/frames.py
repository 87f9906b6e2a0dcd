"""A run's results as flat rows, for pandas, with each override under its own name and with its own type."""

import csv
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TextIO

from orchestrate.console import distinctions, report
from orchestrate.console.report import Row
from orchestrate.runs import metrics
from orchestrate.runs.folder import RunFolder, shown
from orchestrate.util import configs
from orchestrate.util.words import plain

# A setting or a metric with one of these names gets a prefix.
_OWN_COLUMNS = ("run", "job", "state", "step", "time", "attempt", "result", "failure", "seconds", "dir")


def table(jobs: list[Row]) -> list[Row]:
    """Return a row for each job. All have the same columns."""
    rows = []
    (labels, keys) = _labels(jobs)
    for job, label in zip(jobs, labels, strict=True):
        row = {name: label[name] for name in ("run", "job") if name in label} | {"state": job["state"]} | label
        row |= _metrics(job["metrics"], keys)
        row |= {f"{name}.step": job["steps"][name] for name in job["metrics"] if "steps" in job}
        failure = job["failure"] and job["failure"]["message"]
        row |= _cells("result", job["result"])
        row |= {"failure": failure, "seconds": job["seconds"], "dir": job["dir"], "job.warnings": _warnings(job)}
        rows.append(row)
    columns = dict.fromkeys(name for row in rows for name in row)
    return [columns | row for row in rows]


def usage(jobs: list[Row]) -> list[Row]:
    """Return a row for each job, with a set of columns for each of its GPUs."""
    rows = []
    for job, label in zip(jobs, _labels(jobs)[0], strict=True):
        found = job["usage"] | {"gpus": dict(enumerate(job["usage"]["gpus"])) or None}
        found["notes"] = ". ".join(found["notes"])
        rows.append(label | {name: job[name] for name in ("state", "seconds")} | _cells("usage", found))
    return rows


def groups(found: list[Row]) -> list[Row]:
    """Return a row for each group of jobs, with each metric's mean and deviation."""
    labels, keys = _labels(found)
    return [
        label
        | {"completed": group["completed"]}
        | _metrics(group["metrics"], keys)
        | {f"{name}.deviation": value for name, value in group["deviations"].items()}
        | {"group.note": group["note"], "group.warnings": _warnings(group)}
        for group, label in zip(found, labels, strict=True)
    ]


def _warnings(row: Row) -> str | None:
    return "; ".join(row["warnings"]) or None


def history(jobs: list[Row]) -> list[Row]:
    """Return a row for each job and step."""
    labels, keys = _labels(jobs)
    return [
        label | {name: logged[name] for name in ("step", "time", "attempt")} | _metrics(logged["metrics"], keys)
        for job, label in zip(jobs, labels, strict=True)
        for logged in metrics.history(RunFolder(job["run"]).metrics(job["number"]))
    ]


def write_csv(rows: list[Row], file: TextIO) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_as_text, columns))
    writer.writerows([_as_text(row.get(name)) for name in columns] for row in rows)


def _as_text(value: Any) -> Any:
    """A spreadsheet takes a text that begins with one of these signs for a formula."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{plain(value)}"
    return plain(value)


def _labels(jobs: list[Row]) -> tuple[list[Row], set[str]]:
    """Return the first cells of each row, which say whose it is, and the names of all those columns."""
    labels = []
    with_run = report.has_several_runs(jobs)
    for job, overrides in zip(jobs, distinctions.of(jobs), strict=True):
        label = {"run": shown(Path(job["run"]))} if with_run else {}
        label |= {"job": job["number"]} if "number" in job else {}
        values = {key: distinctions.value_in(override) for key, override in overrides.items()}
        labels.append(label | {f"config.{key}" if key in _OWN_COLUMNS else key: value for key, value in values.items()})
    return labels, {name for label in labels for name in label}


def _metrics(values: Mapping[str, Any], taken: Collection[str]) -> Row:
    """A metric that is named like another column, such as a scheduled `lr`, gets a prefix."""
    return {f"metric.{name}" if name in taken or name in _OWN_COLUMNS else name: v for name, v in values.items()}


def _cells(name: str, value: Any) -> Row:
    """Return a column for each value within a dict. A list or an empty dict is JSON text."""
    cells = configs.flatten({name: value})
    for column, each in cells.items():
        if isinstance(each, list | dict):
            cells[column] = json.dumps(each)
    return cells
