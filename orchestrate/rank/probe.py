"""A thread in the rank that tells the guard what the rank is doing, and flushes unfinished lines."""

import _thread
import contextlib
import dataclasses
import inspect
import json
import select
import signal
import socket
import sys
import threading
import time
from types import FrameType
from typing import Any

from orchestrate.hooks import torch_collectives, torch_hooks
from orchestrate.util import stacks, system
from orchestrate.util.activity import activity
from orchestrate.workers import clean

QUICK, FULL = b"q", b"f"
_FLUSH_S = 0.5
_POOLS = ("futures/thread.py", "futures/_base.py", "multiprocessing/pool.py")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def start(connection: int) -> None:
    """The thread is not one of `threading`'s, so the program neither sees it nor waits for it."""
    started = threading.Event()
    _thread.start_new_thread(_serve, (socket.socket(fileno=connection), threading.get_ident(), started))
    started.wait()


def _serve(connection: socket.socket, main_thread: int, started: threading.Event) -> None:
    """Its own work must not pass for the rank's: `send` is not counted as I/O, and it reports its CPU time."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    system.name_own_thread("probe")
    started.set()
    # The program closed our descriptor; the guard falls back on signals.
    with contextlib.suppress(OSError, ValueError):
        while True:
            asked = select.select([connection], [], [], _FLUSH_S)[0]
            with clean.fork_lock:
                for stream in (sys.__stdout__, sys.__stderr__):
                    with contextlib.suppress(OSError, ValueError):
                        stream.flush()  # type: ignore[union-attr]
                if not asked:
                    continue
                if not (questions := connection.recv(4096)):
                    return
                answer = _observe(main_thread, full=questions.endswith(FULL))
            connection.sendall(
                json.dumps(answer | {"own_cpu": time.thread_time()}, default=dataclasses.asdict).encode() + b"\n"
            )


def _observe(main_thread: int, full: bool) -> dict[str, Any]:
    threads = sys._current_frames()
    del threads[threading.get_ident()]
    main = stacks.walk(threads.pop(main_thread))
    own = [frame for frame in main if stacks.is_users(frame.f_code.co_filename)]
    steps = [activity.replaced_workers, activity.logged, activity.printed]
    answer = {
        "stack": stacks.frames_of(main[-1]),
        "position": [*steps, *((frame.f_code.co_name, frame.f_lasti) for frame in own)],
        "collectives": torch_collectives.counts(),
        "handles": [int(signum) for signum in _STOP_SIGNALS if has_own_handler(signum)],
    }
    if full:
        facts = {"joined": activity.joins > 0, "passes": activity.passes, "batches": activity.batches}
        answer |= {
            "threads": [stacks.frames_of(frame) for frame in threads.values()],
            "variables": _digest(main),
            "others_variables": sorted(_digest(stacks.walk(frame)) for frame in threads.values()),
            "socket_bytes": system.socket_bytes(),
            "worker": torch_hooks.awaited_worker(activity.fetching),
            "facts": facts | torch_collectives.observe(main),
        }
    return answer


def has_own_handler(signum: int) -> bool:
    handler = signal.getsignal(signum)
    ours = getattr(handler, "__module__", "") == "orchestrate.rank.rank"
    return callable(handler) and handler is not signal.default_int_handler and not ours


def _digest(stack: list[FrameType]) -> int:
    """Return a digest of a thread's variables. A loop that mostly sleeps stands on one line, but its variable moves."""
    values: list[object] = []
    for frame in stack:
        if stacks.is_users(frame.f_code.co_filename) or frame.f_code.co_filename.endswith(_POOLS):
            variables = frame.f_locals
            # A float is left out, as it is most often the time in a loop that polls.
            values += [v if type(v) in (int, str) else id(v) for v in list(variables.values()) if type(v) is not float]
            if isinstance(variables, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED and not frame.f_trace:
                variables.clear()  # Before Python 3.13 this is a copy, which would keep tensors alive.
    return hash(tuple(values))
