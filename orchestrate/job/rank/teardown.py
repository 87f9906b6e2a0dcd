"""Runs in a warm rank as Python finalizes: skips the teardown of the preloaded modules, where nothing can notice.

Python has by then joined the threads, run the exit handlers, dropped the program's modules and collected their
objects. What remains is to take torch apart, which costs more than a short job does. That is skipped only if no code
of the program's and no object with a finalizer is left. Otherwise Python runs to its end.
"""

import gc
import io
import os
import sys
import types

from orchestrate.job.patches import torch_hooks
from orchestrate.util import stacks, system

_holder = types.ModuleType("orchestrate.job.rank.teardown.holder")


def arrange(status: int | None) -> None:
    """`status` is the one with which the process will end, or None if we cannot be sure of it.

    Python clears the modules that its collection has left, and begins with the one that was imported last.
    """
    vars(_holder)["trigger"] = _Trigger(status)
    sys.modules[_holder.__name__] = _holder


class _Trigger:
    def __init__(self, status: int | None) -> None:
        self._status = status

    def __del__(self) -> None:
        try:
            if self._status is not None and not _is_anything_left():
                system.flush_output()
                os._exit(self._status)
        finally:
            # The preloaded modules may hold objects of the program's, whose finalizers expect all modules to be whole.
            unfreeze = gc.unfreeze
            collect = gc.collect
            globals().clear()  # The globals would keep all that we have imported alive.
            unfreeze()
            collect()


def _is_anything_left() -> bool:
    """Check the objects that were made since the program began. All older ones are frozen, and are not listed."""
    objects = gc.get_objects()
    finalized = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")}
    finalized -= {kind for kind in finalized if kind is _Trigger or torch_hooks.only_frees_memory(kind)}
    for each in objects:
        if type(each) is types.FunctionType and stacks.is_users(each.__code__.co_filename):
            return True
        if type(each) in finalized and not _is_closed_file(each):
            return True
    return False


def _is_closed_file(file: object) -> bool:
    return type(file) in (io.TextIOWrapper, io.BufferedWriter, io.FileIO) and getattr(file, "closed", False)
