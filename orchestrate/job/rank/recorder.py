"""Runs in the rank: writes down how its program ended."""

import json
import os
import reprlib
import time
from dataclasses import replace
from typing import Any

from orchestrate.job import rank_state
from orchestrate.job.rank import debugger, stop_signal
from orchestrate.runs import files
from orchestrate.runs.folder import AttemptFolder
from orchestrate.runs.records import Outcome
from orchestrate.util import caveats, environment, processes, procfs, stacks, system


class Recorder:
    """A failure is written at once: peers fail within moments of us, and the first on record is blamed.

    A success is written only by `conclude`, because the program's threads may still have work to do.
    """

    def __init__(self, folder: AttemptFolder, number: int, guard: int, post_mortem: bool = False) -> None:
        self._post_mortem = post_mortem
        self._folder = folder
        self._number = number
        self._guard = guard
        self._pid = os.getpid()
        self._outcome: Outcome | None = None

    @property
    def is_in_rank(self) -> bool:
        """A child that the program has forked may run to the program's end too."""
        return os.getpid() == self._pid

    def note(self, result: Any = None, error: BaseException | None = None) -> None:
        """Take note of an end of the program. The first one counts, unless it is a success and this one is not."""
        if not self.is_in_rank or (self._outcome and self._outcome.is_failure):
            return
        if error and self._post_mortem:  # The failure goes on record only afterwards, as that ends the job.
            debugger.post_mortem(error)
        outcome = _describe(error) if error else Outcome(time.time(), result=self._as_json(result))
        if outcome.is_failure:
            self._outcome = outcome
            files.append(self._folder.log(self._number, "traceback"), outcome.traceback)
            self._write(outcome)
            processes.send(self._guard, system.RANK_HAS_FAILED)
        elif self._outcome is None:
            self._outcome = outcome

    def conclude(self) -> None:
        """Call this once Python has joined the program's threads."""
        if not self.is_in_rank:
            return
        try:
            rank_state.finish_background_saves()
        except Exception as failure:  # A save in the background has failed, so the job has.
            self.note(error=failure)
        if self._outcome:
            self._write(self._outcome)

    def _as_json(self, result: Any) -> Any:
        try:
            return json.loads(json.dumps(result, allow_nan=False, default=lambda value: value.item()))
        except (TypeError, ValueError, AttributeError, RuntimeError):
            if self._number == 0:
                caveats.add(f"its result, {reprlib.repr(result)}, cannot be stored as JSON, and shows as null")
            return None

    def _write(self, outcome: Outcome) -> None:
        outcome = replace(
            outcome,
            asks_to_stop=_only_should_stop_has_heard(),
            told_to_stop=stop_signal.was_notified(),
            warnings=caveats.so_far(),
            used_cuda=procfs.has_opened_a_gpu(),
            handled=stop_signal.ever_handled(),
            job_key=os.environ.get(environment.JOB_KEY, ""),
        )
        files.try_write(self._folder.of_rank(self._number, "outcome"), outcome)


def _only_should_stop_has_heard() -> bool:
    """Return whether the answers of `should_stop()` tell if a signal has cut the work short.

    They do not if a handler of the program's own may have ended it, or has kept the signal from ours.
    """
    return stop_signal.is_watched() and stop_signal.has_arrived() and not stop_signal.user_has_had_one()


def exit_status(error: BaseException | None) -> int:
    """Return the status with which Python ends after this exception, or after none."""
    if not isinstance(error, SystemExit):
        return int(error is not None)
    return error.code & 255 if isinstance(error.code, int) else int(error.code is not None)


def _describe(error: BaseException) -> Outcome:
    when = time.time()
    if isinstance(error, SystemExit):
        return Outcome(when, traceback=stacks.render_exception(error), exit_code=exit_status(error))
    error = stacks.unwrapped(error)
    return Outcome(when, stacks.message_of(error), stacks.render_exception(error))
