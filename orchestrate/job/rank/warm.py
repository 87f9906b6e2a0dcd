"""The warm start, in which a rank runs in the process that was forked from the queue, with its modules loaded.

That is a cache, so it is checked: it serves only where a new interpreter would import the same files under the same
variables. Every other rank starts cold.
"""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import NoReturn

from orchestrate.job.patches import torch_hooks
from orchestrate.job.warm import rules, shadows
from orchestrate.job.warm import template as templates
from orchestrate.job.warm.opening import Watch
from orchestrate.job.warm.steps import Statement, Step
from orchestrate.job.warm.template import Template
from orchestrate.runs import packages, starts
from orchestrate.runs.records import Program
from orchestrate.util import environment, file_descriptors, procfs

_THREADS = "OMP_NUM_THREADS"


@dataclass(frozen=True)
class _Preload:
    template: Template
    variables: dict[str, str]  # Those with which the process began.
    descriptors: set[int]
    torchs_libraries: set[bytes]  # The set is empty if others have been preloaded too.
    search_path: list[str]
    packages: dict[str, str]


_preload: _Preload | None = None
_problem = starts.UNSHARED  # A guard that Slurm has started by itself has made no imports.
_late_variables: list[str] = []


def note_preload(template: Template, descriptors: set[int]) -> None:
    """The queue calls this after its imports, with the descriptors that they opened."""
    global _preload, _problem
    torch = sys.modules.get("torch")
    if threading.active_count() > 1 or (torch and torch.cuda.is_initialized()):
        _problem = "an import has started a thread or CUDA"
        return
    path = list(sys.path)
    has_only_base = all(step.statement.package in rules.BASE for step in template.steps)
    libraries = procfs.libraries() if has_only_base else set()
    _preload = _Preload(template, dict(os.environ), descriptors, libraries, path, packages.installed(path))


def preloaded() -> Template | None:
    return _preload.template if _preload else None


def note_no_preload(reason: str) -> None:
    global _problem
    _problem = reason


def note_late_variables(names: list[str]) -> None:
    _late_variables[:] = names


def late_variables() -> dict[str, str]:
    """Return the variables that the launcher has set for its jobs since the queue began."""
    return {name: os.environ[name] for name in _late_variables if name in os.environ}


def obstacle(program: Program, own_variables: Mapping[str, str]) -> str | None:
    """Say why the program, with these variables of its job's, cannot run in this process."""
    if _preload is None:
        return _problem
    template = _preload.template
    for name, value in own_variables.items():
        if environment.is_read_at_start(name) and value != _preload.variables.get(name):
            return f"the job has its own {name}, which is read as Python starts"
    loaded = shadows.loaded_by_us()
    shadow = template.end.shadow or next(iter(shadows.find(loaded, program.sys_path).values()), None)
    if shadow:
        return f"{shadow} has the name of a preloaded module"
    namesakes = loaded.intersection(program.namesakes) - sys.stdlib_module_names
    if namesakes and template.end.edits_path:
        return f"the program edits sys.path, and its project has a module named {min(namesakes)}, as a preloaded one is"
    if changes := packages.described(_preload.packages, packages.installed(_preload.search_path)):
        return f"packages have changed since they were preloaded: {changes}"
    if program.kind == "script" and not template.steps:  # A new interpreter costs it next to nothing.
        return why_without_torch()
    return None


def why_without_torch() -> str:
    assert _preload
    return templates.why_without_torch(_preload.template.end)


def close_descriptors() -> None:
    """Close what an exec would have closed: the descriptors of the queue, the supervisor and the guard."""
    assert _preload
    gc.collect()  # An object that owns a descriptor must close it now. Later that number may be the program's.
    for fd in file_descriptors.of_the_program() - _preload.descriptors:
        if not os.get_inheritable(fd):
            os.close(fd)


def read_by_compiler() -> dict[str, str | None]:
    """Return the variables of torch's compiler, which has been imported earlier than the program would."""
    assert _preload
    return {name: os.environ.get(name) for name in _preload.template.read_by_compiler}


def give_libraries_main(main: ModuleType | None) -> None:
    """At the exit they get None. A `__main__` that is still held is cleared too late for its files to be finished."""
    assert _preload
    for namespace, name in _preload.template.holders_of_main:
        namespace[name] = main


def has_more_than_torch() -> bool:
    """Return whether compiled code is loaded, beside torch's and numpy's. It may have work to do at the exit."""
    return _preload is None or not procfs.libraries() <= _preload.torchs_libraries


class RankWatch(Watch):
    """Ends with the last step. Until then the rank can start anew, so it does that at anything unforeseen."""

    def __init__(
        self, inherited: Mapping[str, str], start_cold: Callable[[str], NoReturn], on_done: Callable[[], None]
    ) -> None:
        """A rank may differ from the template in the `inherited` variables, which are not its job's own.

        Those are ours and the scheduler's. No import that has read one of them was made in advance.
        """
        assert _preload
        self._steps = _preload.template.steps
        given = {name: (value, _preload.template.variables.get(name)) for name, value in inherited.items()}
        super().__init__(self._steps, given, _preload.template.excluded)
        self._start_cold = start_cold
        self._on_done = on_done
        self._capture = contextlib.ExitStack()
        self._output: dict[int, bytes] = {}

    def start(self) -> None:
        give_libraries_main(sys.modules["__main__"])
        if self._steps:
            self._capture.enter_context(file_descriptors.captured_output(self._output))
            super().start()
        else:
            self._on_done()

    def stop(self) -> None:
        super().stop()
        self._capture.close()
        _write(self._output)
        self._output.clear()

    def abandon(self) -> None:
        """What packages have printed as they were imported, they will print again."""
        super().stop()
        self._capture.close()
        self._output.clear()
        super().abandon()

    def on_end(self, reason: str) -> NoReturn:
        self._start_cold(reason)

    def on_new_import(self, statement: Statement) -> None:
        self._end(f"imports {statement.name}, which was not preloaded at that point")

    def on_replay(self, step: Step) -> None:
        if _THREADS not in step.before.variables:
            torch_hooks.limit_threads(step.thread_pools, "torch" in step.modules, os.environ)
        _write(step.output)
        if step is self._steps[-1]:
            self.stop()
            self._on_done()


def _write(output: dict[int, bytes]) -> None:
    for fd, data in output.items():
        if data:
            os.write(fd, data)


def limit_blas_before_fork(env: Mapping[str, str]) -> None:
    """Runs in the guard. A new count starts OpenBLAS's threads, which would spin in the rank. A fork ends them."""
    for step in _preload.template.steps if _preload else ():
        if _THREADS not in step.before.variables:
            pools = [pool for pool in step.thread_pools if pool.internal_api == "openblas"]
            torch_hooks.limit_threads(pools, False, step.before.variables | dict(env))
