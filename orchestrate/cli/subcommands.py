"""The subcommands that follow or steer a run, and `doctor` and `init`. `results.py` has the others.

Only `resume` unpickles anything.
"""

import argparse
import json
import os
import shlex
import sys
import textwrap
import time
from pathlib import Path

from orchestrate.api import Run
from orchestrate.backends import control, stage_status
from orchestrate.cli.options import (
    JOBS,
    LAUNCHER_SETTINGS,
    RUN,
    count,
    launcher_overrides,
    numbers,
    option,
    subcommand,
    switch,
    where,
)
from orchestrate.console import endings, profiles, report, tables
from orchestrate.console.follow import Follower
from orchestrate.console.screen import Screen
from orchestrate.console.stream import Replay
from orchestrate.launch.request import ResumeRequest
from orchestrate.runs import files, find
from orchestrate.runs.folder import AttemptFolder, shown
from orchestrate.runs.records import Profile, State
from orchestrate.runs.status import JobStatus
from orchestrate.util.clock import Backoff
from orchestrate.util.errors import Refused
from orchestrate.util.words import numbered, plain

_ANSWER_S = 15
_CANCEL_S = 5
_LONGEST_PROFILE_S = 600
_STAGE_LINES = 40
_TEMPLATES = Path(__file__).with_name("starter")
_FILES = ("conf/config.yaml", "train.py")
_FIRST_COMMANDS = ("orchestrate -l --app train.py lr=0.001,0.01 seed=0,1", "orchestrate status --group")


def _print(text: str) -> None:
    Screen(is_the_result=True).table(text, "out")


@subcommand(
    "show or follow a run's output",
    RUN,
    JOBS,
    option("--tail", type=count, metavar="N", help="only the last N lines of each job"),
    switch("--timestamps", help="show when each line was written"),
    switch("-f", "--follow"),
    option("-r", "--rank", type=numbers, action="extend", metavar="N"),
)
def do_logs(options: argparse.Namespace) -> int:
    run = find.find(options.run)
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
    most = max(job.size.ranks for job in jobs)
    if options.rank and max(options.rank) >= most:
        raise Refused(f"there is no rank {max(options.rank)}. Give a --rank from 0 to {most - 1}.")
    for each in statuses:
        if each.is_damaged:
            screen.say(f"job {each.job.number}: {each.reason}", alarm=True)
    is_sweep = is_sweep or run.read().is_open_ended
    follower = Follower(run, jobs, screen, is_sweep, options.rank, Replay(options.tail, options.timestamps))

    def add_new_jobs() -> bool:
        may_grow = control.may_grow(run)  # Ask first, or the last jobs could be added unseen.
        new = list(run.jobs(len(jobs)))
        if new:
            jobs.extend(new)
            follower.add(new)
        return may_grow

    if options.follow:
        follower.follow(add_new_jobs if run.read().is_open_ended and not options.job else lambda: None)
    else:
        follower.catch_up()
    ended = [job for job in jobs if job.number in follower.verdicts]
    for text, failed in endings.summary(run, ended, follower.verdicts, is_sweep):
        screen.say(text, alarm=failed)
    return int(options.follow and not all(each.state.is_done for each in follower.verdicts.values()))


@subcommand("wait for a run to end, and exit as its launch would have", RUN)
def do_wait(options: argparse.Namespace) -> int:
    run = find.find(options.run)
    if not stage_status.follow(run, Screen().say):
        return 1
    Run(run.path).wait()
    run.require_jobs()
    statuses = control.survey(run)
    verdicts = {each.job.number: each.verdict for each in statuses if each.verdict}
    ended = [each.job for each in statuses if each.verdict]
    for text, failed in endings.summary(run, ended, verdicts, is_sweep=len(statuses) > 1):
        Screen().say(text, alarm=failed)
    for each in statuses:
        if each.verdict is None:
            Screen().say(f"job {each.job.number} {each.state.value}: {each.reason}", alarm=True)
    for warning in report.driver_warnings(run):
        Screen().say(warning, alarm=True)
    if run.search():
        best = report.best_of_search(run, report.rows(run))
        Screen().say(best or "no trial of the search has a value", alarm=not best)
        if not best:
            return 1
    return int(not all(each.state.is_done for each in statuses))


@subcommand("show what each rank of a live run is doing", RUN, JOBS)
def do_stacks(options: argparse.Namespace) -> int:
    requests = {folder: folder.report_request for folder in _running(options)}
    answered = _ask(requests, "", _ANSWER_S)
    for folder in answered:
        lines = files.read_bytes(folder.report).decode(errors="replace").split("\n")
        _print("\n  ".join(map(plain, [f"job {folder.job}:", *lines, f"Full stacks: {shown(folder.stacks)}"])))
    return int(len(answered) < len(requests))


@subcommand(
    "show where each rank's time goes, and which rank the others wait for",
    RUN,
    JOBS,
    option("--seconds", type=float, default=5, help="how long to sample (default 5)"),
)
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
        hidden = len(found) - len(table[1:])
        omitted = f" ({hidden} more ranks are much like the others)" if hidden else ""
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
    deadline = time.monotonic() + seconds
    answered = []
    for folder, request in requests.items():
        while request.name in folder.names() and not folder.verdict() and time.monotonic() < deadline:
            time.sleep(0.1)
        if request.name in folder.names():
            _print(f"job {folder.job} {'has ended' if folder.verdict() else 'does not answer'}")
        else:
            answered.append(folder)
    return answered


@subcommand("cancel a run, or some of its jobs", RUN, JOBS)
def do_cancel(options: argparse.Namespace) -> int:
    run = find.find(options.run)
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
    stopping = f"; {numbered('job', left)} still stopping" if left else ""
    _print(f"cancelled {numbered('job', live)} of {run}{stopping}")
    return 0


def _live_numbers(statuses: list[JobStatus]) -> list[int]:
    return [each.job.number for each in statuses if each.verdict is None]


@subcommand(
    "run the jobs that did not complete",
    RUN,
    JOBS,
    where,
    LAUNCHER_SETTINGS,
    switch("--current-code", help="today's code, not the snapshot"),
    switch("--detach"),
)
def do_resume(options: argparse.Namespace) -> int:
    from orchestrate.launch import entry

    run = options.run
    overrides = [*options.overrides, *launcher_overrides(options)]
    if run and "=" in run and not os.path.exists(run):
        overrides.insert(0, run)
        run = None
    entry.serve(ResumeRequest(run, options.backend, overrides, options.job, options.current_code, options.detach))
    return 0


@subcommand("bring a run home from its host", RUN, switch("--all", help="all its files, with the checkpoints"))
def do_fetch(options: argparse.Namespace) -> int:
    run = Run(options.run).fetch(all=options.all)
    _print(plain(shown(run.dir)))
    return 0


@subcommand(
    "check this machine (-l) or an allocation (-g)",
    where,
    LAUNCHER_SETTINGS,
    option("-cd", "--config-dir", metavar="DIR", help="add a folder of configs, for site=NAME"),
)
def do_doctor(options: argparse.Namespace) -> int:
    from orchestrate.cli.doctor.command import doctor

    return doctor(options)


@subcommand("write a small project to start from", option("folder", nargs="?", default=".", help="by default this one"))
def do_init(options: argparse.Namespace) -> int:
    folder = Path(options.folder)
    taken = [str(folder / name) for name in _FILES if os.path.lexists(folder / name)]
    if taken:
        raise Refused(f"there is already {' and '.join(taken)}, so nothing was written. Give `init` a new folder.")
    contents = {name: (_TEMPLATES / f"{os.path.basename(name)}.in").read_bytes() for name in _FILES}
    if not os.path.lexists(folder / ".gitignore"):
        contents[".gitignore"] = b"outputs/\n__pycache__/\n"
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("xb") as file:
            file.write(content)
    commands = list(_FIRST_COMMANDS)
    if not folder.samefile("."):
        commands.insert(0, plain(f"cd {shlex.quote(str(folder))}"))
    Screen().table("\n  ".join([f"wrote {', '.join(contents)}. Try:", *commands]), "out")
    return 0
