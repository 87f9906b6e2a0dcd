"""Runs in the supervisor: notices that no rank makes progress, and saves the stacks."""

import time
from collections.abc import Mapping

from orchestrate.job.messages import Sample
from orchestrate.runs import files
from orchestrate.runs.folder import AttemptFolder
from orchestrate.runs.settings import Settings
from orchestrate.util.clock import Clock

_LONGEST_STEP_S = 1.0
_PULSES_BETWEEN_LOOKS = 2


class StallWatch:
    """It counts the time that we watched without seeing a change. Time spent suspended or blocked does not count."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._settings, self._clock = settings, clock
        self._checked = self._clock.now()
        self._advances = self._work = 0
        self._still_s = self._idle_s = 0.0
        self._has_reported = self._was_hopeless = False

    def tick(self, advances: int, signs_of_work: int, waited_s: float) -> tuple[bool, bool]:
        """Take the counts so far, and the longest that a rank has waited. Return whether to report, and to end."""
        step, self._checked = min(self._clock.now() - self._checked, _LONGEST_STEP_S), self._clock.now()
        self._still_s = self._still_s + step if advances == self._advances else 0.0
        self._idle_s = self._idle_s + step if signs_of_work == self._work else 0.0
        self._was_hopeless &= signs_of_work == self._work
        self._advances, self._work = advances, signs_of_work
        is_stalled = 0 < self._settings.stall_report_s <= max(self._still_s, waited_s)
        report, self._has_reported = is_stalled and not self._has_reported, is_stalled
        kill = 0 < self._settings.stall_kill_s <= self._idle_s
        if kill:  # If the job turns out not to be hopeless, we look again after as long.
            self._idle_s = 0.0
        return report, kill

    def confirms(self, is_hopeless: bool) -> bool:
        """Take what a look has found. Return whether it is the second in a row to find the job hopeless.

        One look is not enough: a rank that a stalled file system has just released shows its work only in later pulses.
        """
        is_confirmed, self._was_hopeless = is_hopeless and self._was_hopeless, is_hopeless
        if is_hopeless:
            self._checked = self._clock.now()
            self._idle_s = self._settings.stall_kill_s - _PULSES_BETWEEN_LOOKS * self._settings.progress_interval_s
        return is_confirmed


def save_stacks(folder: AttemptFolder, samples: Mapping[int, Sample | None]) -> None:
    sections = [f"== rank {rank}\n{s.stacks if s else 'no answer'}" for rank, s in sorted(samples.items())]
    files.append(folder.stacks, "\n".join([f"==== {time.strftime('%Y-%m-%d %H:%M:%S')}", *sections, ""]))
