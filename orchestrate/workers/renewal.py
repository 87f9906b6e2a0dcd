"""Runs in a forked worker that replaces a deadlocked one: repairs what the rank's other threads have left behind.

Those threads do not exist in a fork, so their locks would stay held and their pools would never answer. All else is
as the rank has it, the settings of every package included.
"""

import gc
from typing import Any

from orchestrate.job.patches import python_hooks
from orchestrate.workers.variables import LOCKS


def open_locks() -> None:
    """Call this before the worker starts any thread of its own."""
    for each in _objects():
        if type(each) in LOCKS:
            python_hooks.open_lock(each)


def restart_thread_pools() -> None:
    for each in _objects():
        python_hooks.restart_if_thread_pool(each)


def _objects() -> list[Any]:
    gc.unfreeze()  # What a warm rank has inherited would not be listed.
    return gc.get_objects()
