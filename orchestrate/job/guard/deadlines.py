"""Runs in the guard: how long a rank, and what it leaves behind, may still run."""

import math
import time
from enum import Enum, auto

from orchestrate.job.guard.descendants import Usage
from orchestrate.runs.records import Stop

IDLE_THREADS_S = 10  # A failed rank's threads and exit handlers may be idle for this long.
IDLE_PROCESSES_S = 3  # The processes that a program has left behind may be idle for this long.
_CHECK_EVERY_S = 0.5
_QUIET_S = 5


class ExitTimeout:
    """A wait that lasts while some process works, as one does that finishes a file, but at most for `longest_s`."""

    def __init__(self, idle_s: float, longest_s: float) -> None:
        now = time.monotonic()
        self._idle_s = idle_s
        self._usage = Usage()
        self._worked_at = now
        self._checked_at = now
        self._deadline = now + longest_s
        self._mention_at = now + _QUIET_S

    def should_be_mentioned(self) -> bool:
        """Return true once, when the wait has become long enough for the user to wonder."""
        if time.monotonic() < self._mention_at:
            return False
        self._mention_at = math.inf
        return True

    def has_run_out(self) -> bool:
        now = time.monotonic()
        if now >= self._checked_at + _CHECK_EVERY_S:
            self._checked_at = now
            if any(self._usage.measure({})):
                self._worked_at = now
        return now >= min(self._deadline, self._worked_at + self._idle_s)


class Phase(Enum):
    """A rank only moves down this list."""

    RUNNING = auto()  # No time is set for a kill.
    STOPPING = auto()  # The rank has been asked to stop, and has its grace to save.
    OVERDUE = auto()  # The rank is to be killed now.
    KILLED = auto()


class Deadline:
    """When the guard kills its rank, if ever."""

    def __init__(self, grace_s: float) -> None:
        self._grace_s = grace_s
        self._was_killed = False
        self.at = math.inf
        self.stop: Stop | None = None
        self.exit_timeout: ExitTimeout | None = None  # The attempt has failed, and Python is ending this rank.

    @property
    def phase(self) -> Phase:
        if self._was_killed:
            return Phase.KILLED
        if self.at == math.inf:
            return Phase.RUNNING
        if time.monotonic() < self.at:
            return Phase.STOPPING
        return Phase.OVERDUE

    def begin_grace(self, reason: Stop) -> None:
        self.stop = reason
        self.at = min(self.at, time.monotonic() + self._grace_s)

    def allow_exit(self) -> None:
        if self.exit_timeout is None:
            self.exit_timeout = ExitTimeout(IDLE_THREADS_S, self._grace_s)

    def expire(self) -> None:
        self.at = 0

    def note_kill(self) -> None:
        self._was_killed = True
