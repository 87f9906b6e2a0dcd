"""What a model holds beside its `state_dict()`: which parameters are frozen, and gradients that wait for a step."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch

# One of the gradients that each optimizer has last stepped with, and its version.
_used: "weakref.WeakKeyDictionary[torch.optim.Optimizer, tuple[Any, int] | None]" = weakref.WeakKeyDictionary()


class Unsaved:
    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._models = {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}
        self._optimizers = [part for part in parts.values() if isinstance(part, torch.optim.Optimizer)]
        self._learned = {name: parameter.requires_grad for name, parameter in self._parameters().items()}
        for optimizer in self._optimizers:
            if optimizer not in _used and hasattr(optimizer, "_optimizer_step_post_hooks"):
                _used[optimizer] = None
                optimizer.register_step_post_hook(_note_step)

    def state(self) -> dict[str, Any]:
        parameters = self._parameters()
        gradients = {}
        if any(map(_has_unused_gradients, self._optimizers)):
            dense = {name: each.grad for name, each in parameters.items() if type(each.grad) is torch.Tensor}
            gradients = {name: each.to("cpu", copy=True) for name, each in dense.items() if each.any()}
        changed = {
            name: each.requires_grad
            for name, each in parameters.items()
            if each.requires_grad != self._learned.get(name)
        }
        return {"gradients": gradients, "requires_grad": changed}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, parameter in self._parameters().items():
            if name in state.get("requires_grad", {}):
                parameter.requires_grad_(state["requires_grad"][name])
            if name in state.get("gradients", {}) and self._optimizers:
                parameter.grad = state["gradients"][name].to(parameter.device, parameter.dtype)

    def _parameters(self) -> dict[str, torch.nn.Parameter]:
        return {name: each for part, model in self._models.items() for name, each in model.named_parameters(part)}


def _note_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    gradient = _first_gradient(optimizer)
    _used[optimizer] = None if gradient is None else (weakref.ref(gradient), gradient._version)


def _has_unused_gradients(optimizer: torch.optim.Optimizer) -> bool:
    gradient = _first_gradient(optimizer)
    used = _used.get(optimizer)
    if gradient is None:
        return False
    return used is None or used[0]() is not gradient or used[1] != gradient._version


def _first_gradient(optimizer: torch.optim.Optimizer) -> torch.Tensor | None:
    gradients = (parameter.grad for each in optimizer.param_groups for parameter in each["params"])
    return next((gradient for gradient in gradients if gradient is not None), None)
