"""The subcommands that follow or steer a run, and `doctor`. `results.py` has the others.

Only `resume` unpickles anything.
"""

import argparse
import json
import os
import select
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrate.api import Run
from orchestrate.backends import control, stage_status
from orchestrate.cli.options import (
    JOBS,
    JSON,
    LAUNCHER_SETTINGS,
    RUN,
    backend_of,
    count,
    is_override,
    launcher_overrides,
    numbers,
    option,
    subcommand,
    switch,
    where,
)
from orchestrate.console import endings, profiles, questions, report, tables, waiting
from orchestrate.console.follow import Follower
from orchestrate.console.screen import Screen
from orchestrate.console.stream import Choice, Replay
from orchestrate.console.waiting import Event
from orchestrate.launch.request import ResumeRequest
from orchestrate.runs import files, find, holds
from orchestrate.runs.folder import AttemptFolder, RunFolder, shown
from orchestrate.runs.records import Profile, State
from orchestrate.runs.status import JobStatus
from orchestrate.util.clock import Backoff
from orchestrate.util.errors import Refused
from orchestrate.util.words import command_name, numbered, plain

_TIMED_OUT = 124  # As the command `timeout` has it.
_CANCEL_S = 5
_LONGEST_PROFILE_S = 600
_STAGE_LINES = 40


def _print(text: str) -> None:
    Screen(is_the_result=True).table(text, "out")


@subcommand(
    "show or follow a run's output",
    RUN,
    JOBS,
    option("--tail", type=count, metavar="N", help="show only the last N lines of each job"),
    switch("--timestamps", help="show when each line was written"),
    switch("-f", "--follow", help="keep printing until the run has ended, and then exit with the run's status"),
    option(
        "-r",
        "--rank",
        type=numbers,
        action="extend",
        metavar="N",
        help="show only these ranks' output, and the other ranks' errors",
    ),
    option("--service", action="append", metavar="NAME", help="show only this service's output"),
)
def do_logs(options: argparse.Namespace) -> int:
    run = find.find(options.run)
    holds.require_program(run)
    screen = Screen(is_the_result=True)
    if options.follow:
        stage_status.follow(run, screen.say)
    if files.is_listed(run.stage_record):
        said = report.driver_log(run, _STAGE_LINES)
        if said:
            screen.say(f"Its launch, after the wait, said:\n{textwrap.indent(said, '  ')}")
    found = stage_status.of(run)
    if found:
        screen.say(f"{run} {found.state.value}: {found.note}")
        return int(options.follow)
    run.require_jobs()
    statuses = control.survey(run, options.job)
    jobs = [each.job for each in statuses]
    is_sweep = len(run.job_numbers()) > 1
    choice = Choice.checked(jobs, options.rank, options.service)
    for each in statuses:
        if each.is_damaged:
            screen.say(f"job {each.job.number}: {each.reason}", alarm=True)
    is_sweep = is_sweep or run.read().is_open_ended
    replay = Replay(options.tail, options.timestamps)
    follower = Follower(run, jobs, screen, is_sweep, choice.ranks, replay, services=choice.services)

    def add_new_jobs() -> bool:
        may_grow = control.may_grow(run)  # Ask first, or the last jobs could be added unseen.
        new = list(run.jobs(len(jobs)))
        if new:
            jobs.extend(new)
            follower.add(new)
        return may_grow

    takes_new_jobs = run.read().is_open_ended and not options.job
    reader = select.poll()
    reader.register(os.dup(1), 0)  # Errors and hang-ups are reported unasked.

    def each_round() -> bool:
        if reader.poll(0):  # As in `logs -f | grep -m 1 done`.
            raise BrokenPipeError
        return takes_new_jobs and add_new_jobs()

    if options.follow:
        follower.follow(each_round)
    else:
        follower.catch_up()
    ended = [job for job in jobs if job.number in follower.verdicts]
    for text, failed in endings.summary(run, ended, follower.verdicts, is_sweep):
        screen.say(text, alarm=failed)
    return int(options.follow and not all(each.state.is_done for each in follower.verdicts.values()))


@subcommand(
    "wait for a run to end; exit with 0 if it succeeded",
    RUN,
    option(
        "--timeout",
        type=float,
        metavar="S",
        help=f"give up after S seconds and exit with {_TIMED_OUT}; the run keeps running",
    ),
    option(
        "--until",
        type=lambda text: text.split(","),
        action="extend",
        default=[],
        metavar="failed,stalled",
        help="exit with 1 as soon as any job is in one of these states",
    ),
    switch("--json", help="at the end, print the output of `status --json`, with the `event` that ended the wait"),
)
def do_wait(options: argparse.Namespace) -> int:
    run = find.find(options.run)
    event = waiting.wait(run, options.timeout, waiting.events(options.until), Screen().say)
    has_started = not stage_status.of(run)
    if has_started and event is Event.ENDED:
        run.require_jobs()
    statuses = report.statuses(run)
    is_done = has_started and _say_how_it_stands(run, statuses, event)
    if event is Event.TIMEOUT:
        Screen().say(f"{run} is still live after {options.timeout:g} s, and keeps running")
    if options.json:
        print(
            json.dumps(report.about(run) | {"event": event.value, "jobs": report.rows(run, known=statuses)}, indent=1)
        )
    return _TIMED_OUT if event is Event.TIMEOUT else int(not is_done)


def _say_how_it_stands(run: RunFolder, statuses: list[JobStatus], event: Event) -> bool:
    """Return whether the run has done all that it was to do."""
    screen = Screen()
    verdicts = {each.job.number: each.verdict for each in statuses if each.verdict}
    ended = [each.job for each in statuses if each.verdict]
    for text, failed in endings.summary(run, ended, verdicts, is_sweep=len(statuses) > 1):
        screen.say(text, alarm=failed)
    for warning in report.driver_warnings(run):
        screen.say(warning, alarm=True)
    if event is not Event.ENDED:
        rows = report.rows(run, known=statuses)
        screen.say("\n".join([report.headline(run, rows), *tables.stalls(rows)]))
        return False
    for each in statuses:
        if each.verdict is None:
            screen.say(f"job {each.job.number} {each.state.value}: {each.reason}", alarm=True)
    if run.search():
        best = report.best_of_search(run, report.rows(run, known=statuses))
        screen.say(best or "no trial of the search has a value", alarm=not best)
        if not best:
            return False
    return all(each.state.is_done for each in statuses)


@subcommand("show what each rank is doing now, with its Python stack", RUN, JOBS, JSON)
def do_stacks(options: argparse.Namespace) -> int:
    jobs = questions.stacks(_running(options))
    if options.json:
        print(json.dumps({"jobs": jobs}, indent=1))
    else:
        _print("\n".join(map(_stacks_in_words, jobs)))
    return int(any(job["error"] for job in jobs))


def _stacks_in_words(job: dict[str, Any]) -> str:
    if job["error"]:
        return f"job {job['number']} {job['error']}"
    lines = [f"job {job['number']}:", *job["report"].split("\n"), f"Full stacks: {shown(Path(job['file']))}"]
    return "\n  ".join(map(plain, lines))


@subcommand(
    "show where each rank's time goes, and which rank the others wait for",
    RUN,
    JOBS,
    option("--seconds", type=float, default=5, help="how long to sample the ranks (default: 5)"),
)
def do_profile(options: argparse.Namespace) -> int:
    if not 0 < options.seconds <= _LONGEST_PROFILE_S:
        raise Refused(f"--seconds is {options.seconds:g}. Give a number above 0, up to {_LONGEST_PROFILE_S}.")
    requests = {folder: folder.profile_request for folder in _running(options)}
    problems = questions.ask(requests, str(options.seconds), options.seconds + questions.ANSWER_S)
    for folder, problem in problems.items():
        if problem:
            _print(f"job {folder.job} {problem}")
            continue
        records = json.loads(files.read_bytes(folder.profile))
        found = {int(rank): files.decode(Profile, record) for rank, record in records.items()}
        hosts = {rank: place.host for rank, place in folder.placements().items()}
        if not found:
            _print(f"job {folder.job}: no rank has answered")
            continue
        table = profiles.table(found, hosts)
        hidden = len(found) - len(table[1:])
        omitted = f" ({hidden} more ranks are much like the others)" if hidden else ""
        _print(f"job {folder.job}{omitted}:\n{tables.render(table, sys.stdout)}")
        _print(plain(profiles.conclusion(found, hosts)))
    return int(any(problems.values()))


def _running(options: argparse.Namespace) -> list[AttemptFolder]:
    run = find.find(options.run)
    holds.require_program(run)
    folders = [each.attempts[-1] for each in control.survey(run, options.job) if each.state is State.RUNNING]
    if not folders:
        raise Refused(f"no job of {run} is running. `status` shows its state.")
    return folders


@subcommand("cancel a run, or some of its jobs", RUN, JOBS)
def do_cancel(options: argparse.Namespace) -> int:
    run = find.find(options.run)
    if options.run and not holds.is_hold(run) and (hold := holds.live(options.run)):
        Screen().say(f"a hold has that name too. To give it back: {command_name()} cancel {hold.path}")
    if control.cancel_stage(run, options.job):
        _print(f"cancelled {plain(str(run))} before it started")
        return 0
    if not options.job and control.cancel_search(run):
        _print("the search starts no more trials")
    statuses = control.reconcile(run, options.job)
    live = _live_numbers(statuses)
    if not live:
        _print(f"nothing to cancel: {'those jobs' if options.job else 'all jobs'} of {run} have ended")
        return 0
    left = control.cancel(run, statuses)
    backoff = Backoff(longest_s=1, share=0.5)
    while (left := _live_numbers(control.reconcile(run, left))) and backoff.waited_s() < _CANCEL_S:
        backoff.sleep()
    stopping = f". Still saving or stopping: {numbered('job', left)}" if left else ""
    _print(f"gave back {run}" if holds.is_hold(run) else f"cancelled {numbered('job', live)} of {run}{stopping}")
    return 0


def _live_numbers(statuses: list[JobStatus]) -> list[int]:
    return [each.job.number for each in statuses if each.verdict is None]


@subcommand(
    "run again the jobs of a run that did not complete",
    RUN,
    JOBS,
    where,
    LAUNCHER_SETTINGS,
    switch("--current-code", help="use the current code instead of the snapshot taken at the launch"),
    switch("--detach", help="submit the jobs, print the run's folder and return, while the jobs run in the background"),
)
def do_resume(options: argparse.Namespace) -> int:
    from orchestrate.launch import entry

    run = options.run
    overrides = [*options.overrides, *launcher_overrides(options)]
    if run and is_override(run):
        overrides.insert(0, run)
        run = None
    request = ResumeRequest(run, backend_of(options), overrides, options.job, options.current_code, options.detach)
    entry.serve(replace(request, inside=options.inside))
    return 0


@subcommand(
    "copy a remote run's results and logs to this machine",
    RUN,
    switch("--all", help="copy all of its files, including the checkpoints"),
)
def do_fetch(options: argparse.Namespace) -> int:
    run = Run(options.run).fetch(all=options.all)
    _print(plain(shown(run.dir)))
    return 0


@subcommand(
    "check that this machine (-l) or the cluster (-g) can run jobs",
    where,
    LAUNCHER_SETTINGS,
    option("-cd", "--config-dir", metavar="DIR", help="also look in this folder for the file that site=NAME selects"),
    JSON,
)
def do_doctor(options: argparse.Namespace) -> int:
    from orchestrate.cli.doctor.command import doctor

    return doctor(options)
