"""The program's modules and optimizers, which are held weakly, and a view of them for the span of one sample.

Tensors are known only by their ids. Even a weak reference to one would make `torch.utils.swap_tensors` raise.
"""

import functools
import inspect
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from orchestrate.checks.rank import torch_internals

_WRAPPERS = ("DistributedDataParallel", "DataParallel", "OptimizedModule")
_DROPOUT_RATES = ("p", "dropout", "attention_dropout", "drop_prob")


class Registry:
    def __init__(self) -> None:
        # A module that is a dataclass has no hash.
        self.modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Models:
    """A view of all modules as they are now. It holds them strongly, so no check may keep it."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    @functools.cached_property
    def modules(self) -> list[Any]:
        """Return all that have parameters or children."""
        return list(self._registry.modules.values())

    @functools.cached_property
    def parameters(self) -> dict[int, tuple[Any, Any, str]]:
        """Return, by its id, each parameter with its module and its name there."""
        found = {}
        for members_of in (_unregistered_parameters, torch_internals.own_parameters):  # The later one wins.
            for module in self.modules:
                for name, parameter in members_of(module):
                    found[id(parameter)] = (parameter, module, name)
        return found

    @functools.cached_property
    def optimized(self) -> dict[int, Any]:
        """Return, by its id, each tensor that some optimizer has."""
        optimizers = list(self._registry.optimizers.values())
        return {id(each): each for optimizer in optimizers for each in parameters_of(optimizer)}

    @functools.cached_property
    def _parents(self) -> dict[int, tuple[Any, str]]:
        return {
            id(child): (module, name)
            for module in self.modules
            if not _is_wrapper(module)
            for name, child in torch_internals.children(module)
        }

    def owner(self, parameter: Any) -> Any:
        """Return the module that has the parameter, or None."""
        found = self.parameters.get(id(parameter))
        return found[1] if found else None

    def root(self, module: Any) -> Any:
        """Return the whole model of which a module is part, without the wrappers of DDP and torch.compile."""
        return self._path(module)[0]

    def name(self, parameter: Any) -> str:
        """Return words such as `Net.head.weight`."""
        if id(parameter) not in self.parameters:
            return f"a tensor of shape {list(parameter.shape)}"
        _, module, name = self.parameters[id(parameter)]
        root, path = self._path(module)
        return ".".join([type(root).__name__, *path, name])

    def _path(self, module: Any) -> tuple[Any, list[str]]:
        path: list[str] = []
        seen = set()
        while id(module) in self._parents and id(module) not in seen:  # A module may hold its own parent.
            seen.add(id(module))
            module, name = self._parents[id(module)]
            path.insert(0, name)
        return module, path


def _unregistered_parameters(module: Any) -> Iterable[tuple[str, Any]]:
    """Return those that a module keeps in a plain list, where `parameters()` does not find them."""
    if type(module).__module__.startswith("torch."):
        return []
    found = []
    for name, members in vars(module).items():
        if type(members) is list and members and type(members[0]) is torch.nn.Parameter:
            found += [(f"{name}[{index}]", each) for index, each in enumerate(members)]
    return [(name, each) for name, each in found if type(each) is torch.nn.Parameter]


def _is_wrapper(module: Any) -> bool:
    return type(module).__name__ in _WRAPPERS


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in vars(optimizer).get("param_groups", ()) for each in group["params"]]


def parts_of(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield the model and each module within it, with the prefix of its parameters' names."""
    waiting = [("", model)]
    seen = set()
    while waiting:
        prefix, module = waiting.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield prefix, module
            waiting += reversed([(f"{prefix}{name}.", child) for name, child in torch_internals.children(module)])


def mode_dependent_parts(models: Iterable[Any]) -> list[Any]:
    """Return the modules that compute something else in eval mode, such as dropout and batch norm."""
    return [module for model in models for _, module in parts_of(model) if _depends_on_mode(module)]


def _depends_on_mode(module: Any) -> bool:
    if 0 in _dropout_rates(module):
        return False
    forward = inspect.getattr_static(type(module), "forward", None)  # A scripted module's raises if it is looked up.
    return inspect.isfunction(forward) and "training" in inspect.unwrap(forward).__code__.co_names


def has_dropout(model: Any) -> bool:
    return any(module.training and any(_dropout_rates(module)) for _, module in parts_of(model))


def _dropout_rates(module: Any) -> list[float]:
    rates = [vars(module).get(name) for name in _DROPOUT_RATES]
    return [rate for rate in rates if isinstance(rate, int | float)]
