"""Runs in the rank, without torch: how far a stop has got, and which stop signals the program has had handlers for.

A handler may remove itself, save and exit with status 0 before any other process has heard of the signal. Nothing that
can be seen from outside then tells that end from the end of the program's work.
"""

import functools
import os
import signal
import time
from collections.abc import Callable
from typing import Any

from orchestrate.util import patching, procfs, stacks

_SPREAD_S = 2  # Slurm signals a job's processes one after another, so a helper may die before our own signal comes.
_has_arrived = False
_is_watched = False
_was_notified = False
_FROM_SCHEDULERS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_handled: set[int] = set()
_handled_by_user: set[int] = set()


def note() -> None:
    global _has_arrived
    _has_arrived = True


def has_arrived() -> bool:
    return _has_arrived


def note_watching(is_watched: bool) -> None:
    global _is_watched
    _is_watched = is_watched


def is_watched() -> bool:
    """Return whether the program, or a framework for it, asks at each step if it should stop."""
    return _is_watched


def note_answer(should_stop: bool) -> bool:
    global _was_notified
    _was_notified = should_stop
    return should_stop


def was_notified() -> bool:
    """Return whether the latest answer to that question was yes."""
    return _was_notified


def explains_an_error() -> bool:
    """Return whether a stop is under way. Where the rank listens for one, give the signal a moment to come."""
    deadline = time.monotonic() + _SPREAD_S
    while _is_watched and not _has_arrived and time.monotonic() < deadline:
        time.sleep(0.02)
    return _has_arrived


def watch_handlers() -> Callable[[], None]:
    """Wrap `signal.signal`, and return the function that undoes that."""
    original = signal.signal

    @functools.wraps(original)
    def set_handler(signalnum: Any, handler: Any) -> Any:
        earlier = original(signalnum, handler)
        if signalnum in _FROM_SCHEDULERS and callable(handler):
            _handled.add(int(signalnum))
            if _is_users(handler):
                _handled_by_user.add(int(signalnum))
        return earlier

    return patching.replace(signal, "signal", set_handler)


def handled_so_far() -> list[int]:
    return sorted(_handled)


def ever_handled() -> list[int]:
    """Only the kernel knows of a handler that compiled code has set."""
    now = {int(signum) for signum in _FROM_SCHEDULERS if procfs.catches(os.getpid(), signum)}
    return sorted(_handled | now)


def user_has_had_one() -> bool:
    """Return whether a handler has been in the user's own code, and not in ours or a framework's."""
    return bool(_handled_by_user)


def _is_users(handler: Any) -> bool:
    while isinstance(handler, functools.partial):
        handler = handler.func
    code = getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
    return code is None or stacks.is_users(code.co_filename)
