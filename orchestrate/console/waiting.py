"""Waits until a run has ended, a time is up, or a job has failed or stalled. Nothing here writes."""

import math
from collections.abc import Callable, Collection
from enum import Enum

from orchestrate.backends import control, stage_status
from orchestrate.console.tracking import Tracker
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State
from orchestrate.util.clock import Backoff
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean

_LONGEST_PAUSE_S = 0.5
_LONGEST_REMOTE_PAUSE_S = 2  # A cluster's records are on a file server.
_RUNNING_JOBS_A_ROUND = 100
_JOBS_SURVEYED_PER_S = 200


class Event(str, Enum):
    """What has ended a wait."""

    ENDED = "ended"
    TIMEOUT = "timeout"
    FAILED = "failed"
    STALLED = "stalled"


def events(words: Collection[str]) -> set[Event]:
    """Return the events that these words of `--until` name."""
    known = [Event.FAILED.value, Event.STALLED.value]
    for word in words:
        if word not in known:
            raise Refused(f"cannot wait until {word!r}.{did_you_mean(word, known)} Give failed, stalled or both.")
    return set(map(Event, words))


def wait(run: RunFolder, timeout: float | None, until: Collection[Event], say: Callable[[str], None]) -> Event:
    """An event counts even if it came before the wait began. `say` is told why a stage waits."""
    if timeout is not None and not timeout >= 0:
        raise Refused(f"the timeout is {timeout:g}. Give a number of seconds from 0.")
    limit_s = math.inf if timeout is None else timeout
    pauses = Backoff(_LONGEST_PAUSE_S)
    if not stage_status.follow(run, say, limit_s):
        found = stage_status.of(run)
        if found:
            return Event.TIMEOUT if found.state.live else Event.ENDED
    tracker = Tracker(run)
    surveys = Backoff(longest_s=0)
    while True:
        is_last_round = pauses.waited_s() >= limit_s
        may_grow = control.may_grow(run)  # Asked first, or the last jobs could be added unseen.
        if run.is_gone():
            raise Refused(f"the run folder {run} was moved or deleted.")
        tracker.read_changes(len(tracker.statuses) if is_last_round else _RUNNING_JOBS_A_ROUND)
        if surveys.is_due() or is_last_round:
            tracker.take(tracker.ask_backends())
            surveys.note_poll()
        live = tracker.live
        if Event.FAILED in until and any(each.state is State.FAILED for each in tracker.statuses.values()):
            return Event.FAILED
        if Event.STALLED in until and tracker.stalled:
            return Event.STALLED
        if not (live or may_grow or control.is_ending_a_sweep(run)):
            return Event.ENDED
        if is_last_round:
            return Event.TIMEOUT
        backends_pause_s = control.longest_pause_s(each.job.backend for each in live)
        surveys.longest_s = max(backends_pause_s, len(live) / _JOBS_SURVEYED_PER_S)
        pauses.longest_s = _LONGEST_REMOTE_PAUSE_S if backends_pause_s else _LONGEST_PAUSE_S
        pauses.sleep(at_most_s=limit_s - pauses.waited_s())
