"""A *stage* is a launch that waits for other runs. This tells how it stands, and cancels it.

It has no jobs until it starts, and then they are recorded all at once. So it waits just while its run has none, and
can never start twice. Its waiter holds the run's lead, by whose heartbeat any host can tell that it lives.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from orchestrate import backends
from orchestrate.backends import control
from orchestrate.runs import elsewhere, files, ledger
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Stage, State
from orchestrate.util.errors import Refused
from orchestrate.util.words import numbered

_LEAVING_S = 10
_SHORTEST_PAUSE_S, _LONGEST_LOCAL_PAUSE_S = 0.2, 3


@dataclass(frozen=True)
class Standing:
    """This is how a stage stands that has not started."""

    stage: Stage
    state: State
    note: str


def unstarted(run: RunFolder) -> Stage | None:
    if not files.is_listed(run.stage_record) or run.job_numbers():
        return None
    return files.read(Stage, run.stage_record)


def standing(run: RunFolder) -> Standing | None:
    """Return None if the run is no stage, or has started."""
    if not unstarted(run):
        return None
    has_waiter = control.may_grow(run)
    if not (stage := unstarted(run)):  # A waiter that has just gone may have started it first.
        return None
    if home := elsewhere.home_of(run):
        return Standing(stage, *home.standing())
    if is_cancelled(run):
        return Standing(stage, State.CANCELLED, "it was cancelled while it waited. `resume` has it wait again")
    if stage.error:
        return Standing(stage, State.FAILED, f"it could not start: {stage.error}")
    if not has_waiter:
        return Standing(stage, State.STOPPED, "the process that waited to start it is gone. `resume` starts another")
    return Standing(stage, State.PENDING, replaced(run, stage) or obstacle(stage.awaited) or "it is starting")


def replaced(run: RunFolder, stage: Stage) -> str | None:
    """Say so if another run has taken the folder of one that the stage waits for."""
    for awaited in map(RunFolder, stage.awaited):
        with contextlib.suppress(Refused, OSError):  # The run may be moved back.
            created = awaited.read().created
            # A stage of an earlier release has no record, but cannot have meant a run that is younger than itself.
            if created != stage.created.get(str(awaited.path), min(created, run.read().created)):
                return f"the run that it waited for is gone, and another has taken {awaited}. Launch the stage anew"
    return None


def obstacle(awaited: Iterable[str]) -> str | None:
    """Say which of these runs has not completed, and why. Return None if all have."""
    for run in map(RunFolder, awaited):
        try:
            why = _why_incomplete(run)
        except (Refused, OSError) as problem:
            why = f"which cannot be read: {problem}"
        if why:
            return f"it waits for {run}, {why}"
    return None


def _why_incomplete(run: RunFolder) -> str | None:
    may_grow = control.may_grow(run)  # This comes first, or the last jobs could be added unseen.
    run.read()
    if earlier := standing(run):
        return f"which has not started: {earlier.note}"
    statuses, troubled = control.survey(run), defaultdict(list)
    for each in statuses:
        if not (each.state.is_done or each.state.live):
            troubled[each.state.value].append(each.job.number)
    if troubled:
        states = ", ".join(f"{numbered('job', numbers)} {state}" for state, numbers in troubled.items())
        return f"which has not completed ({states}). `resume` that run"
    if may_grow or any(each.state.live for each in statuses):
        return "which is still going"
    if not statuses:
        return "which has no jobs"
    if (search := run.search()) and sum(each.job.trial is not None for each in statuses) < search.trials:
        return "whose search has ended before its last trial. `resume` that run"
    return None


def has_ended(run: RunFolder) -> bool:
    """Return whether nothing more will happen in the run by itself, and some job has completed."""
    if control.may_grow(run):
        return False
    statuses = control.survey(run)
    return all(each.verdict for each in statuses) and any(each.state is State.COMPLETED for each in statuses)


def pause_s(stage: Stage, waited_s: float) -> float:
    """Return how long to leave the awaited runs alone: the longer they have taken, the less a moment matters."""
    longest = max(_LONGEST_LOCAL_PAUSE_S, backends.create(stage.request["backend"]).longest_pause_s)
    return min(_SHORTEST_PAUSE_S + waited_s / 10, longest)


def follow(run: RunFolder, say: Callable[[str], None]) -> bool:
    """Say why the run waits, for as long as it does. Return False if it has ended without starting."""
    began, said = time.monotonic(), ""
    while found := standing(run):
        if found.note != said:
            say(f"{run} {found.state.value}: {found.note}")
        if not found.state.live:
            return False
        said = found.note
        time.sleep(pause_s(found.stage, time.monotonic() - began))
    return True


def is_cancelled(run: RunFolder) -> bool:
    return files.is_listed(run.stage_cancel_request)


def cancel(run: RunFolder, numbers: Iterable[int] | None = None) -> bool:
    """Keep a stage from starting. Return False if it is none, or has started, so that its jobs are to be cancelled."""
    if not unstarted(run):
        return False
    if numbers is not None:
        raise Refused(f"{run} has not started, so it can only be cancelled whole. Name no job.")
    with ledger.lead(run):  # The waiter looks for the request within the turn in which it records the jobs.
        run.stage_cancel_request.touch()
        if not unstarted(run):
            return False
    deadline = time.monotonic() + _LEAVING_S
    while control.may_grow(run) and time.monotonic() < deadline:  # Until the waiter has left, `resume` is refused.
        time.sleep(0.1)
    return True
