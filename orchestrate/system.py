"""Processes and signals. Every Linux-only call is here."""

import contextlib
import ctypes
import functools
import glob
import math
import os
import select
import signal
import socket
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

NUDGE = signal.SIGURG  # "look at the run folder now"; ignored by a process that is still starting
DUMP_STACK = signal.SIGRTMIN + 7  # faulthandler answers it, even while C code holds the GIL
LOOPBACK_INTERFACE = "lo"
SHARED_MEMORY = "/dev/shm"
PACKAGE = Path(__file__).resolve().parent

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_libc = ctypes.CDLL(None)


@dataclass(frozen=True)
class ProcessId:
    """Names one process for ever: a bare pid is reused."""

    host: str
    boot: str
    pid: int
    started: int
    namespace: str = ""  # in a container, the same pid is another process

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        return cls(socket.gethostname(), _boot_id(), pid, int(_stat(pid)[19]), os.readlink("/proc/self/ns/pid"))

    def alive(self) -> bool | None:
        """None where we cannot tell: on another host, or in another container."""
        if self.boot != _boot_id():
            return False if self.host == socket.gethostname() else None
        if self.namespace != os.readlink("/proc/self/ns/pid"):
            return None
        try:
            stat = _stat(self.pid)
        except OSError:
            return False
        return stat[0] != b"Z" and int(stat[19]) == self.started


@functools.cache
def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _stat(pid: int) -> list[bytes]:
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _status(pid: int, field: str) -> str:
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines():
            if line.startswith(f"{field}:"):
                return line.split()[1]
    return "0"


def catches(pid: int, signum: int) -> bool:
    return bool(int(_status(pid, "SigCgt"), 16) >> (signum - 1) & 1)


def has_pending_signal(pid: int) -> bool:
    return int(_status(pid, "ShdPnd"), 16) & ~(1 << (signal.SIGCONT - 1)) != 0


def is_frozen(pid: int) -> bool:
    return _status(pid, "State") == "T"


def is_traced(pid: int) -> bool:
    return _status(pid, "TracerPid") != "0"


def native_threads() -> set[int]:
    return {int(name) for name in os.listdir("/proc/self/task")}


def cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # no cgroup file, or a quota of "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


def memory_file() -> int:
    """A nameless file in memory, which the size of /dev/shm does not limit."""
    return os.memfd_create("orchestrate")


def short_path(folder: str) -> str:
    """Another name for a folder, short enough for a socket's address, valid while this process lives."""
    return f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_RDONLY)}"


def line_buffer_c_stdout() -> None:
    buffer = ctypes.c_void_p(None)
    _libc.malloc.restype = ctypes.c_void_p
    buffer.value = _libc.malloc(8192)  # glibc keeps an unbuffered stream's single byte unless given one
    _libc.setvbuf(ctypes.c_void_p.in_dll(_libc, "stdout"), buffer, 1, ctypes.c_size_t(8192))


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # full, closed or replaced
            stream.flush()  # type: ignore[union-attr]
    _libc.fflush(None)


def redirect(fd: int, path: str | Path) -> None:
    flags = os.O_RDONLY if fd == 0 else os.O_WRONLY | os.O_CREAT | os.O_APPEND
    opened = os.open(path, flags, 0o666)
    os.dup2(opened, fd)
    os.close(opened)


def engine_command(*args: object, package: Path = PACKAGE) -> list[str]:
    """The command line of a helper process; see engine.py."""
    return [sys.executable, "-u", str(package / "engine.py"), *map(str, args)]


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that none can slip away."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(signum: int = signal.SIGKILL) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(signum), 0, 0, 0)


def unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def fork(main: Callable[[], int | None], on_parent_death: int = signal.SIGKILL) -> int:
    """Run `main` in a child, which starts with all signals blocked and unblocks them when it is ready."""
    flush_output()
    parent = os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads: callers know which they have
        pid = os.fork()
    if pid:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pid
    code = 1
    try:
        die_with_parent(on_parent_death)
        if os.getppid() == parent:
            Signals.uninstall()
            code = main() or 0
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        os._exit(code)


def become(command: list[str], env: Mapping[str, str] | None = None) -> NoReturn:
    unblock_signals()
    os.execvpe(command[0], command, os.environ if env is None else env)


def send(pid: int, signum: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signum)


def reap() -> dict[int, int]:
    """The exit code of each child that has ended; negative for a signal."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def end_descendants(spare: Collection[int] = ()) -> None:
    """Kill and reap everything below this process, except the children in `spare` and theirs."""
    deadline = time.monotonic() + 5  # a process inside a stuck driver cannot be killed
    while time.monotonic() < deadline and _has_children():
        children = [child for child in psutil.Process().children() if child.pid not in spare]
        if not children:
            return
        for child in children:  # their own children come to us, and go in the next round
            with contextlib.suppress(psutil.Error):
                child.kill()
        for child in children:
            with contextlib.suppress(ChildProcessError):
                while not os.waitpid(child.pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                    time.sleep(0.002)
            remove_shared_memory(child.pid)


def _has_children() -> bool:
    """Listing them reads all of /proc."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def remove_shared_memory(pid: int) -> None:
    """torch names each segment for an instant; a kill in that instant would leave it for ever."""
    for path in glob.glob(f"{SHARED_MEMORY}/torch_{pid}_*"):
        with contextlib.suppress(OSError):
            os.unlink(path)


def signal_name(signum: int) -> str:
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"signal {signum}"


class Reviver:
    """Continues helper processes that were left stopped: nothing would watch the job otherwise."""

    def __init__(self) -> None:
        self._frozen: set[int] = set()
        self._next = 0.0

    def check(self, pids: Iterable[int]) -> None:
        if time.monotonic() < self._next:
            return
        self._next = time.monotonic() + 2
        frozen = set(filter(is_frozen, pids))
        for pid in frozen & self._frozen:  # twice in a row, so not a whole job being suspended
            send(pid, signal.SIGCONT)
        self._frozen = frozen


class Signals:
    """Turns signals into events for a single-threaded loop."""

    _installed: "Signals | None" = None

    def __init__(self, *signums: int) -> None:
        self._signums = (*signums, signal.SIGCHLD, NUDGE)
        self._read, self._write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        for signum in self._signums:
            signal.signal(signum, lambda *_: None)
        signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)
        Signals._installed = self
        unblock_signals()

    def wait(self, timeout: float, *fds: int) -> tuple[set[int], list[int]]:
        """Sleep until something happens. Returns the signals received and the readable `fds`."""
        ready = select.select([self._read, *fds], [], [], timeout)[0]
        received = set(os.read(self._read, 65536)) if self._read in ready else set()
        return received, [fd for fd in ready if fd != self._read]

    @classmethod
    def uninstall(cls) -> None:
        if (self := cls._installed) is None:
            return
        cls._installed = None
        signal.set_wakeup_fd(-1)
        os.close(self._read)
        os.close(self._write)
        for signum in self._signums:
            signal.signal(signum, signal.SIG_DFL)
