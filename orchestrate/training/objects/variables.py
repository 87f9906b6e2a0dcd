"""Finds the globals, closures and class attributes that the program's own functions and classes use."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from orchestrate.training.objects import nodes
from orchestrate.util import stacks


@dataclass(frozen=True)
class Root:
    value: Any
    scope: str = nodes.TRAINING
    assign: Callable[[Any], None] | None = None  # Without it, the value can only be changed in place.


def is_programs(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or bool(file and stacks.is_users(file))


def programs_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if is_programs(base)]


def programs_functions(owner: Any) -> list[types.FunctionType]:
    candidates = [owner]
    if isinstance(owner, type):
        candidates = [each for base in programs_bases(owner) for each in vars(base).values()]
    functions = []
    for each in candidates:
        if type(each) is property:
            each = each.fget
        while type(each) in (types.FunctionType, staticmethod, classmethod) and hasattr(each, "__wrapped__"):
            each = each.__wrapped__
        if type(each) is types.FunctionType and stacks.is_users(each.__code__.co_filename):
            functions.append(each)
    return functions


def named_by(function: types.FunctionType, scope: str) -> Iterator[tuple[str, Root]]:
    module = function.__globals__
    for name in _names_in(function.__code__):
        if name in module and not name.startswith("__"):
            root = Root(module[name], scope, functools.partial(module.__setitem__, name))
            yield f"variable {function.__module__}:{name}", root
    owner = function.__qualname__.rpartition(".<locals>")[0]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            root = Root(cell.cell_contents, scope, functools.partial(setattr, cell, "cell_contents"))
            if not name.startswith("__"):
                yield f"variable {function.__module__}:{owner}:{name}", root


def _names_in(code: types.CodeType) -> list[str]:
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]
