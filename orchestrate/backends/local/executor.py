"""submitit's Executor and Job interface on the local queue."""

import os
from dataclasses import replace
from typing import Any

import submitit
from submitit.core.utils import DelayedSubmission

from orchestrate.backends import cancel, status
from orchestrate.backends.local.site import LocalRun
from orchestrate.backends.local.template import Template
from orchestrate.runs import links
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job


class QueuedJob(submitit.Job[Any]):
    def _status(self) -> status.JobStatus:
        return status.survey(RunFolder(self.paths.folder), [int(self.job_id)])[0]

    @property
    def state(self) -> str:
        return self._status().state.name

    def done(self, force_check: bool = False) -> bool:
        return not self._status().state.live

    def cancel(self, check: bool = True) -> None:
        cancel.cancel(RunFolder(self.paths.folder), [self._status()])


class QueueExecutor(submitit.Executor):
    job_class = QueuedJob

    def __init__(self, run: RunFolder, template: Template) -> None:
        super().__init__(run.path)
        self._template = template

    def _internal_process_submissions(self, delayed_submissions: list[DelayedSubmission]) -> list[submitit.Job[Any]]:
        runs: list[Any] = [submission.function for submission in delayed_submissions]
        self._template.send((dict(os.environ), runs))  # the environment travels by pipe, never by file
        return [QueuedJob(self.folder, str(each.number)) for each in runs]


def submit(run: RunFolder, jobs: list[Job], template: Template) -> list[Job]:
    jobs = [replace(job, owner=template.id) for job in jobs]
    run.write_jobs(jobs)
    links.make(run, jobs)
    QueueExecutor(run, template).submit_array([LocalRun(str(run.path), job.number) for job in jobs])
    return jobs
