"""Acts after a module has been imported, whenever that is."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _others_find(finder: Any, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    later = sys.meta_path[sys.meta_path.index(finder) + 1 :]
    specs = (other.find_spec(name, path) for other in later if hasattr(other, "find_spec"))
    return next(filter(None, specs), None)


def after_import(name: str, action: Callable[[], object]) -> None:
    """A cold rank imports nothing ahead of the program, which may first want to set variables."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


def remove_all() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _AfterImport)]


class _AfterImport:
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != self._name or (spec := _others_find(self, name, path)) is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            sys.meta_path.remove(self)
            self._action()

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
