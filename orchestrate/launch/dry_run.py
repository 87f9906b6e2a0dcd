"""`--dry-run --json`: the plan as data, with the GPU-hours that it may take."""

import os
from collections.abc import Sequence
from typing import Any

from orchestrate.backends.protocol import Backend
from orchestrate.launch.compose import Planned
from orchestrate.launch.request import LaunchRequest
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job


def describe(request: LaunchRequest, run: RunFolder, planned: Sequence[Planned], backend: Backend) -> dict[str, Any]:
    jobs = [_job(run, each, backend) for each in planned]
    plan: dict[str, Any] = {"dir": str(run.path), "jobs": jobs}
    for key in ("gpu_hours", "gpu_hours_with_retries"):
        plan[key] = _total(request, [job[key] for job in jobs])
    return plan


def _job(run: RunFolder, planned: Planned, backend: Backend) -> dict[str, Any]:
    job = planned.job
    gpus = job.size.most_gpus * job.size.all_nodes
    minutes = backend.time_limit_min(job)
    hours: float | None = 0
    if gpus:
        hours = None if minutes is None else gpus / job.settings.jobs_per_gpu * minutes / 60
    return {
        "number": job.number,
        "overrides": job.overrides,
        "parent": job.parent,
        "dir": os.path.normpath(run.path / job.dir),
        "arguments": planned.arguments,
        "services": job.settings.services,
        "nodes": job.size.all_nodes,
        "ranks": job.size.ranks,
        "gpus": gpus,
        "timeout_min": minutes,
        "gpu_hours": hours,
        "gpu_hours_with_retries": hours and hours * (1 + _retries(job, backend)),
    }


def _retries(job: Job, backend: Backend) -> int:
    """Return how often the job's time limit may begin anew. A scheduler's limit spans the restarts."""
    return job.settings.max_restarts if backend.runs_on_this_machine else job.settings.max_num_timeout


def _total(request: LaunchRequest, hours: list[Any]) -> float | None:
    """A search's jobs stand in for its trials, and a waiting stage's for those of parents that are not known yet."""
    if None in hours or (any(hours) and request.stage.awaited and request.stage.each):
        return None
    if request.search:
        return float(round(max(hours, default=0) * request.search.trials, 4))
    return float(round(sum(hours), 4))
