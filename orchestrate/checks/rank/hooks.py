"""Where the checks' events come from: torch's global hooks where it has them, and wrappers elsewhere.

No hook is put on a module's forward pass. That would change what torch.compile guards, and what a pickle holds.
Each hook does nothing while the compiler traces it, so the graphs are those of the program alone.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from orchestrate.checks.rank import torch_internals
from orchestrate.checks.rank.check import Training
from orchestrate.checks.rank.dispatcher import Dispatcher
from orchestrate.checks.rank.eval_mode import EvalMode
from orchestrate.checks.rank.gradients_kept import GradientsKept
from orchestrate.checks.rank.not_finite import NotFinite
from orchestrate.checks.rank.not_optimized import NotOptimized
from orchestrate.checks.rank.replicas import Replicas
from orchestrate.checks.rank.same_augmentation import SameAugmentation
from orchestrate.checks.rank.same_batches import SameBatches
from orchestrate.checks.rank.same_order import SameOrder
from orchestrate.checks.rank.zero_lr import ZeroLr
from orchestrate.checks.reports import Outbox

_OF_ANY_JOB = (NotFinite, NotOptimized, GradientsKept, EvalMode, ZeroLr, SameOrder)
_OF_SEVERAL_RANKS = (Replicas, SameBatches, SameAugmentation)

Function = Callable[..., Any]
# A wrapper's closure cannot hold the dispatcher: the compiler raises at an object there that it does not know.
_dispatcher: Dispatcher


def install(names: Collection[str], ranks: int) -> Callable[[], None]:
    """Start the checks of these names. Return the function to call at the program's end."""
    global _dispatcher
    training = Training(Outbox())
    kinds = [*_OF_ANY_JOB, *_OF_SEVERAL_RANKS] if ranks > 1 else _OF_ANY_JOB
    checks = [kind(training) for kind in kinds if kind.name in names]
    _dispatcher = Dispatcher(training)

    wrappers: list[tuple[Any, str, Callable[[Function], Function]]] = [
        (torch.autograd, "backward", _backward),
        (torch.nn.Module, "__setstate__", _module_copy),
        (torch.nn.Module, "eval", _eval),
        (torch.optim.Optimizer, "add_param_group", _add_param_group),
        (*torch_internals.NEXT_BATCH, _next_batch),
        (*torch_internals.NEXT_INDICES, _next_indices),
        (*torch_internals.NEW_ITERATOR, _new_iterator),
        (*torch_internals.NEW_EPOCH, _new_epoch),
    ]
    if ranks > 1:
        wrappers += [(DistributedDataParallel, "__init__", _ddp_init), (*torch_internals.BEFORE_DDP_FORWARD, _ddp_call)]
    replacements = [(owner, name, wrap(getattr(owner, name))) for owner, name, wrap in wrappers]
    for check in checks:
        if isinstance(check, SameAugmentation):
            owner, name = torch_internals.FETCH_IN_WORKER
            replacements.append((owner, name, check.watching(getattr(owner, name))))
    for function in (_call, _tell, _before_step, _after_step, _new_member):
        torch_internals.hide_from_compiler(function, with_callees=True)

    # All that may fail has been looked up, so torch is now changed in whole or not at all.
    for owner, name, wrapper in replacements:
        torch_internals.hide_from_compiler(wrapper, with_callees=False)
        setattr(owner, name, functools.wraps(getattr(owner, name))(wrapper))
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    register_module_parameter_registration_hook(_new_member)
    register_module_module_registration_hook(_new_member)
    return _dispatcher.at_the_end


def _call(method: str, *arguments: Any) -> Any:
    """Call a method of the dispatcher."""
    if is_dynamo_compiling():
        return None
    return getattr(_dispatcher, method)(*arguments)


def _tell(event: str, *arguments: Any) -> None:
    """Pass on an event of which the dispatcher itself needs no word."""
    if not is_dynamo_compiling() and _dispatcher.listeners[event]:
        _dispatcher.tell(event, *arguments)


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    _call("before_step", optimizer)


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    _call("after_step", optimizer)


def _new_member(module: Any, name: str, member: Any) -> None:
    _call("note_module", module)


def _backward(original: Function) -> Function:
    """`Tensor.backward` calls this function too."""

    def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_awaited = _call("before_backward", tensors, grad_tensors)
        result = original(tensors, grad_tensors, *args, **kwargs)
        if is_awaited:
            _tell("after_backward")
        return result

    return backward


def _module_copy(original: Function) -> Function:
    """A module that is copied or unpickled registers none of its parameters."""

    def __setstate__(self: Any, state: Any) -> None:
        original(self, state)
        _call("note_module", self)

    return __setstate__


def _eval(original: Function) -> Function:
    def eval(self: Any) -> Any:
        _tell("before_eval", self)
        return original(self)

    return eval


def _add_param_group(original: Function) -> Function:
    """Each optimizer's constructor calls this, so we know of one that has yet to step."""

    def add_param_group(self: Any, param_group: Any) -> None:
        original(self, param_group)
        _call("note_optimizer", self)

    return add_param_group


def _ddp_init(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _tell("after_wrapping", self)

    return __init__


def _ddp_call(original: Function) -> Function:
    def before_forward(self: Any, *inputs: Any, **kwargs: Any) -> Any:
        _tell("before_ddp_forward", self, (inputs, kwargs))
        return original(self, *inputs, **kwargs)

    return before_forward


def _next_batch(original: Function) -> Function:
    def __next__(self: Any) -> Any:
        try:
            batch = original(self)
        except StopIteration:
            _tell("after_batch", self, None)
            raise
        _tell("after_batch", self, batch)
        return batch

    return __next__


def _next_indices(original: Function) -> Function:
    def next_indices(self: Any) -> Any:
        indices = original(self)
        _tell("after_indices", self, indices)
        return indices

    return next_indices


def _new_iterator(original: Function) -> Function:
    def __init__(self: Any, loader: Any) -> None:
        original(self, loader)
        _tell("new_epoch", self)

    return __init__


def _new_epoch(original: Function) -> Function:
    def new_epoch(self: Any, *args: Any, **kwargs: Any) -> Any:
        _tell("new_epoch", self)
        return original(self, *args, **kwargs)

    return new_epoch
