"""Runs in the rank: remembers which stop signals the program has ever had a handler for.

A handler may remove itself, save and exit with status 0 before any other process has heard of the signal. Nothing that
can be seen from outside then tells that end from the end of the program's work.
"""

import functools
import os
import signal
from collections.abc import Callable
from typing import Any

from orchestrate.util import patching, stacks, system

_FROM_SCHEDULERS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_handled: set[int] = set()
_handled_by_user: set[int] = set()


def watch() -> Callable[[], None]:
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


def noted() -> list[int]:
    return sorted(_handled)


def ever_handled() -> list[int]:
    """Only the kernel knows of a handler that compiled code has set."""
    now = {int(signum) for signum in _FROM_SCHEDULERS if system.catches(os.getpid(), signum)}
    return sorted(_handled | now)


def user_has_had_one() -> bool:
    """Return whether a handler has been in the user's own code, and not in ours or a framework's."""
    return bool(_handled_by_user)


def _is_users(handler: Any) -> bool:
    while isinstance(handler, functools.partial):
        handler = handler.func
    code = getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
    return code is None or stacks.is_users(code.co_filename)
