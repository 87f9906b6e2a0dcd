"""One run under `watch`: its jobs' rows, each read again only when one of its files has changed."""

import math
import os
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from orchestrate.backends import control, stage_status
from orchestrate.console import activity, report
from orchestrate.console.report import Row
from orchestrate.console.tracking import Tracker
from orchestrate.runs import find, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State
from orchestrate.runs.status import JobStatus
from orchestrate.util.errors import Refused

_RUNNING_JOBS_A_ROUND = 25  # Beside those on the screen.
_SHORTEST_SURVEY_PAUSE_S = 2
_SURVEY_SHARE = 0.003  # The share of a core that asking the backends may take.
_LOGS = (".out", ".err", ".times", "growth.txt")

Stamp = frozenset[tuple[str, int, int]]


def stamp_of(folder: Path, names: Collection[str] | None = None) -> Stamp:
    """Return what changes when one of those files does. By default, that is any but the logs."""
    try:
        with os.scandir(folder) as entries:
            wanted = [each for each in entries if (each.name in names if names else not each.name.endswith(_LOGS))]
            return frozenset((each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in wanted)
    except FileNotFoundError:  # A temporary file has just been renamed.
        return frozenset()


def may_be_live(run: RunFolder) -> bool:
    """Go by the records alone. The jobs are on record as live in a run that has died unseen, too."""
    if run.job_numbers():
        return not status.is_finished(run)
    return control.may_grow(run)


@dataclass(frozen=True)
class _Reading:
    status: JobStatus
    stamps: tuple[Stamp, ...]
    time: float
    row: Row


@dataclass(frozen=True)
class _Survey:
    statuses: list[JobStatus]
    stage: stage_status.StageStatus | None = None
    problem: str = ""


class WatchedRun:
    def __init__(self, run: RunFolder, has_news: threading.Event) -> None:
        """`has_news` is set when a backend has answered."""
        self.run = run
        self.name = find.name_of(run)
        self.problem = ""
        self._has_news = has_news
        self._tracker = Tracker(run)
        self._readings: dict[int, _Reading] = {}
        self._labels: dict[int, str] = {}
        self._survey = _Survey([])
        self._answer: _Survey | None = None
        self._asking: threading.Thread | None = None
        self._asked_at = -math.inf
        self._survey_cpu_s = 0.0

    @property
    def statuses(self) -> dict[int, JobStatus]:
        """A stage that has not started shows the jobs that it will have."""
        if self._survey.stage and not self._tracker.statuses:
            return dict(enumerate(self._survey.statuses))
        return self._tracker.statuses

    @property
    def note(self) -> str:
        stage = self._survey.stage
        if stage and not self._tracker.statuses:
            return f"{stage.state.value}: {stage.note}"
        return self.problem or self._survey.problem

    @property
    def was_surveyed(self) -> bool:
        return self._asking is None and self._asked_at > -math.inf

    def is_live(self) -> bool:
        return bool(self._tracker.live) or control.may_grow(self.run)

    def state(self, number: int) -> str:
        return activity.STALLED if number in self._tracker.stalled else self.statuses[number].state.value

    def refresh(self, shown: Collection[int] = (), patience_s: float = 0) -> None:
        """Wait so long for a backend's answer. Otherwise a later call takes it."""
        self.problem = ""
        if self.run.is_gone():
            self.problem = "the run folder was moved or deleted"
            return
        self._tracker.read_changes(_RUNNING_JOBS_A_ROUND, shown)
        if self._asking is None and self._is_time_to_ask():
            self._asking = threading.Thread(target=self._ask, daemon=True)
            self._asking.start()
        if self._asking and patience_s:
            self._asking.join(patience_s)
        if self._answer:
            self._survey = self._answer
            self._answer = self._asking = None
            if not self._survey.stage:
                self._tracker.take(self._survey.statuses)

    def _is_time_to_ask(self) -> bool:
        """Slurm is asked sooner if some job's records have changed since, as its reason for waiting may have too."""
        waited_s = time.monotonic() - self._asked_at
        if waited_s < max(_SHORTEST_SURVEY_PAUSE_S, self._survey_cpu_s / _SURVEY_SHARE):
            return False
        backends = {each.job.backend for each in self._tracker.statuses.values() if each.verdict is None}
        if self._survey.stage and not self._tracker.statuses:
            backends = {self._survey.stage.stage.request["backend"]}
        elif self._tracker.statuses and not backends:
            return False
        pause_s = control.longest_pause_s(backends)
        return waited_s >= (pause_s / 2 if self._tracker.changed_at > self._asked_at else pause_s)

    def _ask(self) -> None:
        """Runs in a thread, as Slurm may be slow."""
        try:
            stage = stage_status.of(self.run)
            answer = _Survey(report.planned_statuses(stage) if stage else self._tracker.ask_backends(), stage)
        except (Refused, OSError) as problem:
            answer = _Survey([], problem=str(problem))
        self._asked_at = time.monotonic()
        self._survey_cpu_s = time.thread_time()
        self._answer = answer
        self._has_news.set()

    def row(self, number: int) -> Row:
        """Return the job as `status --json` has it."""
        found = self.statuses[number]
        stamps: tuple[Stamp, ...] = ()
        if found.is_running and not found.verdict:
            stamps = stamp_of(found.attempts[-1].path), stamp_of(self.run.metrics(number))
        reading = self._readings.get(number)
        if reading is None or reading.stamps != stamps or reading.status != found:
            reading = _Reading(found, stamps, time.monotonic(), report.row_of(self.run, found))
            self._readings[number] = reading
        if found.state is State.RUNNING:
            return activity.later(reading.row, time.monotonic() - reading.time)
        return reading.row

    def label(self, number: int) -> str:
        """Return the overrides that tell the job from the run's others."""
        if len(self._labels) != len(self.statuses) or number not in self._labels:
            outlines = [report.outline(self.run, each.job) for each in self.statuses.values()]
            self._labels = dict(zip(self.statuses, report.differing(outlines), strict=True))
        return self._labels[number]
