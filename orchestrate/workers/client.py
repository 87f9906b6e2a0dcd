"""Runs in the rank: starts the worker server, and asks it for workers."""

import functools
import multiprocessing
import multiprocessing.connection
import multiprocessing.popen_fork
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from orchestrate.util import file_descriptors, processes, stacks
from orchestrate.workers import server, variables
from orchestrate.workers.payload import Payload, Unsendable


@dataclass
class _Server:
    connection: Connection
    baseline: dict[variables.Key, variables.Variable]
    modules: dict[str, types.ModuleType]  # Modules of which the server has a counterpart, or can import one.
    loaded: set[str]  # Modules that the server has imported, or has tried to.
    is_fork: bool


_server: _Server | None = None
_asking = threading.Lock()
_stack_dumps: list[int] = []


def dump_stacks_to(descriptor: int) -> None:
    """The guard reads the stacks of all workers here. A server that is no fork is given the descriptor."""
    _stack_dumps[:] = [descriptor]


def start_if_clean() -> None:
    """Called before the program starts, and again before a Hydra program's task: the later server knows more."""
    global _server
    with server.fork_lock:
        if not server.is_clean():
            return
        if _server:  # The earlier server ends when its connection does.
            file_descriptors.close_ours(_server.connection)
        ours, theirs = _connections()
        _server = _Server(ours, variables.find(), dict(sys.modules), set(sys.modules), is_fork=True)

        def serve() -> None:
            file_descriptors.close_ours(ours)
            server.release_ranks_files()
            server.serve(theirs, baseline())

        processes.fork_detached(serve)  # Its signals stay blocked.
        file_descriptors.close_ours(theirs)


def start_unless_running() -> None:
    """Start a new interpreter as the server. A rank that is under way has threads, and no fork of it is clean."""
    global _server
    if _server:
        return
    ours, theirs = _connections()
    descriptors = [theirs.fileno(), *_stack_dumps]
    subprocess.run(processes.engine_command("workers", *descriptors), pass_fds=descriptors, check=False)
    file_descriptors.close_ours(theirs)
    users = {module.__name__ for module in stacks.users_modules()} - {"__main__"}
    modules = {name: module for name, module in list(sys.modules.items()) if name not in users}
    _server = _Server(ours, {}, modules, {"__main__"}, is_fork=False)


def _connections() -> tuple[Connection, Connection]:
    ours, theirs = (Connection(file_descriptors.move_aside(end.detach())) for end in socket.socketpair())
    os.set_blocking(ours.fileno(), True)  # The program may have set a default timeout for sockets.
    os.set_blocking(theirs.fileno(), True)
    return ours, theirs


def hashes_alike() -> bool:
    """Return whether a text has the same hash in the server as here, and so a set of texts the same order."""
    return _server is None or _server.is_fork or not sys.flags.hash_randomization


def let_go() -> None:
    """Drop all that we hold of the program's, so that Python can finalize it. The server's workers run on."""
    global _server
    if _server:
        os.dup(_server.connection.fileno())
        file_descriptors.close_ours(_server.connection)
        _server = None


def baseline() -> dict[variables.Key, variables.Variable]:
    """Return the user's variables as they were when the server was forked."""
    return _server.baseline if _server else {}


def baseline_value(owner: int, name: str | int) -> Any:
    return baseline()[owner, name].value


@functools.cache
def baseline_checksums() -> Any:
    return _ask(("checksums",))


def module_in_server(name: str) -> types.ModuleType | None:
    """Return the module that had this name when the server was forked."""
    return _server.modules.get(name) if _server else None


def has_loaded(owner: Any, imports: set[str]) -> bool:
    """Return whether a worker will have this module, class or function, once it has made those imports."""
    assert _server
    module = owner.__name__ if isinstance(owner, types.ModuleType) else owner.__module__
    if module == "__main__":  # What it defined later travels by value, with its attributes.
        return isinstance(owner, types.ModuleType) or id(owner) in {id(v.value) for v in baseline().values()}
    return module in _server.modules or module in imports


def preload(modules: set[str], restore: Callable[[], None]) -> None:
    """Have the server import what each worker would have to, unless that leaves it unclean."""
    if _server is None:
        return
    new = {name for name in modules if name in sys.modules} - _server.loaded
    if new:
        _server.loaded |= new
        _ask(("preload", [name for name in sys.modules if name in new], pickle.dumps(restore)))


def start_worker(load: server.Load, shared: Payload, make_own: Callable[[], Any], confirm: bool) -> "_Handle":
    """Start a worker with this rank's open files, the payload that all workers share, and what `make_own` returns.

    With `confirm`, wait until the worker has loaded all that.
    """
    files = file_descriptors.duplicate_open_files()  # The worker's own pipes, made below, must not be among them.
    status, status_in = multiprocessing.Pipe(duplex=False)
    loaded, loaded_in = multiprocessing.Pipe(duplex=False)
    try:
        own = Payload.of(make_own())
        request = server.Start(load, list(files), len(shared.fds), len(own.fds), confirm)
        fds = [status_in.fileno(), loaded_in.fileno(), *files.values(), *shared.fds, *own.fds]
        handle = _Handle(_ask(("start", request), fds), status)
    finally:
        status_in.close()
        loaded_in.close()
        for duplicate in files.values():
            os.close(duplicate)
    with loaded:
        try:
            problem = loaded.recv() if confirm else None
        except EOFError:
            problem = "a worker died while it unpickled the dataset"
    if problem:
        raise Unsendable(problem)
    return handle


def _ask(request: tuple[Any, ...], fds: Sequence[int] = ()) -> Any:
    if _server is None:
        raise Unsendable("this process was not clean enough for a worker server")
    try:
        with _asking, server.as_socket(_server.connection) as channel:
            _server.connection.send(request)
            for start in range(0, len(fds), server.FDS_IN_A_MESSAGE):
                socket.send_fds(channel, [b"."], fds[start : start + server.FDS_IN_A_MESSAGE])
            return _server.connection.recv()
    except (EOFError, ConnectionError):
        raise Unsendable("the worker server has died") from None


class _Handle(multiprocessing.popen_fork.Popen):
    """The rank's view of a worker, whose exit code the server passes on."""

    def __init__(self, pid: int, status: Connection) -> None:
        self.pid = pid
        self.returncode = None
        self.finalizer = None
        self._status = status
        self.sentinel = status.fileno()

    def kill(self) -> None:
        if self.poll() is None:
            processes.send(self.pid, signal.SIGKILL)

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        if self.returncode is None and self._status.poll(0 if flag == os.WNOHANG else None):
            try:
                self.returncode = self._status.recv()
            except EOFError:
                self.returncode = -signal.SIGKILL
        return self.returncode
