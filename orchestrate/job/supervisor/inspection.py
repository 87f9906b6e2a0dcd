"""Runs in the supervisor: asks the guards what their ranks are doing, at a stall and for `stacks` and `profile`."""

import contextlib
import json
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict

from orchestrate.job.messages import Sample
from orchestrate.job.supervisor import service_blame, stall_report
from orchestrate.job.supervisor.guards import Guards
from orchestrate.runs import files
from orchestrate.runs.folder import AttemptFolder
from orchestrate.runs.settings import Settings
from orchestrate.runs.verdicts import Diagnosis
from orchestrate.util.clock import Clock
from orchestrate.util.words import numbered

_ANSWER_S = 4
_LONGEST_TICK_S = 1.0
_REPORTS_BETWEEN_DIAGNOSES = 2


class StallTimer:
    """Counts the time that we watched without seeing a change. Time spent suspended or blocked does not count."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._settings = settings
        self._clock = clock
        self._checked = clock.now()
        self._advances = 0
        self._signs_of_work = 0
        self._still_s = 0.0  # The time without an advance.
        self._idle_s = 0.0  # The time without a sign of work.
        self._was_hopeless = False
        self.stalled_s = 0.0  # How long the stall has lasted, from when it is long enough to be reported.

    def tick(self, advances: int, signs_of_work: int, waited_s: float) -> tuple[bool, bool]:
        """Take the counts so far, and the longest that a rank has waited. Return whether to report, and to end."""
        now = self._clock.now()
        tick_s = min(now - self._checked, _LONGEST_TICK_S)
        self._checked = now
        self._still_s += tick_s
        self._idle_s += tick_s
        if advances != self._advances:
            self._advances = advances
            self._still_s = 0.0
        if signs_of_work != self._signs_of_work:
            self._signs_of_work = signs_of_work
            self._idle_s = 0.0
            self._was_hopeless = False

        is_stalled = 0 < self._settings.stall_report_s <= max(self._still_s, waited_s)
        should_report = is_stalled and not self.stalled_s
        self.stalled_s = max(self._still_s, waited_s) if is_stalled else 0
        may_end = 0 < self._settings.stall_kill_s <= self._idle_s
        if may_end:  # If the job turns out not to be hopeless, the next diagnosis comes after as long again.
            self._idle_s = 0.0
        return should_report, may_end

    def confirms(self, is_hopeless: bool) -> bool:
        """Take what a diagnosis has found. Return whether it is the second in a row to find the job hopeless.

        One is not enough: a rank that a stalled file system has just released shows its work only in later reports.
        """
        is_confirmed = is_hopeless and self._was_hopeless
        self._was_hopeless = is_hopeless
        if is_hopeless:
            self._checked = self._clock.now()
            delay_s = _REPORTS_BETWEEN_DIAGNOSES * self._settings.progress_interval_s
            self._idle_s = self._settings.stall_kill_s - delay_s
        return is_confirmed


class Inspector:
    def __init__(self, folder: AttemptFolder, guards: Guards, clock: Clock) -> None:
        self._folder = folder
        self._guards = guards
        self._clock = clock
        self._profile_due: float | None = None

    @property
    def is_profiling(self) -> bool:
        return self._profile_due is not None

    def serve_profile(self, names: Collection[str]) -> None:
        """`names` lists the attempt's folder. The job is watched as ever while its guards take their samples."""
        if self._folder.profile_request.name not in names:
            return
        if self._profile_due is None:
            self._begin_profile()
        elif self._guards.live() <= self._guards.profiles.keys() or self._clock.now() > self._profile_due:
            self._end_profile()

    def _begin_profile(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            seconds = float(files.read_bytes(self._folder.profile_request))
            self._guards.profiles.clear()
            self._guards.ask(profile_s=seconds)
            self._profile_due = self._clock.now() + seconds + _ANSWER_S

    def _end_profile(self) -> None:
        self._profile_due = None
        found = {rank: asdict(profile) for rank, profile in self._guards.profiles.items()}
        with contextlib.suppress(OSError):
            files.write_bytes(self._folder.profile, json.dumps(found).encode())
            self._folder.profile_request.unlink()

    def diagnose(self, wait: Callable[[float], None], read_records: Callable[[], None]) -> Diagnosis:
        """`wait` listens to the guards for some seconds, and `read_records` takes in what the ranks have written."""
        guards = self._guards
        if not guards.have_started:
            return Diagnosis([guards.services.why_waiting()], culprit=None, hopeless=False)
        request = guards.ask()
        deadline = self._clock.now() + _ANSWER_S
        while True:
            wait(0.1)
            answers = {rank: sample for rank, sample in guards.samples.items() if sample.request == request}
            samples = {rank: answers.get(rank) for rank in guards.live()}
            if all(samples.values()) or self._clock.now() > deadline:
                break
        unready = guards.unready & (samples.keys() - answers.keys())
        if unready:
            line = (
                f"the process that monitors {numbered('rank', unready)} has not started, or the file system does not "
                "answer it"
            )
            return Diagnosis([line], culprit=None, hopeless=False)
        read_records()
        self._save_stacks(samples)
        diagnosis = stall_report.diagnose(
            {rank: samples[rank] for rank in guards.live() & samples.keys()},
            hosts={end.rank: end.placement.host for end in guards.ends if end.placement},
            finished=[end.rank for end in guards.ends if end.finished],
            timed_out={end.rank: guards.last_wait(end.rank) for end in guards.ends if end.is_victim},
        )
        awaited = {name for sample in samples.values() if sample for name in sample.services}
        return service_blame.with_services(diagnosis, samples, guards.services.activities(awaited))

    def _save_stacks(self, samples: Mapping[int, Sample | None]) -> None:
        lines = [f"==== {time.strftime('%Y-%m-%d %H:%M:%S')}"]
        for rank, sample in sorted(samples.items()):
            lines.append(f"== rank {rank}")
            lines.append(sample.stacks if sample else "no answer")
        files.append(self._folder.stacks, "\n".join([*lines, ""]))
