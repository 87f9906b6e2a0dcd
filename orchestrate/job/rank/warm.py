"""The warm start, in which a rank runs in the process that was forked from the queue, with its modules loaded.

That is a cache, so it is checked: it serves only where a new interpreter would import the same files under the same
variables. Every other rank starts cold.
"""

import gc
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType

from orchestrate.job.patches import python_hooks
from orchestrate.job.rank import import_scan, shadows
from orchestrate.runs import packages
from orchestrate.runs.records import Program
from orchestrate.util import environment, file_descriptors, procfs

# Lightning sets this before it imports torch, which reads it only when it is asked for a GPU.
_READ_LATE = "PYTORCH_NVML_BASED_CUDA_CHECK"


@dataclass(frozen=True)
class _Preload:
    variables: dict[str, str]
    modules: set[str]
    descriptors: set[int]
    libraries: set[bytes]
    search_path: list[str]
    packages: dict[str, str]


_preload: _Preload | None = None


def note_preload(env: Mapping[str, str], descriptors: set[int]) -> None:
    """The queue calls this after its imports, with the variables that they met and the descriptors that they opened."""
    global _preload
    torch = sys.modules.get("torch")
    if threading.active_count() == 1 and not (torch and torch.cuda.is_initialized()) and not _is_customized():
        variables = environment.read_at_import(env)
        path = list(sys.path)
        modules = shadows.loaded_by_us()
        libraries = procfs.libraries()
        _preload = _Preload(variables, modules, descriptors, libraries, path, packages.installed(path))


def _is_customized() -> bool:
    """Return whether code of the user's runs at Python's start. It must then run in each rank, and not once for all."""
    modules = [sys.modules[name] for name in ("sitecustomize", "usercustomize") if name in sys.modules]
    return any(os.path.dirname(module.__file__ or "") != os.path.dirname(os.__file__) for module in modules)


def is_exact(program: Program, task: str, env: Mapping[str, str]) -> bool:
    """Return whether the program computes in this process what it would in a new one, started with `env`."""
    if _preload is None or environment.read_at_import(env) != _preload.variables:
        return False
    if shadows.find(shadows.loaded_by_us(), program.sys_path):
        return False
    if packages.changed(_preload.packages, packages.installed(_preload.search_path)):  # We hold the old versions.
        return False
    found = import_scan.read(program, task)
    if "torch" in sys.modules:
        return found.suits_warm_torch
    return program.kind != "script" and not found.steers_imports  # Only Hydra is loaded, which a script does not need.


def close_descriptors() -> None:
    """Close what an exec would have closed: the descriptors of the queue, the supervisor and the guard."""
    assert _preload
    gc.collect()  # An object that owns a descriptor must close it now. Later that number may be the program's.
    for fd in file_descriptors.of_the_program() - _preload.descriptors:
        if not os.get_inheritable(fd):
            os.close(fd)


def has_loaded_a_library() -> bool:
    """Return whether the program has brought compiled code of its own into the process."""
    assert _preload
    return not procfs.libraries() <= _preload.libraries


class HiddenModules:
    """Keeps torch and numpy out of `sys.modules` until the program imports them, and then checks once more.

    Only imports have run by then, but those may have set variables or changed the path. The rank then starts anew.
    """

    def __init__(self, start_cold: Callable[[], None]) -> None:
        self._start_cold = start_cold
        self._variables = self._read_variables()
        self._hidden: dict[str, dict[str, ModuleType]] = {"torch": {}, "numpy": {}}
        for name in list(sys.modules):
            package = name.partition(".")[0]
            if package in self._hidden:
                self._hidden[package][name] = sys.modules.pop(name)
        sys.meta_path.insert(0, self)

    @staticmethod
    def _read_variables() -> dict[str, str]:
        return {name: value for name, value in environment.read_at_import(os.environ).items() if name != _READ_LATE}

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """A library that only asks whether torch is installed gets a true answer, and loads nothing."""
        if name not in self._hidden:
            return None
        real = self._hidden[name][name].__spec__
        if real is None:
            return None
        spec = ModuleSpec(name, self, origin=real.origin)  # type: ignore[arg-type]
        spec.submodule_search_locations = real.submodule_search_locations
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave that to Python. `exec_module` replaces what it makes."""

    def exec_module(self, module: ModuleType) -> None:
        for package in {module.__name__, "numpy"}:  # torch imports numpy.
            sys.modules.update(self._hidden.pop(package, {}))
        if module.__name__ == "torch":
            python_hooks.reorder_main_after_torch()
        if not self._hidden:
            sys.meta_path.remove(self)
        assert _preload
        if self._read_variables() != self._variables or shadows.find(_preload.modules, sys.path):
            self._start_cold()
