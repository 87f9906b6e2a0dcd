"""The checks' every use of torch's private names. tests/checks/test_torch_internals.py fails when one has moved."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch

# The owner and the name of each private function that `hooks.py` wraps.
NEXT_BATCH = (dataloader._BaseDataLoaderIter, "__next__")
NEXT_INDICES = (dataloader._BaseDataLoaderIter, "_next_index")
NEW_ITERATOR = (dataloader._BaseDataLoaderIter, "__init__")
NEW_EPOCH = (dataloader._BaseDataLoaderIter, "_reset")
FETCH_IN_WORKER = (fetch._MapDatasetFetcher, "fetch")
# The compiler treats a module whose `forward` is not torch's own in another way, so that stays as it is.
BEFORE_DDP_FORWARD = (torch.nn.parallel.DistributedDataParallel, "_pre_forward")

_AVERAGING_HOOKS = ("ddp_comm_hooks.default_hooks", "ddp_comm_hooks.powerSGD_hook")


def hide_from_compiler(function: Callable[..., Any], with_callees: bool) -> None:
    """Keep torch.compile from compiling a function that runs between two graphs, as it does for torch's own.

    `torch.compiler.disable` would break a graph that has the call within it, and takes two seconds to import.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    strategy = frames._FrameExecStrategy(skip, skip if with_callees else frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_dispatch_mode() -> bool:
    """Return whether a tracer or a counter sees each of this thread's operations."""
    return torch._C._len_torch_dispatch_stack() > 0


def own_parameters(module: Any) -> Iterable[tuple[str, Any]]:
    """`named_parameters` is ten times as slow, and a model may override it."""
    return [(name, each) for name, each in vars(module).get("_parameters", {}).items() if each is not None]


def children(module: Any) -> Iterable[tuple[str, Any]]:
    return [(name, each) for name, each in vars(module).get("_modules", {}).items() if each is not None]


def is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def local_shard(dtensor: Any) -> Any:
    """`to_local` would add a node to the autograd graph."""
    return dtensor._local_tensor


def may_differ_by_design(ddp: Any) -> bool:
    """Return whether the program has changed how DDP averages, or lets its ranks take different numbers of steps."""
    if ddp._join_config.enable:
        return True
    return any(not getattr(hook, "__module__", "").endswith(_AVERAGING_HOOKS) for hook, _ in ddp._comm_hooks)


def dataset_of(iterator: Any) -> Any:
    return iterator._dataset


def sampler_of(iterator: Any) -> Any:
    """Return the batch sampler, or the sampler of a loader that makes no batches."""
    return iterator._index_sampler


def workers_seed(iterator: Any) -> int | None:
    """Return the seed of the loader's first worker, or None if it has no workers."""
    return iterator._base_seed if iterator._num_workers else None
