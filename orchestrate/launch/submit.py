"""The last steps of every launch and resume: submit a batch of jobs, and follow it to its end or detach."""

import contextlib
import shlex
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

from orchestrate.backends import control
from orchestrate.backends.protocol import Backend, Submission
from orchestrate.console import endings, report, tables
from orchestrate.console.follow import Follower
from orchestrate.console.screen import Screen
from orchestrate.launch import drivers, own_copy
from orchestrate.launch.attached_debugger import AttachedDebugger
from orchestrate.runs import heartbeats, ledger, status, upgrade
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.locks import Lock
from orchestrate.runs.records import Job, State, Verdict
from orchestrate.util import interrupts, system
from orchestrate.util.words import command_name

INTERRUPTED = 130
# A search's part in each round. The last argument returns, at any moment, whether the run is stopping.
Steering = Callable[[Follower, Screen, Callable[[], bool]], None]


@dataclass(frozen=True)
class Batch:
    """Jobs that have been checked, in a folder that has been claimed."""

    run: RunFolder
    backend: Backend
    jobs: list[Job]
    is_sweep: bool
    is_whole: bool = True  # False for one of a sweeper's many batches.
    shows_output: bool = True
    is_debugged: bool = False


def all_completed(verdicts: dict[int, Verdict]) -> bool:
    """A job that has moved to another host is that host's command's to judge."""
    return all(verdict.state.is_done or verdict.has_moved for verdict in verdicts.values())


def submit(batch: Batch, lock: Lock) -> Submission:
    """Record the jobs, which releases the lock, and hand them to the backend. Start a driver if they need one."""
    interrupts.raise_if_noted()
    run = batch.run
    backend = batch.backend
    with lock, contextlib.ExitStack() as until_submitted:
        package = system.PACKAGE if _needs_no_copy(batch) else own_copy.make(run)
        if drivers.this_process:
            drivers.this_process.attach(run, package)
        else:
            until_submitted.enter_context(heartbeats.while_submitting(run))
        jobs = ledger.submit(lock, backend.own(run, batch.jobs, package))
        lock.release()
        upgrade.make_data_links(run, jobs)
        if any(job.settings.notify for job in jobs) or run.due_sweep_ends():
            drivers.start(run, package)
        submission = backend.submit(run, jobs, package)
        if submission.unsubmitted:
            owner = drivers.start(run, package).id
            ledger.note_handle(run, [replace(job, owner=owner) for job in submission.unsubmitted])
    if driver := drivers.of(run):
        driver.wake()
    if submission.note:
        Screen().say(submission.note)
    return submission


def _needs_no_copy(batch: Batch) -> bool:
    """A lone local job that starts at once uses the installed package, as any Python program would."""
    job = batch.jobs[0]
    may_start_later = batch.run.launch(job.launch).program().snapshot or batch.is_sweep or job.settings.notify
    return batch.backend.runs_on_this_machine and not may_start_later


def detach(batch: Batch, submission: Submission) -> None:
    submission.detach()
    if driver := drivers.of(batch.run):
        driver.let_go()
    if not submission.jobs[0].is_hold:
        _say_how_to_return(batch.run, Screen())


def follow(batch: Batch, submission: Submission, steer: Steering | None = None) -> dict[int, Verdict]:
    """Stream the jobs' output, and say how they ended. Exit if interrupted."""
    screen = Screen()
    stops = _Stops(submission)
    driver = drivers.of(batch.run)
    ranks = batch.jobs[0].settings.console_ranks if batch.shows_output else []
    services: list[str] | None = None if batch.shows_output else []
    jobs = batch.jobs if steer else submission.jobs
    follower = Follower(batch.run, jobs, screen, batch.is_sweep, ranks, survey=control.reconcile, services=services)

    debugger = AttachedDebugger(batch.run, follower, screen, batch.is_debugged)

    def each_round() -> None:
        if not stops.count:
            debugger.check()
        submission.tend()
        if driver:
            driver.tend()
        if steer:
            steer(follower, screen, lambda: stops.count > 0)
        if stops.count and not stops.is_announced:
            stops.is_announced = True
            screen.say("stopping: a program that saves a checkpoint gets time to do so. Ctrl-C again ends it at once.")

    try:
        with interrupts.handled_by(stops.pass_on):
            interrupts.raise_if_noted()
            follower.follow(each_round, batch.backend.runs_on_this_machine, is_steered=bool(steer))
    except KeyboardInterrupt:
        if steer:
            screen.say(f"No more trials start. To resume the search: {_command_for('resume', batch.run)}")
        if not submission.ends_with_command:
            _say_how_to_return(batch.run, screen)
        raise SystemExit(INTERRUPTED) from None
    if trouble := submission.trouble():
        screen.say(trouble, alarm=True)
    upgrade.remove_data_links(batch.run, status.is_finished)
    _conclude(replace(batch, jobs=list(follower.jobs.values())), follower.verdicts, screen)
    if driver and batch.is_whole:
        driver.catch_up()
        driver.let_go()
        for warning in report.driver_warnings(batch.run):
            screen.say(warning, alarm=True)
    if stops.count:
        raise SystemExit(INTERRUPTED)
    return follower.verdicts


def _conclude(batch: Batch, verdicts: dict[int, Verdict], screen: Screen) -> None:
    if batch.is_sweep and batch.is_whole:
        rows: list[report.Row] = [
            row | {"failure": None, "note": None, "warnings": []} for row in report.rows(batch.run)
        ]
        screen.table(tables.results(rows, sys.stderr))
    for text, failed in endings.summary(batch.run, batch.jobs, verdicts, batch.is_sweep):
        screen.say(text, alarm=failed)
    if not batch.is_whole:
        return
    has_stopped = any(verdict.state is State.STOPPED for verdict in verdicts.values())
    if has_stopped or (batch.is_sweep and not all_completed(verdicts)):
        screen.say(f"To run what did not complete: {_command_for('resume', batch.run)}")
    elif batch.is_sweep:
        screen.say(f"Run folder: {batch.run}")


def _say_how_to_return(run: RunFolder, screen: Screen) -> None:
    screen.advise(next_commands(run))


def next_commands(run: RunFolder) -> str:
    purposes = {"watch it": "watch", "follow it": "logs -f", "cancel it": "cancel"}
    lines = [f"  {purpose + ':':11}{_command_for(subcommand, run)}" for purpose, subcommand in purposes.items()]
    return "\n".join(["The run continues in the background.", *lines])


def _command_for(subcommand: str, run: RunFolder) -> str:
    return f"{command_name()} {subcommand} {shlex.quote(str(run))}"


class _Stops:
    """Counts the stop signals that the command receives, and passes them on."""

    def __init__(self, submission: Submission) -> None:
        self.count = 0
        self.is_announced = False
        self._submission = submission

    def pass_on(self, signum: int, _: object) -> None:
        """The handler itself tells the backend, so that a blocked terminal cannot hold a stop up."""
        self.count += 1
        if not self._submission.ends_with_command or self.count > 2:
            raise KeyboardInterrupt
        is_second_ctrl_c = self.count > 1 and signum == signal.SIGINT
        self._submission.signal(signal.SIGQUIT if is_second_ctrl_c else signum)
