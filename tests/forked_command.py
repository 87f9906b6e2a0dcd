"""Forks the command from a server that has made its imports, and also its queue.

Those imports are two thirds of a short launch. Each fork goes on as Python's main program, so Python runs and ends
it as any other. The supervisor, the guards and the ranks start as they do for a user. Our package counts as
installed from a wheel, so that a snapshot does not copy this checkout.
"""

import atexit
import ctypes
import fcntl
import functools
import gc
import importlib
import multiprocessing.connection
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import types
from pathlib import Path

MARK = "TEST_MARK"  # A test finds its processes by this variable, which has 32 characters.
_OURS = ["cli.main", "cli.subcommands", "cli.results", "remote.interface", "launch.experiment"]
_OURS += [f"backends.local.{name}" for name in ("backend", "executor", "command_queue")]
_OURS += [f"launch.{name}" for name in ("entry", "start", "launcher", "interception", "resume")]
_LONGEST_ORDER = 1 << 20


class Process:
    """Runs in the test, and has what the tests use of a Popen. `out` and `err` are the paths of its output."""

    def __init__(self, argv, cwd, env, out, err):
        self._news, theirs = _pair()
        with theirs, open(os.devnull) as nothing, out.open("wb") as stdout, err.open("wb") as stderr:
            _order(server(), argv, cwd, env, [nothing, stdout, stderr, theirs])
        self.args, self.pid, self.returncode = argv, int(self._news.recv(100)), None

    def poll(self, timeout=0):
        if self.returncode is None and multiprocessing.connection.wait([self._news], timeout):
            with self._news:
                self.returncode = int(self._news.recv(100))
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, signum):
        if self.poll() is None:
            os.kill(self.pid, signum)

    terminate = functools.partialmethod(send_signal, signal.SIGTERM)
    kill = functools.partialmethod(send_signal, signal.SIGKILL)


@functools.cache
def server():
    """Start it, and return the socket to it. It ends when that is closed."""
    ours, theirs = _pair()
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    program = f"import sys; sys.path[0] = {os.path.dirname(__file__)!r}; exec(__import__({__name__!r}).serve())"
    with theirs:
        process = subprocess.Popen([sys.executable, "-u", "-c", program], stdin=theirs, env=env | {MARK: "-" * 32})
    atexit.register(lambda: (ours.close(), process.wait()))
    return ours


def serve():
    """Runs in the server. Only a command or a queue returns, with the code that it is to run."""
    _warm_up()
    with socket.socket(fileno=os.dup(0)) as tests:
        while not (order := _fork_for(*_next_order(tests))):
            os.wait()
    code = _take_on(*order)
    sys.stdout.reconfigure(write_through=False)
    ours, theirs = _pair()
    if queue := os.fork():
        theirs.close()
        _offer(queue, ours)
        return code
    ours.close()
    with theirs:
        order = _next_order(theirs)
    os.setsid()
    sys.stdout.reconfigure(write_through=True)
    return _take_on(*order)


def _warm_up():
    gc.disable()
    for name in (*(f"orchestrate.{name}" for name in _OURS), "rich.cells", "pynvml"):
        importlib.import_module(name)
    importlib.import_module("orchestrate.job.rank.hydra_job").warm_up()
    for override in ("a.b=1,c", "++a/b='${c:%d}/e'", "+a=[0.1]", "a=range(1)"):  # Hydra's parser learns as it goes.
        sys.modules["orchestrate.launch.experiment"].checked(override)
    snapshot = sys.modules["orchestrate.launch.snapshot"]
    editable = snapshot._editable_installs
    checkout = Path(__file__).resolve().parent.parent
    snapshot._editable_installs = lambda path: (each for each in editable(path) if each != checkout)
    gc.freeze(), gc.set_threshold(50_000), gc.enable()  # Collections would copy the server's pages.


def _fork_for(order, fds):
    """Return the order in the command's process. Its parent, which the server leaves, tells the test how it ends."""
    if os.fork():
        for fd in fds:
            os.close(fd)
        return None
    if os.fork():
        os._exit(0)
    with socket.socket(fileno=fds.pop()) as test:
        if command := os.fork():
            test.send(b"%d" % command)
            test.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(command, 0)[1]))
            os._exit(0)
    return order, fds


def _take_on(order, fds):
    argv, cwd, env = order
    libc = ctypes.CDLL(None)
    libc.getenv.restype = ctypes.c_void_p
    if os.environ[MARK] != env[MARK]:  # /proc shows the variables that the server began with.
        ctypes.memmove(libc.getenv(MARK.encode()), env[MARK].encode(), 32)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, fd in enumerate([_moved_up(fd) for fd in fds]):
        os.dup2(fd, number)
        os.close(fd)
    sys.argv = argv
    sys.orig_argv = [sys.executable, *argv]
    sys.path[0] = os.path.dirname(argv[0])
    tempfile.tempdir = None
    sys.modules["__main__"].__file__ = argv[0]
    return compile(Path(argv[0]).read_bytes(), argv[0], "exec")


def _moved_up(fd):
    moved = fcntl.fcntl(fd, fcntl.F_DUPFD, 100)
    os.close(fd)
    return moved


def _offer(queue, connection):
    """Have the command take that waiting child for its first queue, if a new one would have the same modules."""
    from orchestrate.backends.local import queue_handle
    from orchestrate.util import environment, processes

    def read_at_start(env):
        return {name: value for name, value in env.items() if environment.is_read_at_start(name)}

    usual = processes.engine_command("queue"), os.getpid(), read_at_start(os.environ)

    class Queue(subprocess.Popen):
        def __init__(self, command, stdin, stdout, stderr, env, **options):
            self.is_forked = (command[:-1], os.getpid(), read_at_start(env)) == usual
            queue_handle.subprocess = subprocess
            with connection:
                if self.is_forked:
                    files = [stdin, stdout, stderr, int(command[-1])]
                    _order(connection, [*command[2:-1], "3"], os.getcwd(), env, files)
            super().__init__(command, stdin=stdin, stdout=stdout, stderr=stderr, env=env, **options)

        def _execute_child(self, *arguments):
            if self.is_forked:
                self.pid = queue
                self._child_created = True
            else:
                super()._execute_child(*arguments)

    queue_handle.subprocess = types.SimpleNamespace(Popen=Queue)


def _pair():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def _order(connection, argv, cwd, env, files):
    fds = [file if isinstance(file, int) else file.fileno() for file in files]
    socket.send_fds(connection, [pickle.dumps((argv, cwd, env))], fds)


def _next_order(connection):
    data, fds, *_ = socket.recv_fds(connection, _LONGEST_ORDER, 4)
    if not data:
        os._exit(0)
    return pickle.loads(data), fds
