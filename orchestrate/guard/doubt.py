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
        self._handled: set[int] = set()
        self._heard: list[tuple[float, int]] = []

    def look(self) -> None:
        """A program may put the old handler back as it leaves, so its last moment does not tell enough."""
        if time.monotonic() >= self.next_look:
            self._handled |= {signum for signum in _SIGNALS if system.catches(self._pid, signum)}
            self.next_look = time.monotonic() + _LOOK_S

    def note(self, received: set[int]) -> None:
        self._heard += [(time.time(), signum) for signum in received.intersection(_SIGNALS)]

    def signals(self, code: int, outcome: Outcome | None) -> set[int]:
        """Return those that the program could have obeyed. One that calls `should_stop()` says so itself."""
        if not self._is_scheduled or code < 0 or (outcome and outcome.asks_to_stop):
            return set()
        return self._handled.union(outcome.handled if outcome else _SIGNALS)

    def heard_soon_after(self, ended: float) -> set[int]:
        return {signum for heard, signum in self._heard if ended <= heard < ended + _DOUBT_S}

    def is_open(self, ended: float) -> bool:
        return time.time() < ended + _DOUBT_S
