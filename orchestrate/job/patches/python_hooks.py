"""Every use of the private names of Python's own library. tests/job/patches/test_internals.py fails when one moves."""

import collections
import ctypes
import itertools
import multiprocessing
import multiprocessing.process
import os
import random
import runpy
import sys
import threading
import weakref
from contextlib import AbstractContextManager
from multiprocessing.reduction import ForkingPickler
from typing import Any

from orchestrate.util.patching import patched

_c_exit = ctypes.PyDLL(None).exit
SOURCES_OF_ENTROPY = [(os, "urandom"), (random, "_urandom")]  # `secrets`, and so numpy, calls the second.


def run_module_as_main(name: str) -> None:
    """`python -m` calls this very function. The public one would run the module in a `__main__` that it then drops."""
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def reorder_main_after_torch() -> None:
    """Call this when the program has imported torch, so that Python clears `__main__` when it would without us.

    At the exit Python clears the modules that are left, the latest first. `__main__` takes its turn under its second
    name, `__mp_main__`, which it gets when torch imports multiprocessing. We have imported that earlier. So the
    program's globals would outlast `gzip`, say, and a file that one of them holds open could no longer be finished.
    """
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = sys.modules.pop("__mp_main__")


def skip_finalizers_at_exit() -> None:
    for finalizer in weakref.finalize._registry:  # type: ignore[attr-defined]
        finalizer.atexit = False


def exit_as_c_does(status: int) -> None:
    """Run the exit handlers and destructors of compiled libraries. Those may drop Python's objects, so keep the GIL."""
    _c_exit(status)


def keep_for_ever(value: object) -> None:
    """Keep an object, and all that it holds, from being destroyed even when Python finalizes."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def thaw(objects: list[Any]) -> None:
    """Undo `gc.freeze` for these alone. All calls are made from C, so no other thread runs while one is untracked."""
    call = ctypes.PYFUNCTYPE(None, ctypes.py_object)
    untrack = call(("PyObject_GC_UnTrack", ctypes.pythonapi))
    track = call(("PyObject_GC_Track", ctypes.pythonapi))
    wrapped = list(map(ctypes.py_object, objects))  # ctypes would otherwise ask each object what it is.
    collections.deque(zip(map(untrack, wrapped), map(track, wrapped), strict=True), maxlen=0)


def number_of(process: Any) -> tuple[int, ...]:
    """Return multiprocessing's number for a process. Some programs make a seed of it."""
    return tuple(process._identity)


def without_counting_processes() -> AbstractContextManager[None]:
    """A process that is made within this block takes no number, so later ones have those that they would have had."""
    return patched(multiprocessing.process, "_process_counter", itertools.count(1))


def set_up_this_process(number: tuple[int, ...], temporary_folder: str) -> None:
    process: Any = multiprocessing.current_process()
    process.name = "Process-" + ":".join(map(str, number))
    process._identity = number
    process._config["tempdir"] = temporary_folder


def reducer_for(kind: type) -> Any:
    """Return the function with which multiprocessing sends such objects to a child, if it has one."""
    return ForkingPickler._extra_reducers.get(kind)  # type: ignore[attr-defined]


def open_lock(lock: Any) -> None:
    """Free a Lock or an RLock in a forked child, unless this very thread can take it."""
    if lock is getattr(threading.current_thread(), "_tstate_lock", None):  # A thread holds its own for life.
        return
    if lock.acquire(blocking=False):
        lock.release()
    else:
        lock._at_fork_reinit()


def reduce_thread_pool(pool: Any) -> Any:
    """Return a reduction to a new pool of the same kind and size, or None if this is no thread pool."""
    kind = type(pool)  # A comparison by name loads no module, and the fewer a rank loads, the fewer can be shadowed.
    if (kind.__module__, kind.__name__) == ("concurrent.futures.thread", "ThreadPoolExecutor"):
        return kind, (pool._max_workers, pool._thread_name_prefix, pool._initializer, pool._initargs)
    if (kind.__module__, kind.__name__) == ("multiprocessing.pool", "ThreadPool"):
        return kind, (pool._processes, pool._initializer, pool._initargs)
    return None


def restart_if_thread_pool(pool: Any) -> None:
    """Give a pool that is still open new queues and threads, in a forked child."""
    reduction = reduce_thread_pool(pool)
    if reduction and not getattr(pool, "_shutdown", False) and getattr(pool, "_state", "RUN") == "RUN":
        pool.__init__(*reduction[1])
