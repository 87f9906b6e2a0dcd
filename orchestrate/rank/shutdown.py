"""Ends a rank as Python's own exit would, but without tearing the interpreter down.

That takes half a second once torch is loaded, and would destroy the process groups (see torch_hooks).
"""

import contextlib
import gc
import io
import os
import signal
import sys
import types
from typing import NoReturn

from orchestrate.hooks import python_hooks
from orchestrate.util import stacks, system


def leave(code: int) -> NoReturn:
    try:
        if code == 0:  # After a failure the threads may never end.
            python_hooks.join_threads()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise as workers are ended.
        python_hooks.run_exit_handlers()
        _drop_globals()
        _close_files()
    finally:
        system.flush_output()
        os._exit(code)


def _drop_globals() -> None:
    """Let the destructors of the program's objects run."""
    for module in stacks.users_modules():
        for name, value in reversed(list(vars(module).items())):
            if not name.startswith("__") and not issubclass(type(value), types.ModuleType | types.FunctionType | type):
                del vars(module)[name]
    value = None
    gc.collect()


def _close_files() -> None:
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if io.IOBase.__base__ in kind.__mro__}
    standard = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    files = [obj for obj in objects if type(obj) in kinds and not any(obj is s for s in standard)]
    for file in sorted(files, key=_depth):
        # A half-closed object may raise anything, and Python's own exit ignores that too.
        with contextlib.suppress(Exception):
            if file.writable() and _depth(file) < 2:
                file.close()
            elif file.writable():
                file.flush()


def _depth(file: object) -> int:
    """Order files for closing: text first, then compressors, which write a trailer, and then the files under them."""
    if isinstance(file, io.TextIOBase):
        return 0
    return 2 if type(file).__module__ == "_io" else 1
