"""What an allocation of packed jobs asks Slurm for, and how long each job may take. These functions are pure."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from orchestrate.backends import sizes
from orchestrate.runs.records import Job
from orchestrate.util.errors import Refused

_USUAL_MINUTES = 60


def is_packed(job: Job) -> bool:
    """Jobs can share a GPU only within one allocation."""
    return bool(job.settings.pack or (job.settings.jobs_per_gpu > 1 and job.size.most_gpus))


def has_use_for_keepers(job: Job) -> bool:
    """Return whether a job that is not packed gains from them.

    Its restarts, or its ranks on one node, could share their imports. Or those could be made while its services start.
    """
    shares_a_node = job.size.tasks_per_node > 1 and not job.settings.srun_args
    return bool(job.settings.max_restarts or shares_a_node or job.settings.services) and not job.settings.python


def slots(job: Job) -> int:
    """Return for how many such jobs an allocation has room."""
    return job.settings.pack or job.settings.jobs_per_gpu


def with_slots(job: Job, count: int) -> Job:
    """`array_parallelism` may leave an allocation fewer slots than `pack`, and it then asks for no more than those."""
    return replace(job, settings=replace(job.settings, pack=count))


def job_limit_s(job: Job) -> float | None:
    """Return the job's own time limit. The hour that Slurm jobs get by default is for the allocation."""
    minutes = job.settings.timeout_min
    if not minutes or (minutes == _USUAL_MINUTES and "timeout_min" not in job.typed):
        return None
    return minutes * 60


def require_packable(job: Job, env: Mapping[str, str]) -> None:
    settings = job.settings
    key = f"hydra.launcher.{'pack' if settings.pack else 'jobs_per_gpu'}"
    if job.size.all_nodes > 1:
        raise Refused(
            f"job {job.number} needs {job.size.all_nodes} nodes, and a packed job stays on one. Leave out {key}."
        )
    if options := sizes.task_options(settings):
        raise Refused(
            f"{', '.join(options)} would apply to the whole allocation, not to one packed job. Set "
            "hydra.launcher.tasks_per_node instead."
        )
    if not job.size.most_gpus and (others := _other_requests_for_gpus(job, env)):
        raise Refused(
            f"{', '.join(others)} would get GPUs for the allocation, and none for its jobs. "
            "Say how many one job needs, with hydra.launcher.gpus_per_node or .gres."
        )
    if settings.srun_args:
        raise Refused(
            f"packed jobs are not started by srun, so hydra.launcher.srun_args would be lost. Leave out {key}, "
            "or use hydra.launcher.wrapper."
        )
    if (job_limit_s(job) or 0) >= _minutes(job) * 60:
        raise Refused(
            f"a job may take {settings.timeout_min:g} minute(s), so it could never begin in an allocation of "
            f"{_minutes(job)}, which needs some time to start. Raise hydra.launcher.pack_timeout_min, or lower "
            "hydra.launcher.timeout_min."
        )


def _other_requests_for_gpus(job: Job, env: Mapping[str, str]) -> list[str]:
    given = {f"additional_parameters.{key}": value for key, value in job.settings.additional_parameters.items()}
    if job.settings.gpus_per_node != 0:  # With that, the user has said that the jobs need none.
        given |= {name: value for name, value in env.items() if name.startswith("SBATCH_")}
    asking = r"(?i)[^=]*[._](gpus([-_]per[-_]\w+)?=|gres=.*gpu)"
    return [name for name, value in given.items() if value and re.match(asking, f"{name}={value}")]


def allocation_for(job: Job) -> Job:
    """Return the job that Slurm is asked for, which has room for several like this one."""
    settings = job.settings
    size = job.size
    count = slots(job)
    gpu_sets = math.ceil(count / settings.jobs_per_gpu)
    sharers = math.ceil(count / gpu_sets)
    settings = replace(
        settings,
        timeout_min=_minutes(job),
        tasks_per_node=size.tasks_per_node * count,
        mem_gb=settings.mem_gb and settings.mem_gb * count,
        mem_per_gpu=settings.mem_per_gpu and _times(settings.mem_per_gpu, sharers),
        cpus_per_gpu=settings.cpus_per_gpu and settings.cpus_per_gpu * sharers,
        gres=settings.gres and ",".join(_gres_times(part, count, gpu_sets) for part in settings.gres.split(",")),
    )
    size = replace(size, tasks_per_node=size.tasks_per_node * count, gpus_per_node=size.gpus_per_node * gpu_sets)
    size = replace(size, service_gpus=size.service_gpus * gpu_sets)
    is_limit_chosen = job.settings.pack_timeout_min or job_limit_s(job)
    return replace(job, settings=settings, size=size, typed=[*job.typed, *(["timeout_min"] if is_limit_chosen else [])])


def describe(job: Job) -> str:
    size = allocation_for(job).size
    count = slots(job)
    return f"room for {count} job(s): {size.ranks} task(s) and {size.most_gpus} GPU(s), for {_minutes(job)} min"


def _minutes(job: Job) -> int:
    """By default, jobs can begin throughout the first half of an allocation."""
    return job.settings.pack_timeout_min or max(_USUAL_MINUTES, math.ceil(2 * (job_limit_s(job) or 0) / 60))


def _times(amount: str, factor: int) -> str:
    """Multiply an amount such as `16G`."""
    return re.sub(r"\d+", lambda number: str(int(number[0]) * factor), amount, count=1)


def _gres_times(part: str, jobs: int, gpu_sets: int) -> str:
    """A part is `name`, `name:type`, or either with a count after another colon."""
    name, _, count = part.strip().rpartition(":")
    if not (name and re.fullmatch(r"\d+[kmgtpKMGTP]?", count)):
        name = part.strip()
        count = "1"
    is_gpu = re.match(r"(gres[:/])?gpu(:|$)", name)
    return f"{name}:{_times(count, gpu_sets if is_gpu else jobs)}"
