"""The worker server: a copy of the rank, forked while the rank was clean, from which workers are forked.

Clean means that no other thread exists, so no lock can be held, and that CUDA is untouched.
"""

import contextlib
import functools
import importlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.popen_fork
import os
import pickle
import signal
import socket
import sys
import threading
import time
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from orchestrate import system
from orchestrate.task import probe
from orchestrate.task.workers import variables
from orchestrate.task.workers.parcel import Parcel, Unsendable

Load = Callable[[list[int], list[int]], Callable[[], None]]


@dataclass
class _Server:
    connection: Connection
    baseline: dict[tuple[int, str | int], variables.Variable]
    modules: set[str]
    pid: int = 0
    tried: set[str] = field(default_factory=set)


_server: _Server | None = None
_harmless_threads: set[int] = set()
_asking = threading.Lock()


def expect_threads() -> None:
    """The threads so far are our probe and idle pools that know about fork."""
    _harmless_threads.update(system.native_threads())


def is_clean() -> bool:
    torch = sys.modules.get("torch")
    if threading.active_count() > 1 or (torch and torch.cuda.is_initialized()):
        return False
    if system.native_threads() - _harmless_threads:  # OpenBLAS ends its threads at a fork; others stay
        os.waitpid(system.fork(lambda: 0), 0)
        time.sleep(0.005)
    return not system.native_threads() - _harmless_threads


def start_if_clean() -> None:
    """Called before the program is imported, and again after: the later server knows more."""
    global _server
    with probe.busy:
        if not is_clean():
            return
        if earlier := _server:
            earlier.connection.close()
            system.send(earlier.pid, signal.SIGKILL)
        ours, theirs = multiprocessing.Pipe()
        _server = _Server(ours, variables.find(), set(sys.modules))
        _server.pid = system.fork(lambda: _serve(theirs))  # its signals stay blocked
        theirs.close()
        if earlier:
            os.waitpid(earlier.pid, 0)


def baseline() -> dict[tuple[int, str | int], variables.Variable]:
    """The user's variables as they were when the server was forked."""
    return _server.baseline if _server else {}


def baseline_value(owner: int, name: str | int) -> Any:
    return baseline()[owner, name].value


@functools.cache
def baseline_checksums() -> Any:
    return _ask(("checksums",))


def has_loaded(owner: Any, imports: set[str]) -> bool:
    """Whether a worker will have this module, class or function, once it has made those imports."""
    assert _server
    module = owner.__name__ if isinstance(owner, types.ModuleType) else owner.__module__
    if module == "__main__":  # what it defined later travels by value, with its attributes
        return isinstance(owner, types.ModuleType) or id(owner) in {id(v.value) for v in baseline().values()}
    return module in _server.modules or module in imports


def preload(modules: set[str], restore: Callable[[], None]) -> None:
    """Have the server import what each worker would have to, unless that leaves it unclean."""
    if _server and (new := {name for name in modules if name in sys.modules} - _server.modules - _server.tried):
        _server.tried |= new
        _ask(("preload", [name for name in sys.modules if name in new], pickle.dumps(restore)))


def start_worker(load: Load, shared: Parcel, own: Parcel, confirm: bool) -> "_Handle":
    """With `confirm`, wait until the worker has loaded its parcels."""
    status, status_in = multiprocessing.Pipe(duplex=False)
    loaded, loaded_in = multiprocessing.Pipe(duplex=False)
    with status_in, loaded_in:
        fds = [status_in.fileno(), loaded_in.fileno(), *shared.fds, *own.fds]
        handle = _Handle(_ask(("start", load, len(shared.fds), confirm), fds), status)
    with loaded:
        try:
            problem = loaded.recv() if confirm else None
        except EOFError:
            problem = "the worker died"
    if problem:
        raise Unsendable(f"the dataset could not be unpickled in a worker ({problem})")
    return handle


def _ask(request: tuple[Any, ...], fds: list[int] | None = None) -> Any:
    if _server is None:
        raise Unsendable("this process was not clean enough for a worker server")
    try:
        with _asking:
            _server.connection.send(request)
            if fds:
                with _as_socket(_server.connection) as channel:
                    socket.send_fds(channel, [b"."], fds)
            return _server.connection.recv()
    except (EOFError, ConnectionError):
        raise Unsendable("the worker server has died") from None


def _as_socket(connection: Connection) -> socket.socket:
    channel = socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
    channel.setblocking(True)  # whatever the program's default timeout
    return channel


class _Handle(multiprocessing.popen_fork.Popen):
    """The rank's view of a worker, whose exit code the server passes on."""

    def __init__(self, pid: int, status: Connection) -> None:
        self.pid, self.returncode, self.finalizer = pid, None, None
        self._status, self.sentinel = status, status.fileno()
        self._killed = False

    def kill(self) -> None:
        if self.poll() is None:
            self._killed = True
            system.send(self.pid, signal.SIGKILL)

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        if self.returncode is None and self._status.poll(0 if flag == os.WNOHANG else None):
            try:
                self.returncode = self._status.recv()
            except EOFError:
                self.returncode = -signal.SIGKILL
            if self.returncode < 0 and not self._killed:  # torch can tell this only of its own children
                name = system.signal_name(-self.returncode)
                print(f"loader worker {self.pid} was killed by {name}", file=sys.stderr)
        return self.returncode


def _serve(connection: Connection) -> None:
    assert _server
    _server.connection.close()
    _harmless_threads.update(system.native_threads())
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
                os.waitpid(system.fork(lambda: connection.send(variables.checksums(baseline()))), 0)
            elif request == "start":
                worker, status = _fork_worker(connection, *details)
                workers[worker.sentinel] = worker, status
                connection.send(worker.pid)
            elif _hand_over(connection, *details):
                listening = []
    signal.pause()  # the successor dies with us


def _hand_over(connection: Connection, modules: list[str], restore: bytes) -> bool:
    """Fork a successor that imports the modules. True if it stayed clean, and serves from now on."""
    verdict, verdict_in = multiprocessing.Pipe(duplex=False)

    def succeed() -> None:
        pickle.loads(restore)()
        _harmless_threads.update(system.native_threads())
        with contextlib.suppress(Exception):  # the worker will meet the same error, and report it
            for name in modules:
                importlib.import_module(name)
            if is_clean():
                verdict_in.send(True)
                connection.send(None)
                _serve(connection)

    pid = system.fork(succeed)
    verdict_in.close()
    with verdict:
        try:
            return bool(verdict.recv())
        except EOFError:
            os.waitpid(pid, 0)
            connection.send(None)
            return False


def _fork_worker(connection: Connection, load: Load, shared: int, confirm: bool) -> tuple[Any, Connection]:
    with _as_socket(connection) as channel:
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
    system.remove_shared_memory(worker.pid)
    with status, contextlib.suppress(OSError):
        status.send(worker.exitcode)
    worker.close()
