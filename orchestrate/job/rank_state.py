"""What a rank's program has done so far. The patches and the public helpers note it, and the rank reads it.

Every layer of the rank imports this, so it imports none of them.
"""

import threading
from collections.abc import Callable

_progress = 0
_background_saves: list[Callable[[], object]] = []


def note_progress() -> None:
    """Count a print, a metric or the like. Another thread's must not hide a main thread that hangs."""
    global _progress
    if threading.get_ident() == threading.main_thread().ident:
        _progress += 1


def progress() -> int:
    return _progress


def add_background_save(wait_for_it: Callable[[], object]) -> None:
    """Note a save that must end before its group or its rank does."""
    _background_saves.append(wait_for_it)


def finish_background_saves() -> None:
    """Wait for all of them, and raise the error of one that has failed."""
    while _background_saves:
        _background_saves.pop()()
