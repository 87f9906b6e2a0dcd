"""Runs in the guard: tells whether a program that seems to have finished may have obeyed a scheduler's signal instead.

Without cgroups, Slurm signals a task's processes one after another, and a rank before its guard. A handler that saves
and exits can be done before the guard hears anything, and so can a program whose child the signal has ended.
"""

import signal
import time

from orchestrate.runs.records import Outcome

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_LATEST_S = 5  # A signal that reaches the guard later than this after the program's end has not caused that.


class LateSignals:
    def __init__(self, is_scheduled: bool) -> None:
        """Without a scheduler, each signal comes through the guard, and none is ever late."""
        self._is_scheduled = is_scheduled
        self._heard: list[tuple[float, int]] = []

    def note(self, received: set[int]) -> None:
        self._heard += [(time.time(), signum) for signum in received.intersection(_SIGNALS)]

    def handled(self, code: int, outcome: Outcome | None) -> set[int]:
        """Return the signals for which the program may have had a handler."""
        if not self._may_have_obeyed(code, outcome):
            return set()
        return set(outcome.handled if outcome else _SIGNALS)

    def explain_end(self, code: int, outcome: Outcome | None, ended: float) -> bool:
        """Return whether a signal that could have ended the program has reached the guard just after that."""
        late = {signum for heard, signum in self._heard if ended <= heard < ended + _LATEST_S}
        return self._may_have_obeyed(code, outcome) and bool(late & {signal.SIGTERM, *self.handled(code, outcome)})

    def may_yet_come(self, code: int, outcome: Outcome | None, ended: float) -> bool:
        """Return whether the supervisor must ask the scheduler if it is ending the job."""
        return self._may_have_obeyed(code, outcome) and time.time() < ended + _LATEST_S

    def _may_have_obeyed(self, code: int, outcome: Outcome | None) -> bool:
        """A program that has heard of the stop through `should_stop()` says itself whether it has finished."""
        return self._is_scheduled and code >= 0 and not (outcome and outcome.asks_to_stop)
