"""Takes the sharded tensors out of a checkpoint for torch.distributed.checkpoint, and puts them back."""

import copy
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

Key = tuple[Any, ...]  # A path through the nested dicts and lists.
_PLACEHOLDER = "in the shards"


def is_sharded(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def shape_of(value: Any) -> list[int] | None:
    if _is_placeholder(value):
        return list(value["shape"])
    if isinstance(value, torch.Tensor):
        return list(value.shape)
    return None


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, dict) and _PLACEHOLDER in value


def _mapped(value: Any, change: Callable[[Key, Any], Any], key: Key = ()) -> Any:
    """Return a copy of the containers, with each tensor and placeholder changed."""
    if isinstance(value, torch.Tensor) or _is_placeholder(value):
        return change(key, value)
    if isinstance(value, dict):
        result = copy.copy(value)  # A copy keeps a state dict's class and its metadata.
        for name, item in value.items():
            result[name] = _mapped(item, change, (*key, name))
        return result
    if type(value) in (list, tuple):
        if value and isinstance(value[0], int | float) and not any(isinstance(item, torch.Tensor) for item in value):
            return copy.copy(value)
        return type(value)(_mapped(item, change, (*key, index)) for index, item in enumerate(value))
    return value


def split(parts: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the parts with a placeholder for each sharded tensor, and those tensors by name."""
    sharded: dict[str, Any] = {}

    def take(key: Key, tensor: Any) -> Any:
        if not is_sharded(tensor):
            return tensor
        name = ".".join(map(str, key))
        sharded[name] = tensor
        return {_PLACEHOLDER: name, "shape": list(tensor.shape), "dtype": tensor.dtype}

    return _mapped(parts, take), sharded


@torch.no_grad()
def staged(parts: dict[str, Any], buffers: dict[Key, Any]) -> dict[str, Any]:
    """Return a copy on the CPU, which training cannot change. `buffers` are used again, as new memory is slow."""

    def stage(key: Key, tensor: Any) -> Any:
        if _is_placeholder(tensor):
            return tensor
        buffer = buffers.get(key)
        if buffer is None or (buffer.shape, buffer.dtype, type(buffer)) != (tensor.shape, tensor.dtype, type(tensor)):
            buffers[key] = tensor.detach().to("cpu", copy=True)
        elif is_sharded(tensor):
            buffer.to_local().copy_(tensor.to_local())
        else:
            buffer.copy_(tensor)
        return buffers[key]

    copied: dict[str, Any] = _mapped(parts, stage)
    return copied


def write(sharded: dict[str, Any], folder: Path, process_group: Any) -> None:
    """Each rank writes and syncs its own shards. It returns once all have."""
    import torch.distributed.checkpoint as dcp

    class Writer(dcp.FileSystemWriter):
        def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
            """Do not look for an earlier save in this new folder: NFS would remember its metadata as missing."""
            return plan

    # To copy ahead, torch would take this thread's current stream, which in a new thread is one of GPU 0.
    writer = Writer(folder, per_thread_copy_ahead=0)
    try:
        dcp.save(sharded, storage_writer=writer, process_group=process_group)
    except dcp.CheckpointException as error:  # A BaseException, which wraps each rank's own.
        raise next(iter(error.failures.values()))[0] from None


def joined(saved: dict[str, Any], parts: Mapping[str, Any], folder: Path | None) -> dict[str, Any]:
    """Return the saved state of those parts, with each tensor laid out as the part has it now."""
    states = {name: part.state_dict() for name, part in parts.items()}
    to_load: dict[str, Any] = {}

    def lay_out(key: Key, value: Any) -> Any:
        like = _counterpart(parts[key[0]], states[key[0]], key[1:])
        is_to_shard = is_sharded(like) and list(like.shape) == shape_of(value)
        if _is_placeholder(value):
            if is_to_shard:
                empty = torch.empty_like(like, dtype=value["dtype"])
            else:
                empty = torch.empty(value["shape"], dtype=value["dtype"])
            to_load[value[_PLACEHOLDER]] = empty
            return empty
        if is_to_shard:
            distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
            return distribute(value, like.device_mesh, like.placements, src_data_rank=None)
        return value

    laid_out: dict[str, Any] = _mapped({name: saved[name] for name in parts}, lay_out)
    if to_load:
        import torch.distributed.checkpoint as dcp

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(to_load, checkpoint_id=folder, no_dist=True)  # Each rank reads what it needs by itself.
    return laid_out


def _counterpart(part: Any, state: Any, key: Key) -> Any:
    """Return the tensor whose layout a saved one must take. A new optimizer has only its parameters to go by."""
    if isinstance(part, torch.optim.Optimizer) and len(key) > 2 and key[0] == "state":
        parameters = [parameter for each in part.param_groups for parameter in each["params"]]
        if key[1] < len(parameters):
            return parameters[key[1]]
        return None
    try:
        for name in key:
            state = state[name]
    except (LookupError, TypeError):
        return None
    return state
