"""Gives DDP the gradient buckets that it had at an interruption. All ranks call the same functions.

DDP lays its buckets out anew after its first step, in the order in which the gradients came. With three or more ranks
the layout decides the order of each sum, so the first resumed step would round differently.
"""

import gc
import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

_wrappers: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()
_orders: "weakref.WeakKeyDictionary[DistributedDataParallel, list[int]]" = weakref.WeakKeyDictionary()


def wrapper_of(model: Any) -> DistributedDataParallel | None:
    """Return the DDP around a model, where its layout matters."""
    if not (torch.distributed.is_initialized() and torch.distributed.get_world_size() > 2):
        return None
    if not any(each.module is model for each in _wrappers):
        found = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
        _wrappers.update(each for each in found if hasattr(each, "reducer"))
    return next((each for each in _wrappers if each.module is model), None)


def order(ddp: Any) -> list[int]:
    """Return the positions of the parameters, in the order of the buckets that the next step would use."""
    if not isinstance(ddp, DistributedDataParallel) or ddp.process_group.size() < 3:
        return []
    if ddp.find_unused_parameters or ddp.static_graph:  # The first keeps its layout; the second must see a real step.
        return []
    if ddp.reducer._rebuild_buckets():  # The next forward pass would do this.
        ddp._has_rebuilt_buckets = True
    if not ddp._has_rebuilt_buckets:
        return []
    if ddp not in _orders:  # Asking takes as much memory as the gradients do, and the answer no longer changes.
        positions = {parameter.data_ptr(): index for index, parameter in enumerate(ddp.parameters())}
        buckets = ddp.reducer._get_zeros_like_grad_buckets()
        _orders[ddp] = [positions[parameter.data_ptr()] for bucket in buckets for parameter in bucket.parameters()]
    return _orders[ddp]


def restore(ddp: Any, positions: list[int]) -> None:
    """Send zero gradients in that order. The model does not run, so it draws no random numbers."""
    if not positions or not isinstance(ddp, DistributedDataParallel) or ddp._has_rebuilt_buckets:
        return
    parameters = list(ddp.parameters())
    before = [(parameter.grad, parameter.requires_grad) for parameter in parameters]
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    for position in positions:
        parameter = parameters[position].requires_grad_()
        parameter.grad = None
        parameter.backward(torch.zeros_like(parameter))
    for parameter, (gradient, requires_grad) in zip(parameters, before, strict=True):
        parameter.grad = gradient
        parameter.requires_grad_(requires_grad)
