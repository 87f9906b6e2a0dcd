"""The worker server: a copy of the rank, forked while the rank was clean, from which workers are forked."""

import contextlib
import importlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.popen_fork
import os
import pickle
import signal
import socket
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from orchestrate import processes, system
from orchestrate.task.workers import clean, variables

Load = Callable[[list[int], list[int]], Callable[[], None]]


def serve(connection: Connection, baseline: dict[variables.Key, variables.Variable]) -> None:
    clean.expect_threads()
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
    signal.pause()  # the successor dies with us


def _hand_over(
    connection: Connection, baseline: dict[variables.Key, variables.Variable], modules: list[str], restore: bytes
) -> bool:
    """Fork a successor that imports the modules. True if it stayed clean, and serves from now on."""
    verdict, verdict_in = multiprocessing.Pipe(duplex=False)

    def succeed() -> None:
        pickle.loads(restore)()
        clean.expect_threads()
        with contextlib.suppress(Exception):  # the worker will meet the same error, and report it
            for name in modules:
                importlib.import_module(name)
            if clean.is_clean():
                verdict_in.send(True)
                connection.send(None)
                serve(connection, baseline)

    pid = processes.fork(succeed)
    verdict_in.close()
    with verdict:
        try:
            return bool(verdict.recv())
        except EOFError:
            os.waitpid(pid, 0)
            connection.send(None)
            return False


def _fork_worker(connection: Connection, load: Load, shared: int, confirm: bool) -> tuple[Any, Connection]:
    with as_socket(connection) as channel:
        status, loaded, *fds = socket.recv_fds(channel, 1, 253)[1]

    def main() -> None:
        connection.close()
        system.die_with_parent()
        with Connection(loaded, readable=False) as answer:
            try:
                work = load(fds[:shared], fds[shared:])
            except Exception as error:
                if not confirm:
                    raise
                answer.send(f"{type(error).__name__}: {error}")
                return
            if confirm:
                answer.send(None)
        work()

    worker = multiprocessing.get_context("fork").Process(target=main, daemon=True)
    worker.start()
    for fd in (loaded, *fds):
        os.close(fd)
    return worker, Connection(status, readable=False)


def _report(worker: Any, status: Connection) -> None:
    worker.join()
    if worker.exitcode:
        system.remove_leftovers(worker.pid)
    with status, contextlib.suppress(OSError):
        status.send(worker.exitcode)
    worker.close()


def as_socket(connection: Connection) -> socket.socket:
    channel = socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
    channel.setblocking(True)  # whatever the program's default timeout
    return channel
