"""`orchestrate.should_stop`: all ranks stop at the same step, yet no step pays for a collective.

A thread in each rank watches the store. Once any rank has been signalled, each holds its next call, and
publishes how many calls it has made. All then stop at the call after the highest of those.
"""

import _thread
import atexit
import contextlib
import functools
import itertools
import os
import queue
import signal
import threading
import time
from typing import Any

import torch.distributed as dist

from orchestrate.job import step_counts
from orchestrate.job.patches import torch_hooks
from orchestrate.job.rank import stop_signal
from orchestrate.training import group
from orchestrate.util import environment, system

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_ASK_EVERY_S = 1  # A rank that was not signalled itself learns of an interruption within this time.
_agreements = itertools.count()


class _Steps:
    """Counts the calls of `should_stop`, for `status`."""

    def __init__(self) -> None:
        self.taken: int | None = None

    def count(self) -> None:
        """A later attempt may have resumed from a checkpoint that we have not seen, and then has no count."""
        if self.taken is None and os.environ.get(environment.ATTEMPT) == "0":
            self.taken = 0
        if self.taken is not None:
            self.taken += 1
            step_counts.note(step_counts.Counter.STOP_CHECKS, self.taken)


_steps = _Steps()


def should_stop() -> bool:
    """Return whether the job is being interrupted by a preemption, a time limit or a cancel.

    Call it once a step, on every rank. When it is true, save a checkpoint and return. The job is then requeued, or can
    be resumed.
    """
    _steps.count()
    return _agreement().next_step()


def note_resume(step: int) -> None:
    """Say that the program has loaded its checkpoint of that step."""
    _steps.taken = step


def is_in_use() -> bool:
    """Return whether the program has called `should_stop`."""
    return _agreement.cache_info().currsize > 0


@functools.cache
def _agreement() -> "Agreement":
    return Agreement(*group.position())


class Agreement:
    def __init__(self, rank: int, world_size: int) -> None:
        self._rank = rank
        self._world_size = world_size
        self._calls = 0
        self._holding = False
        self._stop_at: int | None = None
        self._counting = threading.Lock()
        self._decided = threading.Event()
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()  # Unlike an event, it is safe in a signal handler.
        stop_signal.note_watching(True)
        for signum in SIGNALS:
            signal.signal(signum, functools.partial(self._on_signal, signal.getsignal(signum)))
        if world_size > 1:
            self._store = dist.PrefixStore(f"orchestrate/stop{next(_agreements)}", torch_hooks.default_store())
            self._leaving = threading.Event()
            self._has_left = threading.Event()
            _thread.start_new_thread(self._run_thread, ())
            atexit.register(self.leave)

    def _on_signal(self, earlier: Any, signum: int, frame: Any) -> None:
        stop_signal.note()
        self._wakes.put(None)
        if callable(earlier):
            earlier(signum, frame)

    def next_step(self) -> bool:
        if self._world_size == 1:
            return stop_signal.note_answer(stop_signal.has_arrived())
        with self._counting:
            hold = self._holding or stop_signal.has_arrived()
            if not hold:
                self._calls += 1
                return False
        self._decided.wait()
        self._calls += 1
        return stop_signal.note_answer(self._stop_at is None or self._calls >= self._stop_at)

    def _run_thread(self) -> None:
        """The thread is not one of `threading`'s, so the program neither sees it nor waits for it."""
        system.name_own_thread("stop")
        try:
            self._watch()
        finally:
            self._has_left.set()

    def _watch(self) -> None:
        with contextlib.suppress(dist.DistError):  # The store has gone, and the job with it.
            while not (stop_signal.has_arrived() or self._store.check(["asked"])):
                with contextlib.suppress(queue.Empty):
                    self._wakes.get(timeout=_ASK_EVERY_S)
                if self._leaving.is_set():
                    self._publish()  # The others may yet be asked, and must not wait for us.
                    return
            with self._counting:
                self._holding = True
            self._store.set("asked", "1")
            self._publish()
            keys = [str(rank) for rank in range(self._world_size)]
            while not self._store.check(keys) and not self._leaving.is_set():
                time.sleep(0.01)  # A blocking wait would lock the store for the main thread too.
            if not self._leaving.is_set():
                self._stop_at = 1 + max(int(calls) for calls in self._store.multi_get(keys))
            self._decided.set()
            return
        self._store_is_gone()

    def _store_is_gone(self) -> None:
        """Where rank 0 hosts the store, it goes when rank 0 has finished. Then a signal alone decides."""
        while not (stop_signal.has_arrived() or self._holding or self._leaving.wait(0.1)):
            pass
        self._decided.set()

    def _publish(self) -> None:
        self._store.set(str(self._rank), str(self._calls))

    def leave(self) -> None:
        if self._world_size > 1:
            self._leaving.set()
            self._wakes.put(None)
            self._has_left.wait(2)
