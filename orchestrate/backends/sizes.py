"""Reads how many ranks and GPUs a job asks for. These functions are pure."""

import re
from typing import Any

from orchestrate.runs import services
from orchestrate.runs.records import Size
from orchestrate.runs.settings import AUTO, Settings
from orchestrate.util.errors import Refused

SIZE_KEYS = ("nodes", "tasks_per_node", "gpus_per_node", "gpus_per_task", "gres")


def as_asked(settings: Settings) -> Size:
    tasks = _tasks_asked(settings)
    gpus = gpus_asked(settings)
    per_task = settings.gpus_per_task
    if isinstance(gpus, int):
        if tasks == AUTO:
            tasks = max(1, gpus // (per_task or 1))
    else:
        if tasks == AUTO:
            tasks = 1
        if per_task is None:
            per_task = int(gpus == AUTO)
        gpus = tasks * per_task
    return Size(settings.nodes, tasks, gpus, settings.cpus_per_task)


def task_options(settings: Settings) -> dict[str, Any]:
    """Return those of sbatch's options in `additional_parameters` that say how many tasks there are."""
    given = {key.replace("_", "-"): value for key, value in settings.additional_parameters.items()}
    return {key: given[key] for key in ("ntasks-per-node", "ntasks", "ntasks-per-gpu") if given.get(key)}


def _tasks_asked(settings: Settings) -> Any:
    """With `tasks_per_node=null` that option is left out, so that another may say it. Without any, Slurm has one."""
    if settings.tasks_per_node is not None:
        return settings.tasks_per_node
    for key, value in task_options(settings).items():
        gpus = gpus_asked(settings)
        if not str(value).isdecimal() or (key == "ntasks" and int(value) % settings.nodes):
            raise Refused(
                f"{key}={value} cannot be divided evenly among {settings.nodes} node(s). Set "
                "hydra.launcher.tasks_per_node."
            )
        if key == "ntasks-per-gpu" and not isinstance(gpus, int):
            raise Refused("ntasks-per-gpu needs a number of GPUs. Set hydra.launcher.gpus_per_node.")
        if key == "ntasks-per-gpu":
            return int(value) * gpus
        return int(value) // (settings.nodes if key == "ntasks" else 1)
    return 1


def gpus_asked(settings: Settings) -> Any:
    """Return a number of GPUs on each node, or auto, or None."""
    for part in (settings.gres or "").split(","):
        if match := re.fullmatch(r"(?:gres[:/])?gpu(?::.*?)??(?::(\d+))?", part.strip()):
            return int(match[1] or 1)
    return settings.gpus_per_node


def with_services(size: Size, settings: Settings) -> tuple[Size, str | None]:
    """Return the size on a cluster, and a note if GPUs will sit idle. Slurm gives each of a job's nodes the same."""
    size = services.with_room(size, settings)
    if size.service_nodes and (options := task_options(settings)):
        raise Refused(
            f"{', '.join(options)} would count the services' nodes too. Set hydra.launcher.tasks_per_node instead."
        )
    used = size.gpus_per_node * size.nodes
    used += sum(service.gpus * max(1, service.nodes) for service in settings.services_by_name.values())
    idle = size.most_gpus * size.all_nodes - used
    if not idle:
        return size, None
    return size, (
        f"warning: Slurm gives each of the job's {size.all_nodes} nodes the same {size.most_gpus} GPU(s), so {idle} "
        "will sit idle. To avoid that, give each service that uses GPUs its own nodes, with as many GPUs as the "
        "ranks have on a node"
    )


def require_even_division(size: Size) -> None:
    if size.gpus_per_node % size.tasks_per_node:
        raise Refused(
            f"{size.gpus_per_node} GPU(s) cannot be divided evenly among {size.tasks_per_node} ranks. "
            "Change hydra.launcher.tasks_per_node or hydra.launcher.gpus_per_node."
        )
