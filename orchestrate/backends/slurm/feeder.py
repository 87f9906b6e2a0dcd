"""Submits the jobs beyond the site's limit on submitted jobs, as room appears. The driver calls this."""

import functools
import sys
from pathlib import Path

from submitit.core.utils import FailedJobError

from orchestrate.backends import control
from orchestrate.backends.slurm import arrays, options, scheduler
from orchestrate.backends.slurm.packing import submit as packing
from orchestrate.runs import files, ledger, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Failure, Job, State, Verdict


class Feeder:
    def __init__(self) -> None:
        self._array_size = sys.maxsize  # The longest array that may still fit under the limit.
        self._max_array_size = functools.cache(scheduler.max_array_size)

    def submit_some(self, run: RunFolder, waiting: list[Job], package: Path) -> bool:
        """Stay within the run's own parallelism too. Return whether Slurm has taken any job."""
        free = waiting[0].settings.array_parallelism - _under_way(run, waiting[0].backend)
        if free <= 0:
            return False
        if packed := [job for job in waiting if job.pool]:
            return _submit(run, packed, package)
        longest = min(free, self._max_array_size(scheduler.place_of(waiting[0])))
        while True:
            jobs = arrays.split(waiting, min(self._array_size, longest))[0]
            if _submit(run, jobs, package):
                self._array_size = max(self._array_size, 2 * len(jobs))
                return True
            is_refused = status.read_all(run, [jobs[0].number])[jobs[0].number].verdict
            if len(jobs) == 1 or is_refused:
                return False
            self._array_size = len(jobs) // 2


def _under_way(run: RunFolder, backend: str) -> int:
    """Count the jobs that Slurm still has, as we might wait for ever for any other.

    Another owner may be dead, or be waiting for our jobs. A job that Slurm has ended may have no verdict on record.
    """
    live = [each.job for each in status.read_all(run).values() if each.verdict is None]
    submitted = [job.number for job in live if job.backend == backend and not job.owner]
    return sum(each.state in (State.PENDING, State.RUNNING) for each in control.survey(run, submitted))


def _submit(run: RunFolder, jobs: list[Job], package: Path) -> bool:
    """Submit one array, or allocations for packed jobs. Return whether Slurm has taken any."""
    limit: str | None = "limit on submitted jobs"
    try:
        if not jobs[0].pool:
            return bool(arrays.submit_one(run, arrays.executor_for(run, jobs[0], package), jobs))
        if packing.submit(run, jobs, package, []):
            return True
    except FailedJobError as error:
        limit = options.submit_limit(complaint := str(error))
        if not (limit or scheduler.is_silence(complaint)):
            failure = Failure(None, "scheduler", "Slurm refused it")
            for job in jobs:
                ledger.end_own(run, job, Verdict(State.FAILED, 0, failure, str(options.refusal(complaint))))
    if limit:
        files.write_bytes(run.waiting, f"Slurm's {limit} is reached. Jobs are submitted as others end.".encode())
    return False
