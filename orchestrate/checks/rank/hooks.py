"""Where the checks' events come from: torch's global hooks where it has them, and wrappers elsewhere.

No hook is put on a module's forward pass. That would change what torch.compile guards, and what a pickle holds.
Each hook does nothing while the compiler traces it, so the graphs are those of the program alone.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook as on_new_child
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_parameter
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from orchestrate.checks.rank import torch_internals
from orchestrate.checks.rank.check import Progress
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


def install(names: Collection[str], ranks: int) -> Callable[[], None]:
    """Start the checks of these names. Return the function to call at the program's end."""
    outbox = Outbox()
    progress = Progress()
    kinds = [*_OF_ANY_JOB, *_OF_SEVERAL_RANKS] if ranks > 1 else _OF_ANY_JOB
    checks = [kind(outbox, progress) for kind in kinds if kind.name in names]
    dispatcher = Dispatcher(checks, progress)

    wrappers: list[tuple[Any, str, Callable[[Function, Dispatcher], Function]]] = [
        (torch.autograd, "backward", _backward),
        (torch.nn.Module, "__setstate__", _module_copy),
        (torch.nn.Module, "eval", _eval),
        (torch.optim.Optimizer, "add_param_group", _add_param_group),
        (*torch_internals.NEXT_BATCH, _next_batch),
        (*torch_internals.NEXT_INDICES, _next_indices),
        (*torch_internals.NEW_EPOCH, _new_epoch),
    ]
    if ranks > 1:
        wrappers += [(DistributedDataParallel, "__init__", _ddp_init), (DistributedDataParallel, "forward", _ddp_call)]
    replacements = [(owner, name, wrap(getattr(owner, name), dispatcher)) for owner, name, wrap in wrappers]
    for check in checks:
        if isinstance(check, SameAugmentation):
            owner, name = torch_internals.FETCH_IN_WORKER
            replacements.append((owner, name, check.watching(getattr(owner, name))))
    torch_internals.hide_from_compiler(_outside_graphs, with_callees=True)

    # All that may fail has been looked up, so torch is now changed in whole or not at all.
    for owner, name, wrapper in replacements:
        torch_internals.hide_from_compiler(wrapper, with_callees=False)
        setattr(owner, name, functools.wraps(getattr(owner, name))(wrapper))
    _register_global_hooks(dispatcher)
    return functools.partial(dispatcher.handle, dispatcher.at_the_end)


def _outside_graphs(function: Function, *arguments: Any) -> Any:
    if torch.compiler.is_compiling():
        return None
    return function(*arguments)


def _register_global_hooks(dispatcher: Dispatcher) -> None:
    def before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        _outside_graphs(dispatcher.handle, dispatcher.before_step, optimizer)

    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        _outside_graphs(dispatcher.handle, dispatcher.after_step, optimizer)

    def new_member(module: Any, name: str, member: Any) -> None:
        _outside_graphs(dispatcher.note_module, module)

    for hook in (before_step, after_step, new_member):
        torch_internals.hide_from_compiler(hook, with_callees=True)
    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)
    on_new_parameter(new_member)
    on_new_child(new_member)


def _backward(original: Function, dispatcher: Dispatcher) -> Function:
    """`Tensor.backward` calls this function too."""

    def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not _outside_graphs(dispatcher.enter_backward):
            return original(tensors, grad_tensors, *args, **kwargs)
        try:
            _outside_graphs(dispatcher.handle, dispatcher.before_backward, tensors, grad_tensors)
            result = original(tensors, grad_tensors, *args, **kwargs)
        finally:
            _outside_graphs(dispatcher.leave_backward)
        _outside_graphs(dispatcher.handle, dispatcher.tell, "after_backward")
        return result

    return backward


def _module_copy(original: Function, dispatcher: Dispatcher) -> Function:
    """A module that is copied or unpickled registers none of its parameters."""

    def __setstate__(self: Any, state: Any) -> None:
        original(self, state)
        _outside_graphs(dispatcher.note_module, self)

    return __setstate__


def _eval(original: Function, dispatcher: Dispatcher) -> Function:
    def eval(self: Any) -> Any:
        _outside_graphs(dispatcher.handle, dispatcher.tell, "before_eval", self)
        return original(self)

    return eval


def _add_param_group(original: Function, dispatcher: Dispatcher) -> Function:
    """Each optimizer's constructor calls this, so we know of one that has yet to step."""

    def add_param_group(self: Any, param_group: Any) -> None:
        original(self, param_group)
        _outside_graphs(dispatcher.note_optimizer, self)

    return add_param_group


def _ddp_init(original: Function, dispatcher: Dispatcher) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _outside_graphs(dispatcher.handle, dispatcher.tell, "after_wrapping", self)

    return __init__


def _ddp_call(original: Function, dispatcher: Dispatcher) -> Function:
    def forward(self: Any, *inputs: Any, **kwargs: Any) -> Any:
        _outside_graphs(dispatcher.handle, dispatcher.before_ddp_forward, self, (inputs, kwargs))
        return original(self, *inputs, **kwargs)

    return forward


def _next_batch(original: Function, dispatcher: Dispatcher) -> Function:
    def __next__(self: Any) -> Any:
        try:
            batch = original(self)
        except StopIteration:
            _outside_graphs(dispatcher.handle, dispatcher.tell, "after_batch", self, None)
            raise
        _outside_graphs(dispatcher.handle, dispatcher.tell, "after_batch", self, batch)
        return batch

    return __next__


def _next_indices(original: Function, dispatcher: Dispatcher) -> Function:
    def next_indices(self: Any) -> Any:
        indices = original(self)
        _outside_graphs(dispatcher.handle, dispatcher.tell, "after_indices", self, indices)
        return indices

    return next_indices


def _new_epoch(original: Function, dispatcher: Dispatcher) -> Function:
    def new_epoch(self: Any, *args: Any, **kwargs: Any) -> Any:
        _outside_graphs(dispatcher.handle, dispatcher.tell, "new_epoch", self)
        return original(self, *args, **kwargs)

    return new_epoch
