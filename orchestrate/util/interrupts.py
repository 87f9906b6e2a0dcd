"""The signals that stop the command.

During start-up, Python drops a KeyboardInterrupt that strikes a destructor, and so may a program. So each is noted.
"""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_noted = False


def note_them() -> None:
    """Note each Ctrl-C, also in a background command, which a shell starts with SIGINT ignored."""

    def handle(*_: object) -> None:
        global _noted
        _noted = True
        raise KeyboardInterrupt

    def report(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is not KeyboardInterrupt:
            sys.__unraisablehook__(unraisable)

    signal.signal(signal.SIGINT, handle)
    sys.unraisablehook = report


def raise_if_noted() -> None:
    if _noted:
        raise KeyboardInterrupt


@contextlib.contextmanager
def handled_by(handler: Callable[[int, Any], object]) -> Iterator[None]:
    """Have it handle Ctrl-C, SIGTERM and a hang-up for a while. Only the main thread can."""
    signums = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup has it ignored.
        signums.append(signal.SIGHUP)
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {signum: signal.signal(signum, handler) for signum in signums if on_main_thread}
    try:
        yield
    finally:
        for signum, earlier in before.items():
            signal.signal(signum, earlier)
