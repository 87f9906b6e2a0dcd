"""Runs in the supervisor: whether an attempt is being ended, why, and how long its guards have left."""

import math
import signal
from enum import Enum, auto

from orchestrate.job.supervisor.allocation import KILL_NOW, Allocation
from orchestrate.job.supervisor.guards import Guards
from orchestrate.runs import files
from orchestrate.runs.folder import AttemptFolder
from orchestrate.runs.records import Stop
from orchestrate.runs.verdicts import Diagnosis
from orchestrate.util.clock import Clock

_STOP_SIGNALS = {signal.SIGINT: Stop.INTERRUPT, signal.SIGTERM: Stop.TERMINATE, signal.SIGHUP: Stop.TERMINATE}
SIGNALS = (KILL_NOW, signal.SIGUSR1, signal.SIGUSR2, *_STOP_SIGNALS)
_ANSWER_S = 3  # A guard has this long to report, once its rank's time is up.


class Phase(Enum):
    """An attempt only moves down this list, and may skip any step."""

    RUNNING = auto()
    STOPPING = auto()  # The ranks have been asked to stop, and have their grace to save.
    ABORTING = auto()  # Programs that still run are killed. A rank whose program has ended may finish its exit.
    KILLING = auto()  # No rank is waited for.


class Ending:
    def __init__(
        self, folder: AttemptFolder, guards: Guards, allocation: Allocation, grace_s: float, clock: Clock
    ) -> None:
        self._folder = folder
        self._guards = guards
        self._allocation = allocation
        self._grace_s = grace_s
        self._clock = clock
        self._stopped_at = math.inf
        self._aborted_at = math.inf
        self._warn_at = math.inf  # When to ask the scheduler whether its warning of the time limit is due.
        self.hang: Diagnosis | None = None
        self.was_signalled = False  # The supervisor itself got a signal to stop.

    @property
    def phase(self) -> Phase:
        instruction = self._guards.instruction
        if instruction.kill:
            return Phase.KILLING
        if instruction.abort:
            return Phase.ABORTING
        if instruction.stop:
            return Phase.STOPPING
        return Phase.RUNNING

    @property
    def reason(self) -> Stop | None:
        """Return why the ranks were asked to stop. An attempt that was aborted first never gets a reason."""
        return self._guards.instruction.stop

    @property
    def is_aborted(self) -> bool:
        return self.phase in (Phase.ABORTING, Phase.KILLING)

    def stop(self, reason: Stop) -> None:
        if self.phase is Phase.RUNNING:
            self._stopped_at = self._clock.now()
            self._guards.instruct(stop=reason)
            files.try_write(self._folder.stop_record, reason.value.encode())
        elif self.is_aborted and reason in (Stop.INTERRUPT, Stop.CANCEL):  # Nobody wants to wait for its threads.
            self.kill()

    def abort(self) -> None:
        self._note_abort()
        self._guards.instruct(abort=True)

    def abort_for(self, hang: Diagnosis) -> None:
        self.hang = hang
        self.abort()

    def kill(self) -> None:
        self._note_abort()
        self._guards.instruct(abort=True, kill=True)

    def _note_abort(self) -> None:
        if self.is_aborted:
            return
        self._aborted_at = self._clock.now()
        if any(end.lost for end in self._guards.ends):
            self.hang = None  # A rank was lost while we diagnosed the hang, and so explains that.

    def heed(self, received: set[int]) -> None:
        """Act on the supervisor's own signals, and on a stop that has reached a guard."""
        for signum, reason in _STOP_SIGNALS.items():
            if signum in received:
                self.was_signalled = True
                self.stop(reason)
        if self._guards.stop:
            self.stop(self._guards.stop)
        if KILL_NOW in received:
            self.stop(Stop.INTERRUPT)
            self.kill()
        if signal.SIGUSR1 in received and self._allocation.sends_warnings:
            self._guards.warn(signal.SIGUSR1)
        if signal.SIGUSR2 in received and self._allocation.sends_warnings:
            self._warn_at = self._clock.now()
        elif signal.SIGUSR2 in received:
            self.stop(Stop.TIMEOUT)

    def check_time_limit(self, elapsed_s: float) -> None:
        if elapsed_s >= (self._allocation.time_limit_s or math.inf):
            self.stop(Stop.TIMEOUT)
        if self._clock.now() < self._warn_at:
            return
        delay_s = self._allocation.warning_delay_s()  # The limit may have been raised meanwhile.
        if delay_s:
            self._warn_at = self._clock.now() + delay_s
        else:
            self._warn_at = math.inf
            self._guards.warn(signal.SIGUSR2)

    def has_time_left(self) -> bool:
        """Return whether the guards that have yet to end may still be waited for."""
        after_stop = self._stopped_at + self._grace_s
        after_abort = self._aborted_at
        if self.phase is not Phase.KILLING and self._guards.is_one_exiting():
            after_abort += self._grace_s
        return self._clock.now() < min(after_stop, after_abort) + _ANSWER_S
