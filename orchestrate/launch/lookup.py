"""Looks for a `_target_` without importing it: nothing of the user's runs before a rank has its GPU."""

import functools
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import CodeType

from orchestrate.util.words import did_you_mean

_NO_MODULE = "there is no such module here. Write module.function, with the module in this directory or installed."
_MAKE_NAMES = {"__getattr__", "__path__", "exec", "globals", "locals", "modules", "setattr", "vars"}


@functools.cache
def problem_with(target: str) -> str | None:
    """Return why the target does not exist, or None unless that is certain."""
    top, *rest = target.split(".")
    if not (top and rest):
        return _NO_MODULE
    if top in sys.modules:
        return None
    if (spec := find_spec(top)) is None:
        return _NO_MODULE
    for name in rest:
        folders = list(spec.submodule_search_locations or ())
        if inner := PathFinder.find_spec(name, folders):
            spec = inner
        else:  # A bare folder has nothing but its files.
            return _lacks(Path(spec.origin), name) if spec.origin else _NO_MODULE
    return None


def problem_with_module(name: str) -> str | None:
    """Return why `python -m NAME` would find nothing to run, or None."""
    top, *rest = name.split(".")
    spec = find_spec(top) if top.isidentifier() and top != "__main__" else None
    for part in rest:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if spec is None:
        return "there is no such module, in this directory or installed."
    if spec.submodule_search_locations and not PathFinder.find_spec("__main__", list(spec.submodule_search_locations)):
        return "it is a package without a __main__.py."
    return None


def _lacks(file: Path, name: str) -> str | None:
    """Only the user's own plain modules are judged."""
    if file.suffix != ".py" or not file.is_file() or {"site-packages", "dist-packages"} & set(file.parts):
        return None
    try:
        module = compile(file.read_bytes(), file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):  # The rank will report it, with its line.
        return None
    names = set(_names_in(module))
    if name in names or names & _MAKE_NAMES or ("*",) in module.co_consts:  # The last is `from x import *`.
        return None
    nearest = did_you_mean(name, module.co_names)
    return f"{file.name} has no '{name}'.{nearest or ' Name one of its functions or classes.'}"


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the global names and the attributes that the code uses, also within its functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
