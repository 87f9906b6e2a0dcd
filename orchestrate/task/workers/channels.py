"""The queue and the event that a DataLoader needs, on pipes alone.

multiprocessing's own would need named semaphores, which stay in /dev/shm when a job is killed.
"""

import multiprocessing.connection
import multiprocessing.queues
import multiprocessing.util
import os
import time
from typing import Any


class _PipeLock:
    """Whoever has taken the one byte out of the pipe holds the lock."""

    def __init__(self) -> None:
        self._reader, self._writer = multiprocessing.connection.Pipe(duplex=False)
        self.release()

    def acquire(self) -> None:
        os.read(self._reader.fileno(), 1)

    def release(self) -> None:
        os.write(self._writer.fileno(), b".")


class _NoLimit:
    """Stands in for the bound on the queue's length, and for the lock on its only reader."""

    def acquire(self, *_: object) -> bool:
        return True

    def release(self, *_: object) -> None:
        pass

    __enter__, __exit__ = acquire, release


class Queue(multiprocessing.queues.Queue):  # type: ignore[type-arg]
    """Many writers, one reader."""

    def __init__(self) -> None:
        reader, writer = multiprocessing.connection.Pipe(duplex=False)
        state: Any = (False, 0, reader, writer, _NoLimit(), _PipeLock(), _NoLimit(), os.getpid())
        self.__setstate__(state)
        multiprocessing.util.register_after_fork(self, Queue._after_fork)  # type: ignore[attr-defined]

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        try:
            return super().get(block, timeout)
        except (OSError, EOFError):  # a tensor is fetched from its worker
            time.sleep(0.5)  # torch now asks whether one has died, which the server reports a moment later
            raise


class Event:
    """Can be set, never cleared."""

    def __init__(self) -> None:
        self._reader, self._writer = multiprocessing.connection.Pipe(duplex=False)

    def set(self) -> None:
        os.write(self._writer.fileno(), b".")

    def is_set(self) -> Any:
        return self._reader.poll()
