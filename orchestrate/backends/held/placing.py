"""Fits a job to an allocation, and chooses its nodes. These functions are pure."""

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from orchestrate.backends.held.granted import Granted, Node
from orchestrate.backends.held.messages import Needs
from orchestrate.backends.local import sizing as on_one_node
from orchestrate.backends.protocol import Sizing
from orchestrate.backends.slurm import scheduler
from orchestrate.runs import services
from orchestrate.runs.records import Job, Size
from orchestrate.runs.settings import Settings
from orchestrate.util.errors import Refused

_ANY_NUMBER = 1 << 20


def fit(settings: Settings, granted: Granted, sizing: Sizing, may_shrink: bool) -> tuple[Size, str | None]:
    """Size the job as `-l` does on each of its nodes. With `may_shrink`, sizes from a file may be lowered too."""
    if sizing.before and choose(_needs(sizing.before, settings), granted.nodes, []):
        return sizing.before, None
    by_size = sorted(granted.nodes.values(), key=lambda node: (node.gpus, node.cores), reverse=True)
    smallest = by_size[: settings.nodes][-1]
    machine = on_one_node.Machine(smallest.cores, smallest.gpus, smallest.gpus)
    room = services.with_room(Size(settings.nodes, 1, 0), settings)
    is_too_wide = room.all_nodes > len(by_size) and "nodes" not in sizing.typed
    if may_shrink and (room.all_nodes == 1 or is_too_wide):
        with contextlib.suppress(Refused):  # `require_room` refuses with the allocation's sizes.
            return on_one_node.fit(settings, machine, sizing)
    if _wants_gpus(settings, smallest):  # Only `auto` is bounded, by the idle ones.
        machine = replace(machine, gpus=_ANY_NUMBER, idle_gpus=max(1, smallest.gpus - room.service_gpus))
    ranks = on_one_node.fit(replace(settings, nodes=1, services={}), machine, Sizing(sizing.jobs))[0]
    size = replace(ranks, nodes=settings.nodes, cores_per_task=_cores(settings, ranks, smallest))
    return services.with_room(size, settings), None


def _wants_gpus(settings: Settings, node: Node) -> bool:
    """Where the allocation has none, only a job that gives a number does."""
    return bool(node.gpus or settings.gpus_per_task or settings.gres or isinstance(settings.gpus_per_node, int))


def _cores(settings: Settings, size: Size, node: Node) -> int:
    """A job's threads must not depend on what else runs in the allocation, so it has its GPUs' share of the cores."""
    share = node.cores
    if size.gpus_per_node and node.gpus:
        share = node.cores * size.gpus_per_node // (node.gpus * settings.jobs_per_gpu)
    elif not settings.cpus_per_task:
        return 1
    return max(1, min(settings.cpus_per_task or share, share // size.tasks_per_node))


def require_room(job: Job, granted: Granted) -> None:
    if not choose(_needs(job.size, job.settings), granted.nodes, []):
        raise Refused(
            f"job {job.number} needs {job.size}, and Slurm job {granted.id} has {granted}. "
            "Lower -n, --nodes or hydra.launcher.gpus_per_node, or get a larger allocation."
        )


def needs_of(job: Job, granted: Granted, runs_setup: bool) -> Needs:
    with_its_limit = replace(job, settings=replace(job.settings, timeout_min=granted.limit_min))
    setup = job.settings.setup if runs_setup else None
    return replace(_needs(job.size, job.settings), setup=setup or [], warning_s=scheduler.warning_s(with_its_limit))


def _needs(size: Size, settings: Settings) -> Needs:
    gpus = [size.gpus_per_node] * size.nodes + [size.service_node_gpus] * size.service_nodes
    gpus[0] += size.service_gpus
    cores = 0 if size.gpus_per_node else size.tasks_per_node * (size.cores_per_task or 1)
    return Needs(gpus, settings.jobs_per_gpu, cores, settings.array_parallelism, [], 0)


def choose(
    needs: Needs, nodes: Mapping[str, Node], running: Sequence[tuple[Needs, list[str]]], avoided: Collection[str] = ()
) -> list[str] | None:
    """Return a node for each of the job's, or None. `running` has each other job with its nodes.

    The fullest nodes come first, which keeps whole ones free for large jobs.
    """
    free_gpus = {name: float(node.gpus) for name, node in nodes.items()}
    used_cores = dict.fromkeys(nodes, 0)
    for other, names in running:
        for name, count in zip(names, other.gpus, strict=True):
            free_gpus[name] -= count / other.sharers
            used_cores[name] += other.cores

    def has_room(name: str, count: int) -> bool:
        has_gpus = count <= nodes[name].gpus and count / needs.sharers <= free_gpus[name] + 1e-9
        has_cores = not (needs.cores and used_cores[name]) or used_cores[name] + needs.cores <= nodes[name].cores
        return has_gpus and has_cores and name not in avoided

    chosen: dict[int, str] = {}
    for index, count in sorted(enumerate(needs.gpus), key=lambda pair: -pair[1]):
        fitting = [name for name in nodes if name not in chosen.values() and has_room(name, count)]
        if not fitting:
            return None
        chosen[index] = min(fitting, key=lambda name: math.ceil(free_gpus[name]) if count else 0)
    return [chosen[index] for index in range(len(needs.gpus))]


def at_once(needs: Needs, nodes: Mapping[str, Node]) -> int:
    """Return how many such jobs run together in an allocation that has no others."""
    running: list[tuple[Needs, list[str]]] = []
    while len(running) < needs.parallelism and (names := choose(needs, nodes, running)):
        running.append((needs, names))
    return max(1, len(running))
