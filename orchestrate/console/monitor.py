"""Finds out about jobs that end or wait without writing anything. In a thread, as Slurm may be slow."""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable

from orchestrate import backends
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job, Verdict
from orchestrate.runs.status import JobStatus
from orchestrate.util.clock import Backoff, Clock
from orchestrate.util.errors import Refused
from orchestrate.util.words import numbered

Survey = Callable[[RunFolder, list[int]], list[JobStatus]]  # `control.survey` or `control.reconcile`


class Monitor:
    def __init__(self, run: RunFolder, unfinished: dict[int, Job], survey: Survey, clock: Clock) -> None:
        """`unfinished` is the follower's, which removes jobs from it."""
        self.news: queue.SimpleQueue[str | tuple[int, Verdict] | Exception] = queue.SimpleQueue()
        self._run = run
        self._unfinished = unfinished
        self._survey = survey
        self._clock = clock
        self._reasons: dict[int, str] = {}
        self._backoff = Backoff(longest_s=0, shortest_s=0, share=1 / 3, clock=clock)
        self._closed = threading.Event()

    def start(self) -> None:
        self._clock.repeat(self._survey_if_due, 1, until=self._closed)

    def close(self) -> None:
        self._closed.set()

    def hurry(self) -> None:
        """Something has happened, so the next changes are near."""
        self._backoff.reset()

    def _survey_if_due(self) -> None:
        samples = {(job.backend, job.owner): job for job in list(self._unfinished.values()) if job.backend}
        watched = [(backends.create(job.backend), job) for job in samples.values()]
        if watched and all(backend.reports_own_end(job) for backend, job in watched):
            return
        self._backoff.longest_s = max((backend.longest_pause_s for backend, _ in watched), default=0)
        if self._backoff.is_due():
            try:
                self._report(self._survey(self._run, list(self._unfinished)))
            except (Refused, OSError) as problem:
                self.news.put(problem)
            self._backoff.note_poll()

    def _report(self, statuses: list[JobStatus]) -> None:
        changed = defaultdict(list)
        for each in statuses:
            if each.verdict:
                self.news.put((each.job.number, each.verdict))
            elif each.reason and each.reason != self._reasons.get(each.job.number):
                changed[each.state.value, each.reason].append(each.job.number)
            self._reasons[each.job.number] = each.reason
        for (state, reason), numbers in changed.items():
            self.news.put(f"{numbered('job', numbers)} {state}: {reason}")
