"""Finds out about jobs that end or wait without writing anything. In a thread, as Slurm may be slow."""

import queue
import threading
import time
from collections import defaultdict

from orchestrate.backends import status
from orchestrate.errors import Refusal
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job, Verdict
from orchestrate.words import numbered

_LONGEST_PAUSE_S = 30


class Monitor:
    def __init__(self, run: RunFolder, unfinished: dict[int, Job]) -> None:
        """`unfinished` is the follower's, which removes jobs from it."""
        self.news: queue.SimpleQueue[str | tuple[int, Verdict] | Exception] = queue.SimpleQueue()
        self._run, self._unfinished = run, unfinished
        self._reasons: dict[int, str] = {}
        self._eager_since = time.monotonic()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closed.set()

    def hurry(self) -> None:
        """Something has happened, so the next changes are near."""
        self._eager_since = time.monotonic()

    def _watch(self) -> None:
        jobs = list(self._unfinished.values())
        queues = {job.owner for job in jobs} if all(job.backend == "local" for job in jobs) else {None}
        asked = time.monotonic()
        while not self._closed.wait(0.5):
            if all(owner and owner.alive() for owner in queues):
                continue  # a live queue reports every end itself
            pause = min(_LONGEST_PAUSE_S, (time.monotonic() - self._eager_since) / 3)
            if time.monotonic() - asked >= (max(1.0, pause) if None in queues else 0):
                try:
                    self._report(status.survey(self._run, list(self._unfinished)))
                except (Refusal, OSError) as problem:
                    self.news.put(problem)
                asked = time.monotonic()

    def _report(self, statuses: list[status.JobStatus]) -> None:
        changed = defaultdict(list)
        for each in statuses:
            if each.verdict:
                self.news.put((each.job.number, each.verdict))
            elif each.reason and each.reason != self._reasons.get(each.job.number):
                changed[each.state.value, each.reason].append(each.job.number)
            self._reasons[each.job.number] = each.reason
        for (state, reason), numbers in changed.items():
            self.news.put(f"{numbered('job', numbers)} {state}: {reason}")
