"""Runs in the guard: how long it waits for what is left when the program has ended."""

import math
import time

from orchestrate.job.guard.family import Usage

FOR_THREADS_S = 10  # A failed rank's threads and exit handlers may be idle for this long,
FOR_PROCESSES_S = 3  # and the processes that a program has left behind for this long.
_LOOK_EVERY_S = 0.5
_QUIET_S = 5


class Patience:
    """It lasts while some process works, as one does that finishes a file, but no longer than `longest_s` in all."""

    def __init__(self, idle_s: float, longest_s: float) -> None:
        self._idle_s, self._usage = idle_s, Usage()
        self._worked = self._looked = now = time.monotonic()
        self._deadline, self._mention_at = now + longest_s, now + _QUIET_S

    def is_worth_a_word(self) -> bool:
        """Return true once, when the wait has become long enough for the user to wonder."""
        if time.monotonic() < self._mention_at:
            return False
        self._mention_at = math.inf
        return True

    def has_run_out(self) -> bool:
        now = time.monotonic()
        if now >= self._looked + _LOOK_EVERY_S:
            self._looked = now
            if any(self._usage.look({})):
                self._worked = now
        return now >= min(self._deadline, self._worked + self._idle_s)
