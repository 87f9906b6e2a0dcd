"""submitit's Executor, on the local queue."""

from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import DelayedSubmission

from orchestrate.backends.local.queue_handle import QueueHandle
from orchestrate.backends.local.sizing import needs_of
from orchestrate.backends.submitit_job import QueuedJob
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job


class QueueExecutor(submitit.Executor):
    job_class = QueuedJob

    def __init__(self, run: RunFolder, queue: QueueHandle, package: Path) -> None:
        super().__init__(run.path)
        self._run = run
        self._queue = queue
        self._package = package

    def submit_jobs(self, jobs: list[Job]) -> list[Any]:
        return self.map_array(needs_of, jobs)

    def _internal_process_submissions(self, delayed_submissions: list[DelayedSubmission]) -> list[submitit.Job[Any]]:
        """The method that submitit asks an executor to define."""
        jobs: list[Job] = [submission.args[0] for submission in delayed_submissions]
        entries = [(job.number, job.first_attempt, needs_of(job)) for job in jobs]
        self._queue.submit(self._run.path, self._package, entries)
        return [QueuedJob(self.folder, str(job.number)) for job in jobs]
