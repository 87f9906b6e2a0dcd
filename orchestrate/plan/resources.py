"""Checks a job's launcher keys, and settles how many ranks, GPUs and cores it gets. Pure."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from orchestrate.errors import Refusal
from orchestrate.runs.records import Size
from orchestrate.settings import AUTO, SETTINGS
from orchestrate.words import did_you_mean

SIZE_KEYS = ("nodes", "tasks_per_node", "gpus_per_node", "gpus_per_task", "gres")
MAX_LOCAL_RANKS = 1024
_CPU_RANKS = 2
_CHOICES = {
    "gpu_visibility": ("own", "all"),
    "start_method": (AUTO, "forkserver", "spawn", "fork"),
    "snapshot": (AUTO, True, False),
}
_AT_LEAST = {
    1: ("nodes", "tasks_per_node", "cpus_per_task", "array_parallelism", "jobs_per_gpu", "max_jobs"),
    0: (
        *("gpus_per_node", "gpus_per_task", "mem_gb", "max_restarts", "max_num_timeout", "signal_delay_s"),
        *("timeout_min", "stall_report_s", "stall_kill_s", "stop_grace_s", "snapshot_max_mb"),
    ),
}


@dataclass(frozen=True)
class Machine:
    cores: int
    gpus: int
    idle_gpus: int  # those on which no one else computes


def checked(given: Mapping[str, Any], backend: str) -> dict[str, Any]:
    """All the launcher's keys, with the defaults of those not given."""
    settings = dataclasses.asdict(SETTINGS[backend]())
    for key in given.keys() - settings.keys():
        raise Refusal(f"hydra.launcher has no key '{key}'.{did_you_mean(key, settings)}")
    settings |= given
    settings["tasks_per_node"] = 1 if settings["tasks_per_node"] is None else settings["tasks_per_node"]
    for key, choices in _CHOICES.items():
        if settings[key] not in choices:
            allowed = ", ".join(str(choice).lower() for choice in choices)
            raise Refusal(f"hydra.launcher.{key} is {settings[key]!r}. Set it to one of {allowed}.")
    for key in ("tasks_per_node", "gpus_per_node"):
        if isinstance(settings[key], str) and settings[key].isdecimal():  # from ${oc.env:...}
            settings[key] = int(settings[key])
        if settings[key] not in (None, AUTO) and type(settings[key]) is not int:
            raise Refusal(f"hydra.launcher.{key} is {settings[key]!r}. Set it to a whole number, or to auto.")
    for least, keys in _AT_LEAST.items():
        for key in keys:
            if settings[key] not in (None, AUTO) and not settings[key] >= least:
                raise Refusal(f"hydra.launcher.{key} is {settings[key]}. Set it to {least} or more.")
    if not settings["use_srun"] and backend == "slurm":
        raise Refusal("hydra.launcher.use_srun is false, but every task is started by srun. Set it to true.")
    return settings


def cluster_size(settings: Mapping[str, Any]) -> Size:
    size = _as_asked(settings)
    _check_division(size.tasks_per_node, size.gpus_per_node)
    return size


def _as_asked(settings: Mapping[str, Any]) -> Size:
    tasks, gpus = settings["tasks_per_node"], _gpus_asked(settings)
    if tasks == AUTO:
        tasks = max(1, gpus // (settings["gpus_per_task"] or 1)) if isinstance(gpus, int) else 1
    if not isinstance(gpus, int):
        per_task = settings["gpus_per_task"]
        gpus = tasks * (int(gpus == AUTO) if per_task is None else per_task)
    return Size(settings["nodes"], tasks, gpus, settings["cpus_per_task"])


def local_size(
    settings: Mapping[str, Any], machine: Machine, jobs: int, typed: Collection[str], from_file: Collection[str]
) -> tuple[Size, str | None]:
    """The size on this machine, and a note if that is less than was asked. `typed` keys are never changed."""
    if settings["nodes"] > 1 and "nodes" in typed:
        raise Refusal(f"-l runs on one node, but hydra.launcher.nodes is {settings['nodes']}. Set it to 1, or use -g.")
    asked, changes = _as_asked(settings), _fitting(settings, machine, typed, from_file)
    tasks, gpus = _local_counts({**settings, **changes}, machine)
    size = Size(1, tasks, gpus, _cores_per_task(settings, machine, tasks, gpus, jobs))
    if not changes and asked.nodes == 1:
        return size, None
    return size, f"the config asks for {asked}; on this machine it runs as {size}"


def _fitting(
    settings: Mapping[str, Any], machine: Machine, typed: Collection[str], from_file: Collection[str]
) -> dict[str, Any]:
    """New values for those of an experiment file's keys that were meant for a larger machine."""
    asked, gpus = _as_asked(settings), _gpus_asked(settings)
    too_big = (
        (asked.gpus_per_node > machine.gpus and isinstance(gpus or settings["gpus_per_task"], int))
        or (asked.tasks_per_node > machine.gpus > 0 and gpus != 0)
        or (asked.nodes > 1 and asked.tasks_per_node > (machine.gpus or _CPU_RANKS))
    )
    keys = set(from_file) - {"nodes"} if too_big else set()
    if "tasks_per_node" in typed:  # the file's GPUs were for the file's rank count
        keys |= {"gpus_per_node"}.intersection(from_file)
    changes: dict[str, Any] = {key: AUTO if key == "tasks_per_node" else None for key in keys if settings[key] != 0}
    if "gpus_per_node" in changes and settings["tasks_per_node"] == 1 and "tasks_per_node" not in {*typed, *changes}:
        changes["gpus_per_node"] = machine.gpus  # one task that starts its own ranks
    return changes


def _local_counts(settings: Mapping[str, Any], machine: Machine) -> tuple[int, int]:
    """Ranks and GPUs. Unless told otherwise, a rank has a GPU if there are any."""
    tasks, gpus, per_task = settings["tasks_per_node"], _gpus_asked(settings), settings["gpus_per_task"]
    key = "gpus_per_task" if per_task else "tasks_per_node"
    per_task = int(machine.gpus > 0) if per_task is None else per_task
    if isinstance(gpus, int):
        usable, key = gpus, "gpus_per_node"
    else:
        usable = (machine.idle_gpus or machine.gpus) if per_task else 0
    if tasks == AUTO:
        tasks = max(1, usable // (per_task or 1)) if usable else _CPU_RANKS
    gpus = gpus if isinstance(gpus, int) else tasks * per_task
    if gpus > machine.gpus:
        raise Refusal(
            f"the job needs {gpus} GPU(s) for {tasks} rank(s), and this machine offers {machine.gpus}. "
            f"Lower hydra.launcher.{key}, or set hydra.launcher.gpus_per_node=0 to run on the CPU."
        )
    if tasks > MAX_LOCAL_RANKS:
        raise Refusal(f"hydra.launcher.tasks_per_node is {tasks}. One machine takes at most {MAX_LOCAL_RANKS}.")
    _check_division(tasks, gpus)
    return tasks, gpus


def _cores_per_task(settings: Mapping[str, Any], machine: Machine, tasks: int, gpus: int, jobs: int) -> int:
    """An even share among the ranks that will run at once. On the CPU, the queue finds the cores asked for."""
    wanted: int | None = settings["cpus_per_task"]
    at_once = machine.gpus // gpus * settings["jobs_per_gpu"] if gpus else machine.cores // (tasks * (wanted or 1))
    share: int = max(1, machine.cores // (tasks * min(jobs, max(1, at_once), settings["array_parallelism"])))
    return min(wanted or share, share if gpus else machine.cores)


def _gpus_asked(settings: Mapping[str, Any]) -> Any:
    """A number of GPUs on each node, or auto, or None."""
    for part in (settings["gres"] or "").split(","):
        if match := re.fullmatch(r"(?:gres[:/])?gpu(?::.*?)??(?::(\d+))?", part.strip()):
            return int(match[1] or 1)
    return settings["gpus_per_node"]


def _check_division(tasks: int, gpus: int) -> None:
    if gpus % tasks:
        raise Refusal(
            f"{gpus} GPU(s) cannot be divided evenly among {tasks} ranks. "
            "Change hydra.launcher.tasks_per_node or hydra.launcher.gpus_per_node."
        )
