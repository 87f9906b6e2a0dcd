"""The process group: joining it, and the few values that the helpers exchange through it."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from orchestrate.util import environment

T = TypeVar("T")


@dataclass(frozen=True)
class Rank:
    rank: int
    local_rank: int  # The place among the ranks of its node, whatever LOCAL_RANK says.
    world_size: int
    device: torch.device
    job_dir: Path
    parent: Path | None = None  # The folder of the job that this one was made `--from`.


def init() -> Rank:
    """Initialize the default process group, unless the program already has. It uses NCCL on a GPU, and else gloo.

    The result has `rank`, `local_rank`, `world_size`, `device`, `job_dir` and `parent`.
    """
    local_rank = int(os.environ.get(environment.LOCAL_RANK) or os.environ.get("LOCAL_RANK", "0"))
    device = _device(local_rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        options: dict[str, Any] = {"backend": "gloo"}
        if device.type == "cuda":
            options = {"backend": "nccl", "device_id": device}
        if "RANK" not in os.environ:
            options |= {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group(**options)
    parent = Path(os.environ[environment.PARENT]) if environment.PARENT in os.environ else None
    return Rank(dist.get_rank(), local_rank, dist.get_world_size(), device, job_dir(), parent)


def _device(local_rank: int) -> torch.device:
    launched = environment.OWN_GPUS in os.environ
    index = environment.own_device_index(os.environ) if launched else local_rank
    if index is not None and torch.cuda.is_available():
        return torch.device("cuda", index)
    if launched and index is not None and (torch.version.cuda or torch.version.hip):
        raise RuntimeError(
            f"this rank was given GPU {os.environ[environment.OWN_GPUS]}, but CUDA cannot use it: {_cuda_error()}\n"
            "To train on the CPU, set hydra.launcher.gpus_per_node=0."
        )
    return torch.device("cpu")


def _cuda_error() -> str:
    """`is_available` only warns of its reason, which tells a faulty install from a faulty node."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return str(error)
    return "torch finds no device"


def job_dir() -> Path:
    """Return the job's folder or, outside a launch, the working directory."""
    return Path(os.environ.get(environment.JOB_DIR) or Path.cwd())


def position() -> tuple[int, int]:
    """Return the rank and the world size. Join the group if there are other ranks and the program has not."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        init()
    if dist.is_initialized():
        return (dist.get_rank(), dist.get_world_size())
    return (0, 1)


@functools.cache
def _side_group(world: object, purpose: str = "") -> Any:
    """On the CPU, so it never waits for the GPU; and patient, as one rank may be downloading."""
    return dist.new_group(backend="gloo", timeout=timedelta(hours=24))


def for_saving() -> Any:
    """Return a group of its own for writing shards, as another thread may do that."""
    return _side_group(dist.group.WORLD, "saving")


def from_rank_zero(value: T) -> T:
    box = [value]
    if position()[1] > 1:
        dist.broadcast_object_list(box, src=0, group=_side_group(dist.group.WORLD))
    return box[0]


def from_all_ranks(value: T) -> list[T]:
    values = [value] * position()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value, group=_side_group(dist.group.WORLD))
    return values


def to_rank_zero(value: T) -> list[T]:
    """Return all ranks' values on rank 0, and an empty list on the others."""
    rank, world_size = position()
    values = [value] * world_size if rank == 0 else []
    if world_size > 1:
        dist.gather_object(value, values or None, dst=0, group=_side_group(dist.group.WORLD))
    return values


def true_everywhere(flag: bool) -> bool:
    votes = torch.tensor([int(flag)], device="cpu")
    if position()[1] > 1:
        dist.all_reduce(votes, dist.ReduceOp.MIN, group=_side_group(dist.group.WORLD))
    return bool(votes)


@contextlib.contextmanager
def rank_zero_first() -> Iterator[None]:
    """Run a `with` block on rank 0 first, and then on the other ranks, so that only one of them downloads a file."""
    true_everywhere(True)  # The first call makes the side group, for which every rank is needed.
    if position()[0] != 0:
        true_everywhere(True)
    yield
    if position()[0] == 0:
        true_everywhere(True)
