"""Runs in the guard: tells whether a program that seems to have finished may have obeyed a scheduler's signal instead.

Without cgroups, Slurm signals a task's processes one after another, and a rank before its guard. A handler that saves
and exits can be done before the guard hears anything. Only a program that has a handler can end in that way.
"""

import math
import signal
import time

from orchestrate.runs.records import Outcome
from orchestrate.util import system

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_LOOK_S = 1
_DOUBT_S = 5  # A signal that reaches the guard later than this after the program's end has not caused that.


class Doubt:
    def __init__(self, pid: int, is_scheduled: bool) -> None:
        """Without a scheduler, each signal comes through the guard, and there is never a doubt."""
        self._pid, self._is_scheduled = pid, is_scheduled
        self.next_look = time.monotonic() + _LOOK_S if is_scheduled else math.inf
        self._has_had_handler = False
        self._heard_at: list[float] = []

    def look(self) -> None:
        """A program may put the old handler back as it leaves, so its last moment does not tell enough."""
        if time.monotonic() >= self.next_look:
            self._has_had_handler = any(system.catches(self._pid, signum) for signum in _SIGNALS)
            self.next_look = math.inf if self._has_had_handler else time.monotonic() + _LOOK_S

    def note_signal(self) -> None:
        self._heard_at.append(time.time())

    def applies(self, code: int, outcome: Outcome | None) -> bool:
        """One that calls `should_stop()` says itself whether it was told to."""
        if not self._is_scheduled:
            return False
        if outcome is None:
            return code >= 0
        return not outcome.asks_to_stop and (outcome.has_handler or self._has_had_handler)

    def is_confirmed(self, ended: float) -> bool:
        return any(ended <= heard < ended + _DOUBT_S for heard in self._heard_at)

    def is_open(self, ended: float) -> bool:
        return time.time() < ended + _DOUBT_S
