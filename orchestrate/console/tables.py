"""Lays out tables for the terminal: those of `status`, and the plan of a dry run."""

import itertools
import os
import shlex
import shutil
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TextIO

from orchestrate.console import activity, report
from orchestrate.console.report import Row
from orchestrate.console.usage import cells_of_gpus, cells_of_job
from orchestrate.runs.folder import RunFolder, shown
from orchestrate.runs.records import Job, State
from orchestrate.util.words import duration, numbered, plain, short

_COLOURS = {"completed": 32, "failed": 31, "running": 36, "stopped": 33, "cancelled": 33, "stalled": 35}
_PIPE_COLUMNS = 200
_WRAPPED = ("run", "overrides")
_NARROWEST = 22
_LONGEST_NOTE = 80
_LONGEST_LONE_OVERRIDES = 60


# What `status` shows of a job between its overrides and its metrics: each heading, and how a row gives the cell.
# A new column takes a line here, its field in `report.row_of`, and for `--csv` its name in `frames.py`.
_JOB_COLUMNS: dict[str, Callable[[Row], str]] = {
    "state": activity.state,
    "attempts": lambda row: str(row["attempts"]),
    "time": lambda row: duration(row["seconds"]),
    "step": lambda row: "" if row["state"] == State.COMPLETED else activity.steps(row),
    "rate": activity.rate,
    "left": activity.time_left,
    "host": lambda row: activity.hosts(row) if row["state"] == State.RUNNING else "",
    "result": lambda row: short(row["result"], 30),
}


def job_table(jobs: list[Row], names: Sequence[str], has_warnings: bool = True) -> list[list[str]]:
    """Return a table with a column for each of those metrics."""
    table = [["run", "job", "overrides", *_JOB_COLUMNS, *names, "note"]]
    for row, run, overrides in zip(jobs, _runs(jobs), report.differing(jobs), strict=True):
        if len(jobs) == 1:  # A lone job shows all its overrides, which may be many.
            overrides = cut(overrides, _LONGEST_LONE_OVERRIDES)
        cells = [cell_of(row) for cell_of in _JOB_COLUMNS.values()]
        cells += [_metric_with_step(row, name) for name in names]
        note = cut(_note(row), _LONGEST_NOTE)
        if has_warnings and not note:
            note = "; ".join(row["warnings"])
        table.append([run, str(row["number"]), overrides, *cells, note])
    return table


def _metric_with_step(row: Row, name: str) -> str:
    """Only under `--at` does a row have steps."""
    if name not in row.get("steps", {}):
        return _metric(row, name, "not finite")
    step = row["steps"][name]
    if step is None:
        return _metric(row, name, "not at that step")
    return f"{_metric(row, name, 'not finite')} @ {step}"


def _note(row: Row) -> str:
    failure = row.get("failure") or {}
    return "; ".join(filter(None, [failure.get("message"), row["note"]]))


def group_table(groups: list[Row], names: Sequence[str]) -> list[list[str]]:
    def cell(row: Row, name: str) -> str:
        text = _metric(row, name, "not in all")
        if name in row["deviations"] and name in row["metrics"]:
            rounded = float(f"{row['deviations'][name]:.2g}")
            text += f" ± {short(rounded, 20).removesuffix('.0')}"
        return text

    return [["run", "overrides", "completed", *names, "note"]] + [
        [run, overrides, f"{row['completed']} of {len(row['jobs'])}", *(cell(row, name) for name in names), _note(row)]
        for row, run, overrides in zip(groups, _runs(groups), report.differing(groups), strict=True)
    ]


def usage(jobs: list[Row], stream: TextIO) -> str:
    """Lay out what each job has used and asked for. Each GPU has a line of its own."""
    table = [["run", "job", "overrides", "state", "time", "cores", "peak memory", "GPU", "mean use", "peak GPU memory"]]
    for row, run, overrides in zip(jobs, _runs(jobs), report.differing(jobs), strict=True):
        of_job = [run, str(row["number"]), cut(overrides, _LONGEST_LONE_OVERRIDES), row["state"]]
        of_job += [duration(row["seconds"]), *cells_of_job(row["usage"])]
        for cells in cells_of_gpus(row["usage"]):
            table.append([*of_job, *cells])
            of_job = [""] * len(of_job)
    return "\n".join([render(table, stream), *_merged(jobs, [row["usage"]["notes"] for row in jobs])])


def warnings(jobs: list[Row]) -> list[str]:
    """Return each of the jobs' warnings once, and whole."""
    return [f"warning: {line}" for line in _merged(jobs, [row["warnings"] for row in jobs])]


def stalls(jobs: list[Row]) -> list[str]:
    lines = []
    for row, run in zip(jobs, _runs(jobs), strict=True):
        if row["stall"]:
            lines.append(plain(f"{run} job {row['number']}: {activity.stall_headline(row)}".strip()))
            lines += [f"  {plain(line)}" for line in row["stall"]["message"].split("\n")]
    return lines


def _merged(rows: list[Row], texts: list[list[str]]) -> list[str]:
    """Return a line for each text of the rows, with the numbers of all the jobs that have it."""
    numbers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for row, run, own in zip(rows, _runs(rows), texts, strict=True):
        for text in filter(None, own):
            numbers[run, text] += row.get("jobs") or [row["number"]]
    return [plain(f"{run} {numbered('job', each)}: {text}".strip()) for (run, text), each in numbers.items()]


def _metric(row: Row, name: str, for_null: str) -> str:
    if name not in row["metrics"]:
        return ""
    if row["metrics"][name] is None:
        return for_null
    return short(row["metrics"][name], 20)


def _runs(rows: list[Row]) -> list[str]:
    has_several = report.has_several_runs(rows)
    return [shown(Path(row["run"])) if has_several else "" for row in rows]


def cut(text: str, width: int) -> str:
    if len(text) <= width:
        return text
    return text[: width - 3] + "..."


def results(rows: list[Row], stream: TextIO, first: str | None = None, has_all: bool = False) -> str:
    """Lay out jobs or groups within the terminal's width. Name the metrics that have no room, unless `has_all`."""
    names = sorted(report.metric_names(rows), key=lambda name: name != first)
    are_groups = bool(rows) and "jobs" in rows[0]
    table = group_table(rows, names) if are_groups else job_table(rows, names, has_warnings=False)
    width = shutil.get_terminal_size((_PIPE_COLUMNS, 0)).columns
    start = len(table[0]) - len(names) - 1  # The metrics' columns begin here.
    columns = [list(map(plain, column)) for column in zip(*table, strict=True)]
    widths = [max(map(len, column)) if any(column[1:]) else 0 for column in columns]
    wrapped = [i for i, column in enumerate(columns) if column[0] in _WRAPPED and i < start]

    def excess(widths: list[int]) -> int:
        return sum(each + 2 for each in widths if each) - 2 - width

    if excess(widths) > 0:
        widths[-1] = 0
    if excess(widths) > 0 and not are_groups and _is_first_try(rows):
        widths[table[0].index("attempts")] = 0
    # A note that its cell cannot hold goes under the table, as its end may be the fix.
    notes = [_note(row) for row in rows]
    unshown = [
        [note] if len(plain(note)) > min(widths[-1], len(cell)) else []
        for note, cell in zip(notes, columns[-1][1:], strict=True)
    ]
    below = _merged(rows, unshown)
    left_out: list[str] = []
    if not has_all:
        for index in reversed(range(start + 1, start + len(names))):
            narrowest = [min(each, _NARROWEST) if i in wrapped else each for i, each in enumerate(widths)]
            if excess(narrowest) > 0:
                left_out.insert(0, columns[index][0])
                widths[index] = 0
    while excess(widths) > 0:
        widest = max(wrapped, key=widths.__getitem__)
        if widths[widest] <= _NARROWEST // 2:
            break
        widths[widest] -= 1
    kept = [(column, each) for column, each in zip(columns, widths, strict=True) if each]
    cells = [[[t] if len(t) <= each else textwrap.wrap(t, each) for t in column] for column, each in kept]
    lines = [list(line) for row in zip(*cells, strict=True) for line in itertools.zip_longest(*row, fillvalue="")]
    if left_out:
        advice = f"No room for {', '.join(left_out)}. Choose with --metrics, or see all with --csv."
        below.append(textwrap.fill(advice, width))
    if not are_groups:
        below += [*_merged(rows, list(map(activity.service_lines, rows))), *stalls(rows), *warnings(rows)]
    return "\n".join([render(lines, stream) if lines else "", *below])


def _is_first_try(jobs: list[Row]) -> bool:
    """The columns of running jobs then say more than that of the attempts."""
    return any(row["state"] == State.RUNNING for row in jobs) and all(row["attempts"] <= 1 for row in jobs)


def without_empty_columns(table: list[list[str]]) -> list[list[str]]:
    kept = [index for index in range(len(table[0])) if any(row[index] for row in table[1:])]
    return [[row[index] for index in kept] for row in table]


def render(table: list[list[str]], stream: TextIO) -> str:
    """Return the table aligned, without its empty columns. rich's own tables take a second for a thousand rows."""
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


def print_dry_run(run: RunFolder, jobs: list[Job], arguments: list[list[str]], previews: list[str]) -> None:
    rows = [
        [str(job.number), " ".join([*job.parent_overrides, *job.overrides]), str(job.size), job.dir, shlex.join(words)]
        for job, words in zip(jobs, arguments, strict=True)
    ]
    print(f"{len(jobs)} job(s) in {run}; nothing was started")
    print(render([["job", "overrides", "size", "folder", "arguments"], *rows], sys.stdout))
    for name, service in jobs[0].settings.services_by_name.items():
        print(plain(f"service {name}: {service.command}"))
    for preview in previews:
        print(f"\n{preview}")
