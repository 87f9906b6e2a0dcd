"""Finds the modules that this process has loaded, but that the program's own search path would take from elsewhere."""

import contextlib
import itertools
import os
import sys
from collections.abc import Collection, Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from orchestrate.util import stacks

_LOADED_UNASKED = {"hydra", "omegaconf", "antlr4", "yaml", "psutil", "cloudpickle", "sympy", "mpmath"}
_NEVER_IMPORTED_AGAIN = {"orchestrate", "__main__", "__mp_main__"}
_SITE_FOLDERS = [folder for folder in sys.path if stacks.is_installed(os.path.join(folder, "any.py"))]


def loaded_by_us() -> set[str]:
    """Return the top-level modules that plain Python would not have loaded yet. Its own start ends with `site`."""
    later = itertools.dropwhile(lambda name: name != "site", list(sys.modules))
    return {name for name in later if "." not in name} - _NEVER_IMPORTED_AGAIN - {"site"}


def find(names: set[str], search_path: list[str]) -> dict[str, str]:
    """Return, for each of these modules that is shadowed, the file that the search path leads to."""
    found = {}
    for name in names.intersection(_names_that_may_shadow(search_path)):
        loaded = getattr(sys.modules.get(name), "__spec__", None)
        if loaded and loaded.has_location:  # A built-in or frozen module comes before any path.
            spec = PathFinder.find_spec(name, search_path)
            if spec and spec.origin and os.path.realpath(spec.origin) != os.path.realpath(loaded.origin):
                found[name] = spec.origin
    return found


def forget(search_path: list[str]) -> None:
    """Let the program import its own modules anew. Ours keep the ones that they hold."""
    shadowed = find(loaded_by_us(), search_path)
    for name in list(sys.modules):
        if name.partition(".")[0] in shadowed:
            del sys.modules[name]


def namesakes_among(sources: Collection[Path]) -> list[str]:
    """Return the modules of Python's library, and those that we load unasked, that these files might shadow."""
    modules = [path.parent if path.name == "__init__.py" else path for path in sources if path.suffix == ".py"]
    names = {path.stem for path in modules if path.with_name("__init__.py") not in sources}
    return sorted(names & (sys.stdlib_module_names | _LOADED_UNASKED))


def hide(names: Collection[str]) -> None:
    """Hide those of Python's library, as the program may put a folder with its own on the path before it asks."""
    for name in loaded_by_us().intersection(names) & sys.stdlib_module_names:
        spec = sys.modules[name].__spec__
        if spec and spec.has_location:
            sys.meta_path.insert(0, _Hidden(spec))


class _Hidden:
    """Gives the module back if the path still leads to it when it is imported. A second copy would have no state."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        names = [name for name in sys.modules if name.partition(".")[0] == spec.name]
        self._modules = {name: sys.modules.pop(name) for name in names}

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        found = PathFinder.find_spec(name) if name == self._spec.name and self._modules else None
        if found is None or found.origin != self._spec.origin:
            return None
        return ModuleSpec(name, self, origin=found.origin)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave that to Python. `exec_module` replaces what it makes."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules.update(self._modules)
        self._modules = {}


def _names_that_may_shadow(search_path: list[str]) -> Iterable[str]:
    folders = [folder for folder in search_path if isinstance(folder, str)]
    order = [folder for folder in dict.fromkeys(folders) if folder in _SITE_FOLDERS]
    has_usual_order = order == sorted(order, key=_SITE_FOLDERS.index)
    for folder in folders:
        if has_usual_order and _is_of_this_python(folder):
            continue
        with contextlib.suppress(OSError):  # There is no such folder.
            if os.path.isfile(folder):  # An archive may hold any name.
                yield from sys.modules
            else:
                yield from (entry.partition(".")[0] for entry in os.listdir(folder or "."))


def _is_of_this_python(folder: str) -> bool:
    """A program may add the packages of another environment."""
    file = os.path.join(folder, "any.py")
    if stacks.is_installed(file):
        return any(file.startswith(own + os.sep) for own in _SITE_FOLDERS)
    return not stacks.is_users(file)
