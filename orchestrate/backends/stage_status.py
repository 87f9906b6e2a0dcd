"""A *stage* is a launch that waits for other runs. This module tells its state.

It has no jobs until it starts, and then they are recorded all at once. So it waits just while its run has none, and
can never start twice. The process that waits holds the run's sweep lock, so any host can tell that it lives.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from orchestrate import optional
from orchestrate.backends import control
from orchestrate.runs import upgrade
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Stage, State
from orchestrate.util.clock import Backoff
from orchestrate.util.errors import Refused
from orchestrate.util.words import numbered

_SHORTEST_PAUSE_S = 0.2
_LONGEST_LOCAL_PAUSE_S = 3


@dataclass(frozen=True)
class StageStatus:
    """The state of a stage that has not started."""

    stage: Stage
    state: State
    note: str


def of(run: RunFolder) -> StageStatus | None:
    """Return None if the run is no stage, or has started."""
    if not run.waiting_stage():
        return None
    is_waiting = control.may_grow(run)
    if not (stage := run.waiting_stage()):  # A driver that has just gone may have started it first.
        return None
    if run.is_copy():
        return StageStatus(stage, *optional.remote.stage_state(run))
    if run.takes_no_more_jobs():
        return StageStatus(stage, State.CANCELLED, "it was cancelled while it waited. `resume` makes it wait again")
    if stage.error:
        return StageStatus(stage, State.FAILED, f"it could not start: {stage.error}")
    if not is_waiting:
        return StageStatus(stage, State.STOPPED, "the process that waited to start it is gone. `resume` starts another")
    return StageStatus(stage, State.PENDING, replaced(run, stage) or obstacle(stage.awaited) or "it is starting")


def replaced(run: RunFolder, stage: Stage) -> str | None:
    """Say so if another run has taken the folder of one that the stage waits for."""
    for awaited in map(RunFolder, stage.awaited):
        with contextlib.suppress(Refused, OSError):  # The run may be moved back.
            if awaited.read().created != upgrade.awaited_run_created(stage, run, awaited):
                return f"the run that it waited for is gone, and another has taken {awaited}. Launch the stage again"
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
    may_grow = control.may_grow(run)  # Asked first, or the last jobs could be added unseen.
    run.read()
    if earlier := of(run):
        return f"which has not started: {earlier.note}"
    statuses = control.survey(run)
    troubled = defaultdict(list)
    for each in statuses:
        if not (each.state.is_done or each.state.live):
            troubled[each.state.value].append(each.job.number)
    if troubled:
        states = ", ".join(f"{numbered('job', numbers)} {state}" for state, numbers in troubled.items())
        return f"which has not completed ({states}). `resume` that run"
    if may_grow or any(each.state.live for each in statuses) or control.is_ending_a_sweep(run):
        return "which is still running"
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


def backoff_for(stage: Stage) -> Backoff:
    """Return the pauses between two readings of the awaited runs."""
    return Backoff(max(_LONGEST_LOCAL_PAUSE_S, control.longest_pause_s([stage.request["backend"]])), _SHORTEST_PAUSE_S)


def follow(run: RunFolder, say: Callable[[str], None], limit_s: float = math.inf) -> bool:
    """Say why the run waits, for as long as it does. Return whether it has started within the limit."""
    said = ""
    backoff = None
    while found := of(run):
        if found.note != said:
            say(f"{run} {found.state.value}: {found.note}")
        if not found.state.live:
            return False
        said = found.note
        backoff = backoff or backoff_for(found.stage)
        if backoff.waited_s() >= limit_s:
            return False
        backoff.sleep(at_most_s=limit_s - backoff.waited_s())
    return True
