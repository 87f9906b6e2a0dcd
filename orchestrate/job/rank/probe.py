"""A thread in the rank that tells the guard what the rank is doing, and flushes unfinished lines.

The probe reads no variable of any frame: before Python 3.13, that alone rewrites `locals()`.
"""

import _thread
import contextlib
import dataclasses
import json
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from orchestrate.job import rank_state
from orchestrate.job.patches import torch_collectives, torch_hooks
from orchestrate.job.rank import service_calls, stop_signal
from orchestrate.util import file_descriptors, patching, stacks, system
from orchestrate.util.stacks import Frame
from orchestrate.workers import server

QUICK = b"q"
FULL = b"f"
_FLUSH_S = 0.5
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


@contextlib.contextmanager
def running(descriptor: int) -> Iterator[None]:
    """The thread is not one of `threading`'s, so the program neither sees it nor waits for it."""
    connection = socket.socket(fileno=descriptor)
    started = threading.Event()
    ended = threading.Event()
    main_thread = threading.get_ident()
    pid = os.getpid()

    def serve() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        system.name_own_thread("probe")
        started.set()
        try:
            _answer(connection, main_thread)
        finally:
            ended.set()

    _thread.start_new_thread(serve, ())
    started.wait()
    yield
    with contextlib.suppress(OSError):  # The program has closed our descriptor.
        if os.getpid() == pid:  # A child that the program has forked shares the socket, and has no such thread.
            connection.shutdown(socket.SHUT_RDWR)
            ended.wait(_FLUSH_S)
        connection.close()


def _answer(connection: socket.socket, main_thread: int) -> None:
    """The probe's work must not pass for the rank's: `send` is not counted as I/O, and it reports its CPU time."""
    # The program closed our descriptor; the guard falls back on signals.
    with contextlib.suppress(OSError, ValueError):
        while True:
            asked = select.select([connection], [], [], _FLUSH_S)[0]
            with server.fork_lock:
                for stream in (sys.__stdout__, sys.__stderr__):
                    with contextlib.suppress(OSError, ValueError, AttributeError):
                        stream.flush()  # type: ignore[union-attr]
                if not asked:
                    continue
                questions = connection.recv(4096)
                if not questions:
                    return
                answer = _observe(main_thread, full=questions.endswith(FULL))
            connection.sendall(
                json.dumps(answer | {"own_cpu": time.thread_time()}, default=dataclasses.asdict).encode() + b"\n"
            )


def _places() -> dict[int, list[tuple[Frame, int]]]:
    """Return each other thread's frames, with the instruction at which each stands.

    The real frames are let go at once, because to hold one keeps its function's variables alive.
    """
    return {
        thread: [(stacks.describe(frame), frame.f_lasti) for frame in stacks.walk(innermost)]
        for thread, innermost in sys._current_frames().items()
        if thread != threading.get_ident()
    }


def _observe(main_thread: int, full: bool) -> dict[str, Any]:
    threads = _places()
    main = threads.pop(main_thread, [])
    stack = [frame for frame, _ in main]
    answer: dict[str, Any] = {
        "stack": stack,
        "position": [
            rank_state.progress(),
            *((frame.function, offset) for frame, offset in main if stacks.is_users(frame.file)),
        ],
        "collectives": {},
        "handles": [int(signum) for signum in _STOP_SIGNALS if _has_own_handler(signum)],
        "has_handled": stop_signal.handled_so_far(),
    }
    facts = torch_hooks.facts()

    def ask_torch() -> None:
        answer["collectives"] = torch_collectives.counts()
        if full:
            facts.update(torch_collectives.observe(main_thread))

    patching.attempt("the names of collectives in stall reports", ask_torch, "collectives")
    if full:
        facts["service_calls"] = service_calls.seconds_since()
        native_ids = {thread.ident: thread.native_id for thread in threading.enumerate()}
        answer |= {
            "threads": [[frame for frame, _ in places] for places in threads.values()],
            "thread_ids": [native_ids.get(thread) for thread in threads],
            "socket_bytes": file_descriptors.socket_bytes(),
            "worker": torch_hooks.awaited_worker(),
            "facts": facts,
        }
    return answer


def _has_own_handler(signum: int) -> bool:
    handler = signal.getsignal(signum)
    return callable(handler) and handler is not signal.default_int_handler
