"""Finds the hooks that the program has put on its layers, parameters and optimizers."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from orchestrate.training.objects.variables import Root, is_programs
from orchestrate.util import stacks

_TABLES = ["_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"]
_TABLES += ["_post_accumulate_grad_hooks", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"]


@dataclass(frozen=True)
class Hook:
    function: Any
    table: dict[int, Any]
    key: int


def of(roots: Mapping[str, Root]) -> dict[str, Hook]:
    """Return each under a name that is the same in every attempt."""
    found: dict[str, Hook] = {}
    for place, owner in _owners(roots):
        for table in filter(None, (getattr(owner, name, None) for name in _TABLES)):
            for key, function in table.items():
                if name := _programs_name(function):
                    name = f"{name} of {place}"
                    while name in found:
                        name += "'"
                    found[name] = Hook(function, table, key)
    return found


def _owners(roots: Mapping[str, Root]) -> Iterator[tuple[str, Any]]:
    for name, root in roots.items():
        if isinstance(root.value, torch.nn.Module):
            yield from root.value.named_modules(prefix=name)
            yield from root.value.named_parameters(prefix=name)
        elif isinstance(root.value, torch.optim.Optimizer):
            yield name, root.value


def _programs_name(hook: Any) -> str | None:
    function = hook.func if isinstance(hook, functools.partial) else hook
    if code := getattr(function, "__code__", None):
        return code.co_name if stacks.is_users(code.co_filename) else None
    return type(function).__name__ if is_programs(type(function)) else None
