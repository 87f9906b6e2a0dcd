"""What travels between a rank and one of its loader workers, and the pipes that carry it.

multiprocessing's own queues would not do. They share a lock among all workers, so that none can be killed
safely, and their named semaphores stay in /dev/shm when a job is killed.
"""

import multiprocessing
import os
import queue
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

_CLOSE = object()


@dataclass(frozen=True)
class RestartPoint:
    """A moment in a worker's life from which a replacement can repeat its work."""

    tasks: int = 0  # How many tasks the worker had taken.
    answers: int = 0  # How many answers it had given.
    random_state: bytes | None = None  # The global generators, pickled. None stands for the worker's start.


@dataclass(frozen=True)
class Trouble:
    """Why a forked worker cannot go on."""

    description: str  # It completes "loader worker 0 ...".
    needs_server: bool = False  # Another fork would fail in the same way.


class Sender:
    """Writes to a pipe from a thread, so that a full pipe never holds the caller up."""

    def __init__(self, connection: Connection, serialise: Callable[[Any], Any]) -> None:
        self._waiting: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._send_all, args=(connection, serialise), daemon=True).start()

    def put(self, message: Any) -> None:
        self._waiting.put(message)

    def close(self) -> None:
        self._waiting.put(_CLOSE)

    def _send_all(self, connection: Connection, serialise: Callable[[Any], Any]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with connection:
            while (message := self._waiting.get()) is not _CLOSE:
                data = serialise(message)
                try:
                    connection.send_bytes(data)
                except BrokenPipeError:  # The other side has ended.
                    return
                del message, data  # A batch must not stay in memory until the next one comes.


class Event:
    """A flag that the rank sets for all its workers. It cannot be cleared."""

    def __init__(self) -> None:
        self._reader, self._writer = multiprocessing.Pipe(duplex=False)

    def set(self) -> None:
        os.write(self._writer.fileno(), b".")

    def is_set(self) -> Any:
        return self._reader.poll()
