"""Runs in a rank as Python finalizes: ends what is the program's, and leaves torch and what was preloaded as they are.

Python has by then joined the threads, run the exit handlers, dropped the program's modules and collected their
objects. What remains is to take torch apart, which costs more than a short job does, and serves only to let go of
whatever of the program's a library still holds. All objects from before the program are frozen, as are those of a cold
rank's import of torch, so the collector lists just the program's.
"""

import builtins
import contextlib
import gc
import io
import os
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

from orchestrate.job.patches import python_hooks, torch_hooks
from orchestrate.job.rank import warm
from orchestrate.runs.folder import MARKER
from orchestrate.util import environment, file_descriptors, patching, stacks, system

_holder = types.ModuleType("orchestrate.job.rank.teardown.holder")
# Programs keep things in these modules too. Python itself adds the names that begin so.
_SHARED = [(vars(module), set(vars(module))) for module in (sys, builtins)]
_PYTHONS_OWN = ("last_", "_")
_MOST_TO_THAW = 300_000  # For more objects than this, that would cost more than the exit gains.
_first_of_the_program: list[list[object]] = []
_private_folder: list[str] = []


def begin() -> None:
    """Call this just before the program, from its `__main__` on, is made."""
    gc.freeze()
    _first_of_the_program.append([])
    _private_folder.append(os.path.realpath(os.environ[environment.SOCKETS]))


@contextlib.contextmanager
def importing_library() -> Iterator[None]:
    """Freeze the objects that this block makes, as if they had been preloaded.

    torch's imports make half a million objects and no garbage, and would spend a fifth of their time looking for it.
    """
    is_alone = threading.active_count() == 1  # Another thread's new objects would be taken for the library's.
    programs = gc.get_objects()
    may_freeze = is_alone and len(programs) < _MOST_TO_THAW and patching.is_on("teardown")
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if may_freeze:
            gc.freeze()
            python_hooks.thaw(programs)
        if was_enabled:
            gc.enable()


def arrange(status: int | None) -> None:
    """`status` is the one with which the process will end, or None if we cannot be sure of it.

    Python clears the modules that its collection has left, and begins with the one that was imported last.
    """
    vars(_holder)["trigger"] = _Trigger(status)
    sys.modules[_holder.__name__] = _holder


def after_handlers() -> None:
    """Call this after the program's exit handlers."""
    if _first_of_the_program and id(_first_of_the_program[0]) not in map(id, gc.get_objects()):
        gc.unfreeze()  # The program has frozen its own objects, and they can no longer be told from the others.


class _Trigger:
    def __init__(self, status: int | None) -> None:
        self._status = status

    def __del__(self) -> None:
        try:
            if self._status is not None and _free_programs_objects():
                system.flush_output()
                if warm.has_more_than_torch():
                    python_hooks.exit_as_c_does(self._status)
                os._exit(self._status)
        finally:
            # The preloaded modules may hold objects of the program's, whose finalizers expect all modules to be whole.
            unfreeze = gc.unfreeze
            collect = gc.collect
            globals().clear()  # The globals would keep all that we have imported alive.
            unfreeze()
            collect()


def _free_programs_objects() -> bool:
    """Return False if one may have work left. What that achieves depends on Python's own order."""
    if not gc.get_freeze_count():
        return False
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")}
    kinds -= {kind for kind in kinds if kind is _Trigger or torch_hooks.only_frees_memory(kind)}
    if any(type(each) in kinds and not _is_finished(each) for each in objects):
        return False
    namespaces = list(_users_namespaces(objects))
    del objects
    for namespace in namespaces:  # A compiled class, such as a video writer, may do its last work as it is freed.
        namespace.clear()
    for namespace, names in _SHARED:
        for name in namespace.keys() - names:
            if not name.startswith(_PYTHONS_OWN):
                del namespace[name]
    gc.collect()
    return all(map(_is_ours, file_descriptors.paths_open_for_writing()))  # A library may hold such a writer too.


def _is_ours(path: str) -> bool:
    """The rank's logs, metrics and counts of steps are written without a buffer."""
    return f"/{MARKER}/" in path or os.path.dirname(path) in _private_folder


def _is_finished(each: Any) -> bool:
    if type(each) is types.GeneratorType:
        return each.gi_frame is None
    return type(each) in (io.TextIOWrapper, io.BufferedWriter, io.FileIO) and getattr(each, "closed", False)


def _users_namespaces(objects: list[Any]) -> Iterator[dict[str, Any]]:
    for each in objects:
        if type(each) is types.FunctionType and _is_users(each):
            yield each.__globals__
        elif type(each) is types.ModuleType and _is_users(each):
            yield vars(each)


def _is_users(each: types.FunctionType | types.ModuleType) -> bool:
    file = each.__code__.co_filename if isinstance(each, types.FunctionType) else vars(each).get("__file__")
    return isinstance(file, str) and stacks.is_users(file)
