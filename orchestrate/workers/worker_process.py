"""Runs in a loader worker, forked or from the server: torch's loop, between our ends of its two queues."""

import faulthandler
import gc
import multiprocessing
import multiprocessing.resource_sharer
import os
import queue
import re
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

from orchestrate.job.patches import python_hooks, torch_hooks
from orchestrate.util import environment, file_descriptors, stacks, system
from orchestrate.workers import evidence
from orchestrate.workers.channels import Answer, Sender, Trouble
from orchestrate.workers.variables import LOCKS

_CAUSED_BY_FORK = re.compile(
    r"in forked subprocess|fork-based multiprocessing|not fork-safe|CUDA error: initialization error"
)


class QueuePlace:
    """Stands for each of the two queues among the arguments of torch's loop, until the worker has started."""


@dataclass(frozen=True)
class Assignment:
    """What one worker process gets, beside the dataset."""

    task_pipe: Connection
    answer_pipe: Connection
    answers_to_drop: int  # The DataLoader has had this many answers from earlier processes,
    checksum: int  # and this is their checksum.
    may_be_replaced: bool  # The process or a predecessor is a watched fork.
    process_number: tuple[int, ...]  # As multiprocessing numbers its processes. Some programs make a seed of it.
    stack_file: int | None  # Where a watched worker writes its stack when it is asked. None if it is not watched.
    may_ask_for_server: bool
    renews_locks: bool  # The process is a fork, and its predecessors have deadlocked.


def work(loop: Callable[..., None], arguments: list[Any], assignment: Assignment) -> None:
    if assignment.renews_locks:
        open_locks()
    torch_hooks.outlast_stop_signals_in_worker()
    # Tensors travel through a socket, whose path has at most 107 bytes. The guard removes this folder.
    python_hooks.set_up_this_process(
        assignment.process_number, file_descriptors.short_path(os.environ[environment.SOCKETS])
    )
    link = _Link(assignment)
    if assignment.stack_file is not None:
        _prepare_to_be_watched(assignment.stack_file)
    if assignment.renews_locks:
        restart_thread_pools()
    loop(*(link if argument is QueuePlace else argument for argument in arguments))


def _prepare_to_be_watched(stack_file: int) -> None:
    """Start and name all the threads that are not the program's, so that the watch can tell them apart."""
    os.close(multiprocessing.resource_sharer.DupFd(stack_file).detach())  # Start the thread that shares tensors.
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread.native_id:
            system.mark_as_helper(thread.native_id)
    faulthandler.register(system.DUMP_WORKER_STACK, stack_file, all_threads=False)


class _Link:
    """Both of the worker's queues: `get` takes a task, and `put` gives an answer."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._sender = Sender(assignment.answer_pipe, _serialise)
        self._answers = 0
        self._checksum = 0

    def get(self, timeout: float) -> Any:
        if not self._assignment.task_pipe.poll(timeout):
            raise queue.Empty
        try:
            return self._assignment.task_pipe.recv()
        except EOFError:  # The rank has ended.
            raise SystemExit from None

    def put(self, answer: tuple[Any, Any]) -> None:
        """A replacement drops the answers that the DataLoader has had, and checks that its own were the same."""
        error = torch_hooks.text_of_worker_error(answer[1])
        self._answers += 1
        if self._assignment.may_be_replaced:
            self._checksum = evidence.checksum("an error" if error else answer[1], self._checksum)
        if self._answers == self._assignment.answers_to_drop and self._checksum != self._assignment.checksum:
            differs = "gave other batches than its predecessor when it repeated that one's work"
            self._sender.put(Trouble(differs, is_final=True))
        elif self._answers <= self._assignment.answers_to_drop:
            return
        elif error and self._assignment.may_ask_for_server and _CAUSED_BY_FORK.search(error):
            self._sender.put(Trouble(_describe(error), needs_server=True))
        else:
            self._sender.put(Answer(answer, self._checksum))

    def close(self) -> None:
        """Do nothing: the worker is about to end."""

    def cancel_join_thread(self) -> None:
        """Do nothing: no exit waits for the sender."""


def _describe(error: str) -> str:
    message = error.strip().splitlines()[-1][:120]
    return f"failed as only a forked process does ({message}), at {stacks.where(stacks.parse_traceback(error))}"


def _serialise(answer: Any) -> Any:
    try:
        return ForkingPickler.dumps(answer)
    except Exception:  # multiprocessing's own queue would drop this batch, and the rank would wait for it for ever.
        traceback.print_exc()
        os._exit(1)


def open_locks() -> None:
    """Free the locks that the rank's other threads held, which do not exist in a fork and would never let go.

    A worker that replaces a deadlocked one calls this before it starts any thread of its own.
    """
    for each in _objects():
        if type(each) in LOCKS:
            python_hooks.open_lock(each)


def restart_thread_pools() -> None:
    """A pool has no threads in a fork, and would never answer."""
    for each in _objects():
        python_hooks.restart_if_thread_pool(each)


def _objects() -> list[Any]:
    gc.unfreeze()  # What a warm rank has inherited would not be listed.
    return gc.get_objects()
