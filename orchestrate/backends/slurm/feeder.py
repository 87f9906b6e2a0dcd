"""The feeder: a process on the submitting host that submits the jobs beyond the site's limit, as room appears."""

import functools
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from submitit.core.utils import FailedJobError

from orchestrate.backends import control
from orchestrate.backends.slurm import arrays, options, scheduler
from orchestrate.backends.slurm.packing import submit as packing
from orchestrate.runs import files, ledger, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Failure, Job, State, Verdict
from orchestrate.util import processes, system

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 2, 60


def hand_over(run: RunFolder, jobs: list[Job], package: Path) -> list[Job]:
    """The feeder outlives the command. It begins when its input ends, by when the jobs name it as their owner."""
    with run.queue_log.open("a") as log:
        command = processes.engine_command("feed", run.path, package)
        feeder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
    assert feeder.stdin
    with feeder.stdin:
        jobs = [replace(job, owner=system.ProcessId.of(feeder.pid)) for job in jobs]
        ledger.note_handle(run, jobs)
    return jobs


def main(run: str, package: str) -> int:
    sys.stdin.read()
    feed(RunFolder(run), Path(package))
    return 0


def feed(run: RunFolder, package: Path) -> None:
    """Submit jobs as the site's limit makes room, and within the run's own parallelism."""
    me, longest_array = system.ProcessId.own(), functools.cache(scheduler.max_array_size)
    size, pause = sys.maxsize, _SHORTEST_PAUSE_S
    while not run.is_gone():
        live = [each.job for each in status.read_all(run).values() if each.verdict is None]
        # A job that has been cancelled is not live, and one that was then resumed has another owner.
        if not (waiting := [job for job in live if job.owner == me]):
            break
        if (free := waiting[0].settings.array_parallelism - _under_way(run, live, waiting[0].backend)) > 0:
            packed = [job for job in waiting if job.pool]
            jobs = packed or arrays.split(waiting, min(size, free, longest_array(scheduler.place_of(waiting[0]))))[0]
            if _submit(run, jobs, package):
                size, pause = max(size, 2 * len(jobs)), _SHORTEST_PAUSE_S
                continue
            if not packed and len(jobs) > 1:  # There may be room for a shorter array.
                size = len(jobs) // 2
                continue
        time.sleep(pause)
        pause = min(_LONGEST_PAUSE_S, pause * 3 // 2)
    run.waiting.unlink(missing_ok=True)


def _under_way(run: RunFolder, live: list[Job], backend: str) -> int:
    """Count the jobs that Slurm still has, as we might wait for ever for any other.

    Another owner may be dead, or be waiting for our jobs. A job that Slurm has ended may have no verdict on record.
    """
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
