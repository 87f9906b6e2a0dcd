"""Reads how many ranks and GPUs a job asks for. These functions are pure."""

import re
from typing import Any

from orchestrate.runs.records import Size
from orchestrate.runs.settings import AUTO, Settings
from orchestrate.util.errors import Refused

SIZE_KEYS = ("nodes", "tasks_per_node", "gpus_per_node", "gpus_per_task", "gres")


def as_asked(settings: Settings) -> Size:
    tasks, gpus, per_task = settings.tasks_per_node, gpus_asked(settings), settings.gpus_per_task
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


def gpus_asked(settings: Settings) -> Any:
    """Return a number of GPUs on each node, or auto, or None."""
    for part in (settings.gres or "").split(","):
        if match := re.fullmatch(r"(?:gres[:/])?gpu(?::.*?)??(?::(\d+))?", part.strip()):
            return int(match[1] or 1)
    return settings.gpus_per_node


def require_even_division(size: Size) -> None:
    if size.gpus_per_node % size.tasks_per_node:
        raise Refused(
            f"{size.gpus_per_node} GPU(s) cannot be divided evenly among {size.tasks_per_node} ranks. "
            "Change hydra.launcher.tasks_per_node or hydra.launcher.gpus_per_node."
        )
