"""The steps that a rank has taken, in memory that it shares with its guard.

A step then costs the rank no system call, and the guard needs no answer from a rank that is busy or has ended.
"""

import functools
import mmap
import os
import struct
import time
from enum import IntEnum
from typing import NamedTuple

from orchestrate.util import environment

_FILE = "steps"
_SLOT = struct.Struct("dqq?7x")
_UNKNOWN = -1
_ENDLESS = 10**15


class Counter(IntEnum):
    """The lower ones say more."""

    TRAINER = 0  # The steps of Lightning or the Hugging Face Trainer.
    LOADER = 1  # The batches of an `orchestrate.loader` for training.
    STOP_CHECKS = 2  # The calls of `should_stop`, which come once a step.


class Count(NamedTuple):
    time: float  # By the monotonic clock.
    step: int
    total: int | None
    ends_job: bool  # False if the program trains in a loop, or until a time.


def note(counter: Counter, step: int, total: float | None = None, ends_job: bool = True) -> None:
    """Runs in the rank. A program may give its total as 1e5, or as a huge number that stands for no limit."""
    memory = _ranks_memory()
    if memory is not None:
        known_total = int(total) if total is not None and 0 < total < _ENDLESS else _UNKNOWN
        _SLOT.pack_into(memory, counter * _SLOT.size, time.monotonic(), int(step), known_total, ends_job)


@functools.cache
def _ranks_memory() -> mmap.mmap | None:
    """Outside a launch, and on a full disk, there is none."""
    try:
        with open(os.path.join(os.environ[environment.SOCKETS], _FILE), "r+b") as file:
            return mmap.mmap(file.fileno(), len(Counter) * _SLOT.size)
    except (KeyError, OSError, ValueError):
        return None


class Reader:
    """Runs in the guard, which makes this before it starts the rank."""

    def __init__(self, private_folder: str) -> None:
        size = len(Counter) * _SLOT.size
        self._memory: mmap.mmap | bytes = bytes(size)
        try:
            with open(os.path.join(private_folder, _FILE), "w+b", buffering=0) as file:
                file.write(bytes(size))  # A write to a hole in the file would kill the rank once the disk is full.
                self._memory = mmap.mmap(file.fileno(), size)
        except (OSError, ValueError):
            return

    def read(self, counter: Counter) -> Count | None:
        """Return None if there is no count yet, or if the rank is just writing it."""
        when, step, total, ends_job = values = _SLOT.unpack_from(self._memory, counter * _SLOT.size)
        if not when or values != _SLOT.unpack_from(self._memory, counter * _SLOT.size):
            return None
        return Count(when, step, None if total == _UNKNOWN else total, ends_job)
