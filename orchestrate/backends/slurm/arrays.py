"""Submits jobs that are not packed, as job arrays."""

import contextlib
import json
from collections import defaultdict
from pathlib import Path

from submitit.core.utils import FailedJobError

from orchestrate.backends.slurm import options, scheduler
from orchestrate.backends.slurm.batch import BatchRun
from orchestrate.backends.slurm.executor import Executor
from orchestrate.job.patches import submitit_hooks
from orchestrate.runs import ledger
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job
from orchestrate.util import processes, system


def script(run: RunFolder, job: Job) -> str:
    return submitit_hooks.batch_script(executor_for(run, job, system.PACKAGE))


def submit_all(run: RunFolder, jobs: list[Job], package: Path, ids: list[str]) -> list[Job]:
    """Add each array's id to `ids`, and return the jobs that the site's limit has admitted."""
    parts = split(jobs, scheduler.max_array_size(scheduler.place_of(jobs[0])) if len(jobs) > 1 else 1)
    # Slurm throttles each array by itself. So arrays share the allowance, in lanes, and queue in their lane.
    allowance = jobs[0].settings.array_parallelism
    lanes = min(allowance, len(parts))
    submitted: list[Job] = []
    for index, array in enumerate(parts):
        executor = executor_for(run, array[0], package)
        if len(jobs) > allowance:
            executor.update_parameters(array_parallelism=allowance // lanes)
            if index >= lanes:
                executor.start_after(ids[index - lanes])
        try:
            submitted += submit_one(run, executor, array)
        except FailedJobError as error:
            if options.submit_limit(str(error)):
                break
            raise
        ids.append(str(submitted[-1].handle).partition("_")[0])
    return submitted


def submit_one(run: RunFolder, executor: Executor, jobs: list[Job], kind: type[BatchRun] = BatchRun) -> list[Job]:
    """Submit them, and record their ids."""
    ids = executor.submit_calls([kind(str(run.path), job.number, job.first_attempt) for job in jobs])
    submitted = [job.with_handle(id) for job, id in zip(jobs, ids, strict=True)]
    try:
        stale = ledger.note_handle(run, submitted)
    except BaseException:
        scheduler.cancel(ids, scheduler.place_of(jobs[0]))
        raise
    with contextlib.suppress(scheduler.Unreachable):  # Stale jobs would only start to find that they are superseded.
        scheduler.cancel([str(job.handle) for job in stale], scheduler.place_of(jobs[0]))
    return submitted


def executor_for(run: RunFolder, job: Job, package: Path) -> Executor:
    return Executor(run, job, processes.engine_command("batch", package=package))


def by_resources(jobs: list[Job]) -> list[list[Job]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[json.dumps([options.parameters(job, job.settings.exclude), job.settings.submitit_folder])].append(job)
    return list(groups.values())


def split(jobs: list[Job], longest: int) -> list[list[Job]]:
    return [group[start : start + longest] for group in by_resources(jobs) for start in range(0, len(group), longest)]
