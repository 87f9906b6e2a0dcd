"""What travels between a rank and one of its loader workers, and the pipes that carry it.

multiprocessing's own queues would not do. They share a lock among all workers, so that none can be killed
safely, and their named semaphores stay in /dev/shm when a job is killed.
"""

import _thread
import multiprocessing
import os
import queue
import signal
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from orchestrate.util import system

_CLOSE = object()


class Answer(NamedTuple):
    """A worker's answer for the DataLoader."""

    content: Any
    checksum: int  # The checksum of all of this worker's answers so far.


@dataclass(frozen=True)
class Trouble:
    """Why a worker cannot continue."""

    description: str  # The words that complete "loader worker 0 ...".
    needs_server: bool = False  # Another fork would fail in the same way.
    is_final: bool = False  # No other process could give the batches that are due.


class Sender:
    """Writes to a pipe from a thread, so that a full pipe never holds the caller up."""

    def __init__(self, connection: Connection, serialise: Callable[[Any], Any]) -> None:
        self._waiting: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # The thread is not one of `threading`'s, so the program does not see it.
        _thread.start_new_thread(self._send_all, (connection, serialise))

    def put(self, message: Any) -> None:
        self._waiting.put(message)

    def close(self) -> None:
        self._waiting.put(_CLOSE)

    def _send_all(self, connection: Connection, serialise: Callable[[Any], Any]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        system.mark_as_helper(_thread.get_native_id())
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
