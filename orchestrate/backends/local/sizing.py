"""Fits a job to this machine's GPUs and cores. These functions are pure."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from orchestrate.backends import sizes
from orchestrate.backends.protocol import Sizing
from orchestrate.runs import services
from orchestrate.runs.records import Job, Size
from orchestrate.runs.settings import AUTO, Settings
from orchestrate.util.errors import Refused

_MOST_RANKS = 1024
_CPU_RANKS = 2


@dataclass(frozen=True)
class Machine:
    cores: int
    gpus: int
    idle_gpus: int  # No one else computes on these.
    has_slices: bool = False  # Some of the GPUs are MIG instances.


class Needs(NamedTuple):
    """A job waits in the queue until it can have this."""

    gpus: int
    sharers: int  # So many jobs may use one GPU.
    cores: int
    parallelism: int  # Fewer jobs than this must be running.


def needs_of(job: Job) -> Needs:
    size = job.size
    settings = job.settings
    cores = 0 if size.gpus_per_node else size.ranks * (settings.cpus_per_task or 1)
    return Needs(size.most_gpus, settings.jobs_per_gpu, cores, settings.array_parallelism)


def fit(settings: Settings, machine: Machine, sizing: Sizing) -> tuple[Size, str | None]:
    """Return the size on this machine, and a note if that is less than was asked."""
    for_services = _for_services(settings)
    if for_services:
        _require_gpus_for_services(settings, machine, for_services)
    left = replace(machine, gpus=machine.gpus - for_services, idle_gpus=max(0, machine.idle_gpus - for_services))
    try:
        size, note = _fit_ranks(settings, left, sizing)
    except Refused as refusal:
        if not for_services:
            raise
        raise Refused(f"{refusal} The job's services take {for_services} of its {machine.gpus} GPU(s).") from None
    apart = [name for name, service in settings.services_by_name.items() if service.nodes]
    if apart:
        alone = f"on this machine, service {' and '.join(apart)} runs as one copy, beside the ranks"
        note = "; ".join(filter(None, [note, alone]))
    return services.with_room(size, settings, has_one_node=True), note


def _for_services(settings: Settings) -> int:
    return sum(service.gpus for service in settings.services_by_name.values())


def _require_gpus_for_services(settings: Settings, machine: Machine, count: int) -> None:
    fix = "Lower hydra.launcher.services.NAME.gpus"
    if count > machine.gpus:
        raise Refused(f"the job's services need {count} GPU(s), and this machine offers {machine.gpus}. {fix}.")
    if count == machine.gpus and 0 not in (sizes.gpus_asked(settings), settings.gpus_per_task):
        raise Refused(
            f"the job's services need all {count} GPU(s) of this machine, and share none with a rank. {fix}, or set "
            "hydra.launcher.gpus_per_node=0 to run the ranks on the CPU."
        )


def _fit_ranks(settings: Settings, machine: Machine, sizing: Sizing) -> tuple[Size, str | None]:
    if sizing.before and sizing.before.gpus_per_node <= machine.gpus:
        return sizing.before, None
    if settings.nodes > 1 and "nodes" in sizing.typed:
        raise Refused(f"-l runs on one node, but hydra.launcher.nodes is {settings.nodes}. Set it to 1, or use -g.")
    asked = sizes.as_asked(settings)
    changes = _changes_to_fit(settings, machine, sizing)
    tasks, gpus = _ranks_and_gpus(replace(settings, **changes), machine)
    size = Size(1, tasks, gpus, _cores_per_task(settings, machine, tasks, gpus, sizing.jobs))
    sizes.require_even_division(size)
    if not changes and asked.nodes == 1:
        return size, None
    return size, f"the config asks for {asked}; on this machine it runs as {size}"


def _changes_to_fit(settings: Settings, machine: Machine, sizing: Sizing) -> dict[str, Any]:
    """Return new values for those of an experiment file's keys that were meant for a larger machine."""
    asked = sizes.as_asked(settings)
    gpus = sizes.gpus_asked(settings)
    too_big = (
        (asked.gpus_per_node > machine.gpus and isinstance(gpus or settings.gpus_per_task, int))
        or (asked.tasks_per_node > machine.gpus > 0 and gpus != 0)
        or (asked.nodes > 1 and asked.tasks_per_node > (machine.gpus or _CPU_RANKS))
    )
    keys = set(sizing.from_file) - {"nodes"} if too_big else set()
    if "tasks_per_node" in sizing.typed:  # The file's GPUs were for the file's number of ranks.
        keys |= {"gpus_per_node"}.intersection(sizing.from_file)
    changes: dict[str, Any] = {key: None for key in keys if getattr(settings, key) != 0}
    if "tasks_per_node" in changes:
        changes["tasks_per_node"] = AUTO
    elif "gpus_per_node" in changes and settings.tasks_per_node in (1, None) and "tasks_per_node" not in sizing.typed:
        changes["gpus_per_node"] = machine.gpus  # One task that starts its own ranks.
    return changes


def _ranks_and_gpus(settings: Settings, machine: Machine) -> tuple[int, int]:
    """Unless told otherwise, a rank has a GPU if there are any."""
    tasks = settings.tasks_per_node or 1
    gpus = sizes.gpus_asked(settings)
    per_task = settings.gpus_per_task
    key = "gpus_per_task" if per_task else "tasks_per_node"
    if per_task is None:
        per_task = int(machine.gpus > 0)
    usable = 0
    if isinstance(gpus, int):
        usable = gpus
        key = "gpus_per_node"
    elif per_task:
        usable = machine.idle_gpus or machine.gpus
    if tasks == AUTO:
        tasks = max(1, usable // (per_task or 1)) if usable else _CPU_RANKS
    if not isinstance(gpus, int):
        gpus = tasks * per_task
    if gpus > machine.gpus:
        raise Refused(
            f"the job needs {gpus} GPU(s) for {tasks} rank(s), and this machine offers {machine.gpus}. "
            f"Lower hydra.launcher.{key}, or set hydra.launcher.gpus_per_node=0 to run on the CPU."
        )
    if tasks > _MOST_RANKS:
        raise Refused(f"hydra.launcher.tasks_per_node is {tasks}. One machine takes at most {_MOST_RANKS}.")
    return tasks, gpus


def at_once(settings: Settings, machine: Machine, tasks: int, gpus: int) -> int:
    """Return how many jobs the queue runs together. `gpus` are those of the ranks."""
    gpus += _for_services(settings)
    if gpus:
        room = machine.gpus // gpus * settings.jobs_per_gpu
    else:
        room = machine.cores // (tasks * (settings.cpus_per_task or 1))
    return min(max(1, room), settings.array_parallelism)


def _cores_per_task(settings: Settings, machine: Machine, tasks: int, gpus: int, jobs: int) -> int:
    """Share the cores among the ranks that will run at once. On the CPU, the queue waits for the cores asked for."""
    wanted = settings.cpus_per_task
    whole = replace(machine, gpus=machine.gpus + _for_services(settings))
    share = max(1, machine.cores // (tasks * min(jobs, at_once(settings, whole, tasks, gpus))))
    return min(wanted or share, share if gpus else machine.cores)
