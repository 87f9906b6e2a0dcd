"""The worker server, from which workers are forked: a copy of the rank while that was clean, or a new interpreter."""

import builtins
import contextlib
import faulthandler
import importlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.popen_fork
import os
import pickle
import socket
import sys
import threading
import time
import types
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from orchestrate.util import file_descriptors, processes, procfs, system
from orchestrate.workers import variables
from orchestrate.workers.payload import Unsendable

Load = Callable[[list[int], list[int]], Callable[[], None]]
FDS_IN_A_MESSAGE = 250  # The kernel passes at most 253.
fork_lock = threading.Lock()  # The probe works under it too, so that a child finds the probe at rest.
_harmless_threads: set[int] = set()


@dataclass(frozen=True)
class Start:
    """A request for a worker. Two pipes for replies follow it, then the open files, then each payload's descriptors."""

    load: Load
    open_files: list[int]  # The numbers that they have in the rank.
    shared_fds: int
    own_fds: int
    confirm: bool


def main(descriptor: str, stack_dumps: str = "") -> int:
    """Serve as a new interpreter. The rank waits for this process, so a detached one does the work."""

    def serve_anew() -> None:
        sys.modules["__main__"] = types.ModuleType("__main__")
        sys.modules["__mp_main__"] = sys.modules["__main__"]
        vars(sys.modules["__main__"]).update(__builtins__=builtins)
        connection = Connection(file_descriptors.move_aside(int(descriptor)))
        if stack_dumps:
            dumps = file_descriptors.move_aside(int(stack_dumps))
            faulthandler.enable(dumps)
            faulthandler.register(system.DUMP_STACK, dumps)
        release_ranks_files()
        serve(connection, {})

    processes.fork_detached(serve_anew)
    return 0


def release_ranks_files() -> None:
    """Let go of the program's files, so that a pipe or a lock that the rank closes is really closed.

    Their numbers stay taken. Each worker is sent the files that the rank has open when it starts.
    """
    system.name_own_thread("workers")
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in file_descriptors.open_files().keys() - {1, 2}:
        os.dup2(nothing, fd, inheritable=False)
    os.close(nothing)


def serve(connection: Connection, baseline: dict[variables.Key, variables.Variable]) -> None:
    expect_threads()
    workers: dict[int, tuple[Any, Connection]] = {}
    listening = [connection]
    while listening or workers:
        for ready in multiprocessing.connection.wait([*listening, *workers]):
            if isinstance(ready, int):
                _report(*workers.pop(ready))
                continue
            try:
                request, *details = connection.recv()
            except EOFError:
                return
            if request == "checksums":
                os.waitpid(processes.fork(lambda: connection.send(variables.checksums(baseline))), 0)
            elif request == "start":
                worker, status = _fork_worker(connection, *details)
                workers[worker.sentinel] = worker, status
                connection.send(worker.pid)
            elif _hand_over(connection, baseline, *details):
                listening = []
    os.wait()  # The successor would die with us.


def _hand_over(
    connection: Connection, baseline: dict[variables.Key, variables.Variable], modules: list[str], restore: bytes
) -> bool:
    """Fork a successor that imports the modules. True if it stayed clean, and serves from now on."""
    is_ready, is_ready_in = multiprocessing.Pipe(duplex=False)

    def succeed() -> None:
        pickle.loads(restore)()
        expect_threads()
        with contextlib.suppress(Exception):  # The worker will meet the same error, and report it.
            for name in modules:
                importlib.import_module(name)
            if is_clean():
                is_ready_in.send(True)
                connection.send(None)
                serve(connection, baseline)

    pid = processes.fork(succeed)
    is_ready_in.close()
    with is_ready:
        try:
            return bool(is_ready.recv())
        except EOFError:
            os.waitpid(pid, 0)
            connection.send(None)
            return False


def _fork_worker(connection: Connection, start: Start) -> tuple[Any, Connection]:
    # The rank's files keep their numbers in the worker. Until it has them, nothing else may take those numbers.
    reserved = [os.open(os.devnull, os.O_RDONLY)]
    while reserved[-1] < max(start.open_files, default=0):
        reserved.append(os.dup(reserved[0]))
    received: list[int] = []
    with as_socket(connection) as channel:
        while len(received) < 2 + len(start.open_files) + start.shared_fds + start.own_fds:
            more = socket.recv_fds(channel, 1, FDS_IN_A_MESSAGE)[1]
            if not more:
                raise OSError("the worker server got no descriptors: Too many open files, or the rank has ended")
            received += more
    status, loaded, *fds = received
    files = fds[: len(start.open_files)]
    payloads = fds[len(start.open_files) :]

    def main() -> None:
        connection.close()
        system.die_with_parent()
        for fd in reserved:
            os.close(fd)
        for fd, number in zip(files, start.open_files, strict=True):
            os.dup2(fd, number, inheritable=number <= 2)
            os.close(fd)
        with Connection(loaded, readable=False) as answer:
            try:
                work = start.load(payloads[: start.shared_fds], payloads[start.shared_fds :])
            except Exception as error:
                if not start.confirm:
                    raise
                answer.send(_reason(error))
                return
            if start.confirm:
                answer.send(None)
        work()

    worker = multiprocessing.get_context("fork").Process(target=main, daemon=True)
    worker.start()
    for fd in (loaded, *fds, *reserved):
        os.close(fd)
    return worker, Connection(status, readable=False)


def _reason(error: Exception) -> str:
    if isinstance(error, Unsendable):
        return str(error)
    return f"the dataset could not be unpickled in a worker ({type(error).__name__}: {error})"


def _report(worker: Any, status: Connection) -> None:
    worker.join()
    if worker.exitcode:
        processes.remove_leftovers(worker.pid)
    with status, contextlib.suppress(OSError):
        status.send(worker.exitcode)
    worker.close()


def as_socket(connection: Connection) -> socket.socket:
    channel = socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
    channel.setblocking(True)  # The program may have set a default timeout.
    return channel


def expect_threads() -> None:
    """The threads so far are our probe and idle pools that know about fork."""
    _harmless_threads.update(procfs.native_threads())


def is_clean() -> bool:
    """Return whether this process is safe to fork: no other thread can hold a lock, and CUDA is untouched."""
    torch = sys.modules.get("torch")
    if threading.active_count() > 1 or (torch and torch.cuda.is_initialized()):
        return False
    if procfs.native_threads() - _harmless_threads:  # OpenBLAS ends its threads at a fork; others stay.
        processes.wait_for(processes.fork(lambda: 0))
        time.sleep(0.005)
    return not procfs.native_threads() - _harmless_threads
