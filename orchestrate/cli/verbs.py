"""The verbs. Each returns the command's exit status. Those that only read a run unpickle nothing."""

import argparse
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from orchestrate.api import Run
from orchestrate.backends import control
from orchestrate.cli import flags
from orchestrate.console import endings, plot, profiles, report, tables
from orchestrate.console.follow import Follower
from orchestrate.console.screen import Screen
from orchestrate.plan.request import Resumption
from orchestrate.runs import files, find
from orchestrate.runs.folder import AttemptFolder, RunFolder, shown
from orchestrate.runs.records import Profile, State
from orchestrate.runs.status import JobStatus
from orchestrate.study import entry
from orchestrate.util.errors import Refused
from orchestrate.util.words import numbered, plain

_ANSWER_S, _CANCEL_S, _RECENT_RUNS = 15, 5, 20
_LONGEST_PROFILE_S = 600


def _print(text: str) -> None:
    Screen().table(text, "out")


def do_status(options: argparse.Namespace) -> int:
    run = find.find(options.run)
    jobs = report.rows(run)
    groups = report.group(jobs, options.group) if options.group else None
    if options.sort:
        jobs = report.sort(jobs, options.sort, options.descending)
        groups = groups and report.sort(groups, options.sort, options.descending)
    if options.json:
        print(json.dumps({**_about(run), "jobs": jobs, **({"groups": groups} if groups else {})}, indent=1))
        return 0
    table = tables.group_table(groups, options.sort) if groups else tables.job_table(jobs, options.sort)
    _print(f"{plain(str(run))}: {report.tally(jobs)}\n{tables.render(table, sys.stdout)}".strip())
    for row in jobs:  # The table has no room for what to do about these.
        if row["note"] and (row["state"] == State.UNKNOWN or "Restore it" in row["note"]):
            _print(plain(f"job {row['number']}: {row['note']}"))
    return 0


def _about(run: RunFolder) -> dict[str, Any]:
    record = run.read()
    about = {"name": record.name, "dir": str(run.path), "format": record.format, "created": record.created}
    return about | {"git_commit": record.git_commit, "git_dirty": record.git_dirty}


def do_logs(options: argparse.Namespace) -> int:
    run, screen = find.find(options.run), Screen()
    run.require_jobs()
    statuses = control.survey(run, options.job)
    jobs, is_sweep = [each.job for each in statuses], len(run.job_numbers()) > 1
    most = max(job.size.ranks for job in jobs)
    if options.rank and max(options.rank) >= most:
        raise Refused(f"there is no rank {max(options.rank)}. Give a --rank from 0 to {most - 1}.")
    for each in statuses:
        if each.is_damaged:
            screen.say(f"job {each.job.number}: {each.reason}", alarm=True)
    follower = Follower(run, jobs, screen, is_sweep, options.rank, history=True)
    if options.follow:
        follower.follow()
    else:
        follower.catch_up()
    ended = [job for job in jobs if job.number in follower.verdicts]
    for text, failed in endings.summary(run, ended, follower.verdicts, is_sweep):
        screen.say(text, alarm=failed)
    return int(options.follow and any(v.state is not State.COMPLETED for v in follower.verdicts.values()))


def do_wait(options: argparse.Namespace) -> int:
    run = RunFolder(Run(options.run).wait().dir)
    run.require_jobs()
    statuses = control.survey(run)
    verdicts = {each.job.number: each.verdict for each in statuses if each.verdict}
    ended = [each.job for each in statuses if each.verdict]
    for text, failed in endings.summary(run, ended, verdicts, is_sweep=len(statuses) > 1):
        Screen().say(text, alarm=failed)
    for each in statuses:
        if each.verdict is None:
            Screen().say(f"job {each.job.number} {each.state.value}: {each.reason}", alarm=True)
    return int(any(each.state is not State.COMPLETED for each in statuses))


def do_stacks(options: argparse.Namespace) -> int:
    requests = {folder: folder.report_request for folder in _running(options)}
    answered = _ask(requests, "", _ANSWER_S)
    for folder in answered:
        lines = files.read_bytes(folder.report).decode(errors="replace").split("\n")
        _print("\n  ".join(map(plain, [f"job {folder.job}:", *lines, f"Full stacks: {shown(folder.stacks)}"])))
    return int(len(answered) < len(requests))


def do_profile(options: argparse.Namespace) -> int:
    if not 0 < options.seconds <= _LONGEST_PROFILE_S:
        raise Refused(f"--seconds is {options.seconds:g}. Give a number above 0, up to {_LONGEST_PROFILE_S}.")
    requests = {folder: folder.profile_request for folder in _running(options)}
    answered = _ask(requests, str(options.seconds), options.seconds + _ANSWER_S)
    for folder in answered:
        records = json.loads(files.read_bytes(folder.profile))
        found = {int(rank): files.decode(Profile, record) for rank, record in records.items()}
        hosts = {rank: place.host for rank, place in folder.placements().items()}
        if not found:
            _print(f"job {folder.job}: no rank has answered")
            continue
        table = profiles.table(found, hosts)
        omitted = f" ({len(found) - len(table) + 1} more ranks are much like the others)" * (len(table) <= len(found))
        _print(f"job {folder.job}{omitted}:\n{tables.render(table, sys.stdout)}")
        _print(plain(profiles.conclusion(found, hosts)))
    return int(len(answered) < len(requests))


def _running(options: argparse.Namespace) -> list[AttemptFolder]:
    run = find.find(options.run)
    folders = [each.attempts[-1] for each in control.survey(run, options.job) if each.state is State.RUNNING]
    if not folders:
        raise Refused(f"no job of {run} is running. `status` shows its state.")
    return folders


def _ask(requests: dict[AttemptFolder, Path], text: str, seconds: float) -> list[AttemptFolder]:
    """Leave a request for each supervisor, which removes it when it has answered. Return those that have."""
    for request in requests.values():
        files.write_bytes(request, text.encode())
    deadline, answered = time.monotonic() + seconds, []
    for folder, request in requests.items():
        while request.name in folder.names() and not folder.verdict() and time.monotonic() < deadline:
            time.sleep(0.1)
        if request.name in folder.names():
            _print(f"job {folder.job} {'has ended' if folder.verdict() else 'does not answer'}")
        else:
            answered.append(folder)
    return answered


def do_cancel(options: argparse.Namespace) -> int:
    run = find.find(options.run)
    numbers = _live_numbers(control.survey(run, options.job))
    if not numbers:
        _print(f"nothing to cancel: {'those jobs' if options.job else 'all jobs'} of {run} have ended")
        return 0
    Run(run.path).cancel(numbers)
    deadline, pause = time.monotonic() + _CANCEL_S, 0.1
    while (left := _live_numbers(control.survey(run, numbers))) and time.monotonic() < deadline:
        time.sleep(pause := min(1, pause * 1.5))
    stopping = f"; {numbered('job', left)} still stopping" if left else ""
    _print(f"cancelled {numbered('job', numbers)} of {run}{stopping}")
    return 0


def _live_numbers(statuses: list[JobStatus]) -> list[int]:
    return [each.job.number for each in statuses if each.verdict is None]


def do_resume(options: argparse.Namespace) -> int:
    run, overrides = options.run, [*options.overrides, *flags.launcher_overrides(options)]
    if run and "=" in run and not os.path.exists(run):
        run, overrides = None, [run, *overrides]
    entry.serve(Resumption(run, options.backend, overrides, options.job, options.current_code, options.detach))
    return 0


def do_plot(options: argparse.Namespace) -> int:
    run, output = find.find(options.run), Path(options.output) if options.output else None
    _print(plain(shown(plot.draw(run, report.rows(run), options.metric, output))))
    return 0


def do_list(options: argparse.Namespace) -> int:
    runs = [_listed(run) for run in find.recent()[: None if options.all else _RECENT_RUNS]]
    if options.json:
        print(json.dumps(runs, indent=1))
        return 0
    table = [["name", "started", "jobs", "folder"]]
    for run in runs:
        if run["error"]:
            table.append(["?", "", "unreadable: `status` says why", shown(Path(run["dir"]))])
        else:
            started = time.strftime("%Y-%m-%d %H:%M", time.localtime(run["created"]))
            states = ", ".join(f"{count} {state}" for state, count in run["states"].items()) or "no jobs"
            table.append([run["name"], started, states, shown(Path(run["dir"]))])
    _print(tables.render(table, sys.stdout) if runs else "no run was launched from this directory")
    return 0


def _listed(run: RunFolder) -> dict[str, Any]:
    try:
        return {**_about(run), "states": Counter(each.state.value for each in control.survey(run)), "error": None}
    except (Refused, OSError) as error:
        return {"name": None, "dir": str(run.path), "created": None, "states": {}, "error": str(error)}


def do_doctor(options: argparse.Namespace) -> int:
    from orchestrate.cli.doctor.command import doctor

    return doctor(options)
