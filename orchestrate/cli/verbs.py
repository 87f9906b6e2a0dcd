"""The verbs that read a run, and `cancel`. None unpickles anything."""

import argparse
import json
import sys
import time
from collections import Counter
from pathlib import Path

from orchestrate.backends import cancel, status
from orchestrate.backends.slurm.scheduler import Unreachable
from orchestrate.console import endings, plot, report, tables
from orchestrate.console.follow import Follower
from orchestrate.console.screen import Screen
from orchestrate.errors import Refusal
from orchestrate.runs import find
from orchestrate.runs.folder import RunFolder, shown
from orchestrate.runs.records import State
from orchestrate.words import numbered, plain

_ANSWER_S = 15


def run_verb(options: argparse.Namespace) -> int:
    try:
        if options.verb == "list":
            return _list(options)
        verb = {"status": _status, "logs": _logs, "stacks": _stacks, "cancel": _cancel, "plot": _plot}[options.verb]
        return verb(find.find(options.run), options)
    except PermissionError as error:
        raise Refusal(f"{error.filename}: permission denied. Is this another user's run?") from None


def _print(text: str) -> None:
    Screen().table(text, "out")


def _status(run: RunFolder, options: argparse.Namespace) -> int:
    jobs, record = report.rows(run), run.read()
    groups = report.group(jobs, options.group) if options.group else None
    if options.sort:
        jobs = report.sort(jobs, options.sort, options.descending)
        groups = groups and report.sort(groups, options.sort, options.descending)
    if options.json:
        about = {"name": record.name, "dir": str(run.path), "format": record.format, "created": record.created}
        about |= {"git_commit": record.git_commit, "git_dirty": record.git_dirty}
        print(json.dumps({**about, "jobs": jobs, **({"groups": groups} if groups else {})}, indent=1))
        return 0
    table = tables.group_table(groups, options.sort) if groups else tables.job_table(jobs, options.sort)
    _print(f"{plain(str(run))}: {_tally(jobs)}\n{tables.render(table, sys.stdout)}".strip())
    for row in jobs:  # The table has no room for the whole path.
        if row["note"] and "Restore it" in row["note"]:
            _print(plain(f"job {row['number']}: {row['note']}"))
    return 0


def _tally(jobs: list[report.Row]) -> str:
    return ", ".join(f"{count} {state}" for state, count in Counter(row["state"] for row in jobs).items()) or "no jobs"


def _logs(run: RunFolder, options: argparse.Namespace) -> int:
    run.require_jobs()
    statuses = status.survey(run, options.job)
    jobs, screen, is_sweep = [each.job for each in statuses], Screen(), len(run.job_numbers()) > 1
    most = max(job.size.ranks for job in jobs)
    if options.rank and max(options.rank) >= most:
        raise Refusal(f"there is no rank {max(options.rank)}. Give a --rank from 0 to {most - 1}.")
    for each in statuses:
        if each.is_damaged:
            screen.say(f"job {each.job.number}: {each.reason}", alarm=True)
    follower = Follower(run, jobs, screen, is_sweep, options.rank, history=True)
    follower.follow() if options.follow else follower.catch_up()
    ended = [job for job in jobs if job.number in follower.verdicts]
    for text, failed in endings.summary(run, ended, follower.verdicts, is_sweep):
        screen.say(text, alarm=failed)
    return int(options.follow and any(v.state is not State.COMPLETED for v in follower.verdicts.values()))


def _stacks(run: RunFolder, options: argparse.Namespace) -> int:
    folders = [each.attempts[-1] for each in status.survey(run, options.job) if each.state is State.RUNNING]
    if not folders:
        raise Refusal(f"no job of {run} is running, so there are no stacks. `status` shows its state.")
    for folder in folders:
        folder.report_request.touch()
    deadline, answered = time.monotonic() + _ANSWER_S, True
    for folder in folders:
        while folder.report_request.name in folder.names() and not folder.verdict() and time.monotonic() < deadline:
            time.sleep(0.1)
        if folder.report_request.name in folder.names():
            answered = False
            _print(f"job {folder.job} {'has ended' if folder.verdict() else 'does not answer'}")
        else:
            lines = folder.report.read_text(encoding="utf-8").split("\n")
            lines = [f"job {folder.job}:", *lines, f"Full stacks: {shown(folder.stacks)}"]
            _print("\n  ".join(map(plain, lines)))
    return 0 if answered else 1


def _cancel(run: RunFolder, options: argparse.Namespace) -> int:
    live = [each for each in status.survey(run, options.job) if each.state.live]
    if not live:
        _print(f"nothing to cancel: {'those jobs' if options.job else 'all jobs'} of {run} have ended")
        return 0
    try:
        cancel.cancel(run, live)
    except Unreachable as problem:
        raise Refusal(f"could not cancel: {problem}. Try again from a login node.") from None
    numbers, deadline = [each.job.number for each in live], time.monotonic() + 5
    while (left := [s.job.number for s in status.survey(run, numbers) if s.state.live]) and time.monotonic() < deadline:
        time.sleep(1 if live[0].slurm_id else 0.1)
    stopping = f"; {numbered('job', left)} still stopping" if left else ""
    _print(f"cancelled {numbered('job', numbers)} of {run}{stopping}")
    return 0


def _plot(run: RunFolder, options: argparse.Namespace) -> int:
    output = Path(options.output) if options.output else None
    _print(plain(shown(plot.draw(run, report.rows(run), options.metric, output))))
    return 0


def _list(options: argparse.Namespace) -> int:
    table = [["name", "started", "jobs", "folder"]]
    for run in find.recent()[: None if options.all else 20]:
        try:
            record = run.read()
            states = _tally([{"state": each.state.value} for each in status.survey(run)])
            table.append(
                [record.name, time.strftime("%Y-%m-%d %H:%M", time.localtime(record.created)), states, str(run)]
            )
        except (Refusal, OSError):
            table.append(["?", "", "unreadable: `status` says why", str(run)])
    _print(tables.render(table, sys.stdout) if table[1:] else "no run was launched from this directory")
    return 0
