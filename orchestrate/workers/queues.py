"""Runs in the rank: the queues that a DataLoader is given. They keep what a worker's replacement must repeat."""

import io
import multiprocessing
import multiprocessing.connection
import pickle
import queue
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from orchestrate.workers.channels import Answer, Sender, Trouble

# A replacement repeats all of its predecessor's work. So a worker that has been given more than this is not replaced.
_MOST_TASKS = 100_000
_MOST_BYTES = 32_000_000
_NOTHING = object()


class Tasks:
    """One worker's queue of indices, and the account of what it has been asked and has answered."""

    def __init__(self) -> None:
        self.answers = 0  # How many of the worker's answers have reached the DataLoader.
        self.checksum = 0  # The checksum of those answers.
        self.trouble: Trouble | None = None
        self.answer_pipe: Connection | None = None  # The current process's pipe. Answers on any other are dropped.
        self._lock = threading.Lock()
        self._history: list[bytes] = []
        self._sent = 0
        self._sent_bytes = 0
        self.has_ended = False
        self._sender: Sender | None = None

    def put(self, task: Any) -> None:
        self.has_ended = task is None
        buffer = io.BytesIO()
        _TaskPickler(buffer).dump(task)
        data = buffer.getvalue()
        self._sent += 1
        self._sent_bytes += len(data)
        self._history.append(data)
        if self._sender:
            self._sender.put(data)
            if not self.can_be_repeated:
                self._history.clear()

    @property
    def can_be_repeated(self) -> bool:
        return self._sent <= _MOST_TASKS and self._sent_bytes <= _MOST_BYTES

    def connect(self, task_pipe: Connection, answer_pipe: Connection) -> None:
        """Send all tasks so far, and every later one, to a new process."""
        self.close()
        self._sender = Sender(task_pipe, bytes)
        for task in self._history:
            self._sender.put(task)
        self.answer_pipe = answer_pipe
        self.trouble = None

    def give_up_on_process(self, trouble: Trouble) -> None:
        """Take no more answers from the current process, so that the count of those taken is final."""
        with self._lock:
            self.answer_pipe = None
            self.trouble = trouble

    def accept(self, pipe: object, message: Answer | Trouble) -> bool:
        """Take note of a message from the worker. Return whether it is an answer for the DataLoader."""
        if isinstance(message, Trouble):
            self.give_up_on_process(message)
            return False
        with self._lock:
            if pipe is not self.answer_pipe:
                return False
            self.answers += 1
            self.checksum = message.checksum
            return True

    def close(self) -> None:
        if self._sender:
            self._sender.close()

    def cancel_join_thread(self) -> None:
        """Do nothing: no exit waits for the sender."""


class _TaskPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """Send a tensor without the rest of its storage. An index is often one element of a long permutation."""
        if isinstance(obj, sys.modules["torch"].Tensor):
            return obj.clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


class Answers:
    """The queue of batches from all of a loader's workers. Each worker has a pipe of its own."""

    def __init__(self) -> None:
        self._pipes: dict[Connection, Tasks] = {}
        self._from_rank, self._to_reader = multiprocessing.Pipe(duplex=False)

    def add(self, pipe: Connection, tasks: Tasks, is_replacement: bool) -> None:
        self._pipes[pipe] = tasks
        if is_replacement:
            self.put(None)  # The thread that pins memory may be waiting on the earlier pipes alone.

    def put(self, message: Any) -> None:
        """Wake the reader with a message from the rank itself. None only wakes it."""
        self._to_reader.send(message)

    def get(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        while ready := multiprocessing.connection.wait([self._from_rank, *self._pipes], deadline - time.monotonic()):
            answer = self._receive(ready[0])
            if answer is not _NOTHING:
                return answer
        raise queue.Empty

    def _receive(self, pipe: Any) -> Any:
        if pipe is self._from_rank:
            return pipe.recv() or _NOTHING
        tasks = self._pipes.pop(pipe)
        try:
            data = pipe.recv_bytes()
        except (EOFError, OSError):  # The worker has ended. If it should not have, the DataLoader says so.
            pipe.close()
            return _NOTHING
        self._pipes[pipe] = tasks  # The pipe goes to the back, so that the workers take turns.
        if pipe is not tasks.answer_pipe:
            return _NOTHING
        try:
            message = pickle.loads(data)  # Loading fetches each tensor's descriptor from the worker.
        except (EOFError, OSError):
            if pipe is not tasks.answer_pipe:  # The worker was killed meanwhile, to be replaced.
                return _NOTHING
            time.sleep(0.5)  # torch now asks whether a worker has died, which the server reports a moment later.
            raise
        return message.content if tasks.accept(pipe, message) else _NOTHING

    def close(self) -> None:
        """Do nothing: the pipes close when the DataLoader lets go of this queue."""

    def cancel_join_thread(self) -> None:
        """Do nothing: this queue has no thread."""
