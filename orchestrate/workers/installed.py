"""The state of Python and of installed packages. A worker from the server is not sent it, but compared."""

import csv
import decimal
import enum
import importlib
import locale
import os
import random
import sys
import threading
import time
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy
import torch

from orchestrate.util import stacks
from orchestrate.util.randomness import GENERATORS
from orchestrate.workers import client, variables
from orchestrate.workers.payload import Unsendable

_MOST_ITEMS = 2000
_PLACE_OF_A_MODULE = ("__file__", "__cached__", "__path__")  # Ours may come from the installed package or a copy.
# Packages that keep counters and caches in their globals, which no batch depends on. A worker is sent Hydra's config.
_BUSY_PACKAGES = {"torch", "orchestrate", "hydra", "omegaconf", "__main__", *sys.stdlib_module_names}


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # The program has set it for each backend.
        return "mixed"


# A worker sets these for itself before it runs any of the program's code.
_SET_IN_WORKER = (random.seed.__self__, numpy.random.rand.__self__, torch.default_generator, os.environ)  # type: ignore[attr-defined]
_SETTINGS: dict[str, Callable[[], object]] = {
    "numpy's handling of errors": numpy.geterr,
    "numpy's print options": numpy.get_printoptions,
    "the decimal context": lambda: (decimal.getcontext().prec, decimal.getcontext().rounding),
    "the locale": lambda: locale.setlocale(locale.LC_ALL),
    "the time zone": lambda: time.tzname,
    "the recursion limit": sys.getrecursionlimit,
    "csv's field size limit": csv.field_size_limit,
    "the warnings that raise": lambda: [each for each in warnings.filters if each[0] == "error"],
    "the flushing of denormal numbers": lambda: sys.float_info.min / 2 == 0,
    "torch's default device": torch.get_default_device,
    "torch's inference mode": torch.is_inference_mode_enabled,
    "torch's autocast": lambda: torch.is_autocast_enabled("cpu"),
    "torch's deterministic mode": torch.are_deterministic_algorithms_enabled,
    "torch's matmul precision": _matmul_precision,
    "the use of oneDNN": lambda: torch.backends.mkldnn.enabled,
}

State = dict[tuple[str, ...], str]  # The key is a setting's name alone, or the path from a module to an attribute.


def is_ours(module: str) -> bool:
    return module.partition(".")[0] == "orchestrate"


def reduce_by_reference(obj: Any) -> Any:
    """Return a reduction to the server's own object, if `obj` is a global of an installed module there.

    A copy of a global generator would never be seeded in the worker, and a copy of a sentinel is another object.
    """
    if isinstance(obj, numpy.ndarray | torch.Tensor | torch.dtype | torch.layout | enum.Enum) or callable(obj):
        return None
    homes = [type(obj).__module__]
    if isinstance(obj, GENERATORS):
        homes = list(sys.modules)
    for name in homes:
        module = client.module_in_server(name)
        if not isinstance(module, types.ModuleType) or _is_users(module):
            continue
        for attribute, value in list(vars(module).items()):
            if value is obj:
                is_sentinel = type(obj).__bases__ == (object,) and getattr(obj, "__dict__", None) == {}
                is_compared = not (is_sentinel or any(obj is each for each in _SET_IN_WORKER))
                return _global_of, (name, attribute, variables.Fingerprint(obj).checksum if is_compared else None)
    return None


def _global_of(module: str, attribute: str, checksum: int | None) -> Any:
    """Runs in the worker."""
    value = getattr(importlib.import_module(module), attribute)
    if checksum is not None and variables.Fingerprint(value).checksum != checksum:
        raise Unsendable(f"{module}.{attribute} has changed since the imports")
    return value


def describe_state(users_variables: Iterable[variables.Variable], needed: Iterable[str]) -> State:
    """Describe the settings, what the user's code names of any package, and the data of those in `needed`."""
    values = [variable.value for variable in users_variables]
    codes = [frame.f_code for frame in stacks.walk(sys._getframe())]
    codes += [value.__code__ for value in values if type(value) is types.FunctionType]
    names = {
        name
        for code in codes
        if stacks.is_users(code.co_filename)
        for nested in variables.nested_code(code)
        for name in nested.co_names
    }
    state: State = {(name,): repr(read()) for name, read in _SETTINGS.items()}
    owners = [*values, *(sys.modules[name] for name in names if name in sys.modules)]
    seen = {id(sys)}  # What matters of `sys` is restored in the worker.
    for owner in owners:
        if id(owner) in seen:
            continue
        path = _path_of_installed(owner)
        if not path:
            continue
        seen.add(id(owner))
        for name in names & vars(owner).keys():
            if is_ours(path[0]) and name in _PLACE_OF_A_MODULE:
                continue
            value = vars(owner)[name]
            owners.append(value)
            if not isinstance(value, types.ModuleType):
                state[(*path, name)] = _describe(value)
    return state | _data_of({name.partition(".")[0] for name in needed} - _BUSY_PACKAGES)


def _data_of(packages: set[str]) -> State:
    """A package's settings may be in any global of any of its modules, as pandas' and scikit-learn's are."""
    state: State = {}
    for name, module in list(sys.modules.items()):
        is_wanted = name.partition(".")[0] in packages or name == "torch.hub"
        if not (is_wanted and _path_of_installed(module) == (name,)):
            continue
        for attribute, value in list(vars(module).items()):
            if not (attribute.startswith("__") or callable(value) or issubclass(type(value), types.ModuleType)):
                state[name, attribute] = _describe(value)
    return state


def require_state(expected: State) -> None:
    """Runs in the worker. Raise Unsendable if anything that it has loaded differs from the rank's."""
    for (first, *attributes), description in expected.items():
        if attributes and first not in sys.modules:
            continue
        if attributes:
            value: Any = sys.modules[first]
            for attribute in attributes:
                if isinstance(value, types.ModuleType):  # A module may make its attributes on first use.
                    value = getattr(value, attribute, None)
                else:
                    value = getattr(value, "__dict__", {}).get(attribute)
            found = _describe(value)
        else:
            found = repr(_SETTINGS[first]())
        if found != description:
            raise Unsendable(f"{'.'.join([first, *attributes])} has changed since the imports")


def _path_of_installed(owner: Any) -> tuple[str, ...] | None:
    if issubclass(type(owner), types.ModuleType):
        is_importable = sys.modules.get(owner.__name__) is owner
        return (owner.__name__,) if is_importable and not _is_users(owner) else None
    if issubclass(type(owner), type):
        module = sys.modules.get(owner.__module__)
        is_importable = module is not None and vars(module).get(owner.__name__) is owner
        return (owner.__module__, owner.__name__) if module and is_importable and not _is_users(module) else None
    return None


def _is_users(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__")
    return stacks.is_users(file) if isinstance(file, str) else module.__name__ == "__main__"


def _describe(value: Any) -> str:
    """Return a text that is the same in any process where the value is. What is no plain data counts by its type."""
    parts = []
    values = [value]
    for each in values:
        if type(each) is threading.local:
            each = vars(each)
        if type(each) in (list, tuple, dict) and len(values) + len(each) <= _MOST_ITEMS:
            parts.append(str(len(each)))
            values.extend(_in_order(each) if type(each) is dict else each)
        else:
            parts.append(_describe_one(each))
    return " ".join(parts)


def _in_order(mapping: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """A dict that was filled from a set has another order in another interpreter."""
    return sorted(mapping.items(), key=lambda item: _describe_one(item[0]))


def _describe_one(value: Any) -> str:
    if variables.is_plain(value, most_items=1):
        return repr(value)
    if type(value) is types.FunctionType and not stacks.is_users(value.__code__.co_filename):
        return value.__qualname__  # A package may wrap its own functions later, as torch._dynamo does.
    if type(value) is types.FunctionType:
        return f"{value.__code__.co_filename}:{value.__code__.co_firstlineno}"
    return value.__qualname__ if issubclass(type(value), type) else type(value).__qualname__
