"""The second and third steps of every launch and resume: submit a plan, and follow it to its end."""

import shlex
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrate.backends import control
from orchestrate.backends.protocol import Backend, Submission
from orchestrate.console import endings, report, tables
from orchestrate.console.follow import Follower
from orchestrate.console.screen import Screen
from orchestrate.runs import files, ledger, links
from orchestrate.runs.folder import RunFolder, relocate
from orchestrate.runs.leads import Lead
from orchestrate.runs.records import Job, State, Verdict
from orchestrate.study import notifying
from orchestrate.util import interrupts, system
from orchestrate.util.words import command_name

INTERRUPTED = 130
# It is called in each round. Its last argument tells, at any moment, whether the run is stopping.
Steering = Callable[[Follower, Screen, Callable[[], bool]], None]


@dataclass(frozen=True)
class Plan:
    """Jobs that have been checked, in a folder that has been claimed."""

    run: RunFolder
    backend: Backend
    jobs: list[Job]
    is_sweep: bool
    detach: bool = False
    is_whole: bool = True  # It is not one batch of a sweeper's.
    has_todays_code: bool = True  # The snapshot, if there is one, has just been taken.
    shows_output: bool = True
    is_from_api: bool = False


def see_through(plan: Plan, submission: Submission) -> dict[int, Verdict]:
    """Follow the jobs and return their verdicts, unless they are to be detached."""
    if not plan.detach:
        return follow(plan, submission)
    submission.detach()
    if not plan.is_from_api:
        _say_how_to_return(plan.run, Screen())
    return {}


def all_completed(verdicts: dict[int, Verdict]) -> bool:
    """A job that has moved to another host is that host's command's to judge."""
    return all(verdict.state.is_done or verdict.has_moved for verdict in verdicts.values())


def submit(plan: Plan, turn: Lead) -> Submission:
    """Record the jobs, which ends the turn, and hand them to the backend."""
    interrupts.raise_if_noted()
    package = system.PACKAGE
    if plan.jobs[0].use_snapshot and not (plan.has_todays_code and plan.backend.runs_on_this_machine):
        package = Path(relocate(str(package), plan.run.launch(max(job.launch for job in plan.jobs)).copies()))
    with turn:
        jobs = ledger.submit(turn, plan.backend.own(plan.run, plan.jobs, package))
    links.make(plan.run, jobs)
    notifying.start(plan.run, jobs)
    submission = plan.backend.submit(plan.run, jobs, package)
    if submission.note:
        Screen().say(submission.note)
    return submission


def follow(plan: Plan, submission: Submission, steer: Steering | None = None) -> dict[int, Verdict]:
    """Stream the jobs' output, and say how they ended. Exit if interrupted."""
    screen, stops = Screen(), _Stops(submission)
    ranks = plan.jobs[0].settings.console_ranks if plan.shows_output else []
    follower = Follower(
        plan.run, plan.jobs if steer else submission.jobs, screen, plan.is_sweep, ranks, look=control.reconcile
    )

    def each_round() -> None:
        submission.tend()
        if steer:
            steer(follower, screen, lambda: stops.count > 0)
        if stops.count and not stops.is_announced:
            stops.is_announced = True
            screen.say("stopping: a program that saves has its grace. Ctrl-C again ends it at once.")

    try:
        with interrupts.handled_by(stops.pass_on):
            interrupts.raise_if_noted()
            follower.follow(each_round, plan.backend.runs_on_this_machine, is_steered=bool(steer))
    except KeyboardInterrupt:
        if steer:
            screen.say(f"No more trials start. To go on with the search: {_command_for('resume', plan.run)}")
        if not submission.ends_with_command:
            _say_how_to_return(plan.run, screen)
        raise SystemExit(INTERRUPTED) from None
    if trouble := submission.trouble():
        screen.say(trouble, alarm=True)
    links.remove_if_finished(plan.run)
    _conclude(replace(plan, jobs=list(follower.jobs.values())), follower.verdicts, screen)
    if plan.is_whole and any(job.settings.notify for job in plan.jobs):
        notifying.catch_up(plan.run)
        if problems := files.tail(plan.run.notify_log):
            screen.say(problems, alarm=True)
    if stops.count:
        raise SystemExit(INTERRUPTED)
    return follower.verdicts


def _conclude(plan: Plan, verdicts: dict[int, Verdict], screen: Screen) -> None:
    if plan.is_sweep and plan.is_whole:
        rows: list[report.Row] = [
            row | {"failure": None, "note": None, "warnings": []} for row in report.rows(plan.run)
        ]
        screen.table(tables.results(rows, sys.stderr))
    for text, failed in endings.summary(plan.run, plan.jobs, verdicts, plan.is_sweep):
        screen.say(text, alarm=failed)
    if not plan.is_whole:
        return
    has_stopped = any(verdict.state is State.STOPPED for verdict in verdicts.values())
    if has_stopped or (plan.is_sweep and not all_completed(verdicts)):
        screen.say(f"To run what did not complete: {_command_for('resume', plan.run)}")
    elif plan.is_sweep:
        screen.say(f"Run folder: {plan.run}")


def _say_how_to_return(run: RunFolder, screen: Screen) -> None:
    follow_it, cancel_it = _command_for("logs -f", run), _command_for("cancel", run)
    screen.say(f"The run goes on.\n  follow it: {follow_it}\n  cancel it: {cancel_it}")


def _command_for(verb: str, run: RunFolder) -> str:
    return f"{command_name()} {verb} {shlex.quote(str(run))}"


class _Stops:
    """It counts the stop signals that the command receives, and passes them on."""

    def __init__(self, submission: Submission) -> None:
        self.count, self.is_announced = 0, False
        self._submission = submission

    def pass_on(self, signum: int, _: object) -> None:
        """The handler itself tells the backend, so that a blocked terminal cannot hold a stop up."""
        self.count += 1
        if not self._submission.ends_with_command or self.count > 2:
            raise KeyboardInterrupt
        is_second_ctrl_c = self.count > 1 and signum == signal.SIGINT
        self._submission.signal(signal.SIGQUIT if is_second_ctrl_c else signum)
