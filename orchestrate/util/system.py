"""This machine, this package's place on it, and the Linux calls by which a process sets itself up.

A Mac imports this too, for `--on` and the subcommands that only read. The functions that those call check `IS_LINUX`.
"""

import contextlib
import ctypes
import functools
import math
import os
import re
import resource
import signal
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

IS_LINUX = sys.platform == "linux" and hasattr(signal, "SIGRTMIN")
_REAL_TIME = signal.SIGRTMIN if IS_LINUX else 0
DUMP_STACK = _REAL_TIME + 7  # faulthandler answers this signal, even while C code holds the GIL.
DUMP_WORKER_STACK = _REAL_TIME + 8  # The same, from a rank to a worker that has deadlocked.
RANK_HAS_FAILED = _REAL_TIME + 9  # From a rank to its guard, as Python may take a while to end the rank.
ORPHANED = signal.SIGHUP  # A local guard gets this signal when its supervisor dies.
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)  # Requests to save. A program that does not listen runs on.
LOOPBACK_INTERFACE = "lo"
SHARED_MEMORY = "/dev/shm"
PACKAGE = Path(__file__).resolve().parent.parent  # Where this process first loaded the package from.
SOURCE_OF_COPY = "source.txt"  # A file beside each copy of the package, with the place where that is installed.
HELPER_THREAD = "orchestrate"  # The name of our threads, and the start of the names of our processes.

_IN_A_RUNS_COPY = re.compile(r"/\.orchestrate/orchestrate/\w+/orchestrate/")
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_STAT_STATE = 0  # Places in /proc/PID/stat, counted from the field after the name.
_STAT_START_TICKS = 19
libc = ctypes.CDLL(None, use_errno=True)


def is_in_a_runs_copy(file: str) -> bool:
    """Return whether a file lies in some submission's own copy of this package; see launch/own_copy.py."""
    return bool(_IN_A_RUNS_COPY.search(file))


@functools.cache
def installed_package() -> Path:
    """Return where this package is installed, also in a process that runs a copy."""
    if is_in_a_runs_copy(f"{PACKAGE}/"):
        return Path(os.fsdecode(PACKAGE.with_name(SOURCE_OF_COPY).read_bytes()))
    return PACKAGE


@dataclass(frozen=True)
class ProcessId:
    """A name for one process that holds for ever: a bare pid is reused."""

    host: str
    boot: str
    pid: int
    started: int  # Clock ticks since the boot.
    namespace: str = ""  # In a container, the same pid is another process.

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        started = int(_stat(pid)[_STAT_START_TICKS])
        return cls(socket.gethostname(), _boot_id(), pid, started, os.readlink("/proc/self/ns/pid"))

    @classmethod
    def own(cls) -> "ProcessId":
        return cls.of(os.getpid())

    def alive(self) -> bool | None:
        """Return None where we cannot tell: on another host, or in another container."""
        if not IS_LINUX:
            return None
        if self.boot != _boot_id():
            return False if self.host == socket.gethostname() else None
        if self.namespace != os.readlink("/proc/self/ns/pid"):
            return None
        try:
            fields = _stat(self.pid)
        except OSError:
            return False
        return fields[_STAT_STATE] != b"Z" and int(fields[_STAT_START_TICKS]) == self.started


@functools.cache
def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _stat(pid: int) -> list[bytes]:
    """Read by hand: records on disk hold the start in ticks, and psutil's `create_time` moves with the wall clock."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def cores() -> int:
    """Return the cores that this process may use, within its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # There is no cgroup file, or the quota is "max".
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


def bound_cores() -> int | None:
    """Return to how many cores this process is bound, or None if it may use all the machine's."""
    count = len(os.sched_getaffinity(0))
    return count if count < (os.cpu_count() or 0) else None


def umask() -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def soft_limits() -> list[list[int]]:
    """Return each kind of `ulimit` with its value."""
    kinds = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})
    return [[kind, resource.getrlimit(kind)[0]] for kind in kinds]


def set_soft_limits(limits: list[list[int]]) -> None:
    for kind, value in limits:
        hard = resource.getrlimit(kind)[1]
        is_too_high = hard != resource.RLIM_INFINITY and not 0 <= value <= hard
        resource.setrlimit(kind, (hard if is_too_high else value, hard))


def mark_as_helper(thread: int) -> None:
    """Name a thread of this process as one that only carries messages, and wakes no thread of the program."""
    with contextlib.suppress(OSError):
        Path(f"/proc/self/task/{thread}/comm").write_text(HELPER_THREAD)


def name_own_thread(role: str) -> None:
    """Let `top -H` and a profiler tell this thread from the program's."""
    name_process(f"{HELPER_THREAD}-{role}")


def name_process(name: str) -> None:
    """Set the name that `top` shows. Linux keeps its first 15 bytes."""
    libc.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def is_helper(name: str) -> bool:
    """Return whether this is the name that `name_own_thread` gives to one of our processes."""
    return name.startswith(f"{HELPER_THREAD}-")


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that none can slip away."""
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(signum: int = signal.SIGKILL) -> None:
    libc.prctl(_PR_SET_PDEATHSIG, int(signum), 0, 0, 0)


def line_buffer_c_stdout() -> None:
    buffer = ctypes.c_void_p(None)
    libc.malloc.restype = ctypes.c_void_p
    buffer.value = libc.malloc(8192)  # glibc keeps an unbuffered stream's single byte unless given a buffer.
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), buffer, 1, ctypes.c_size_t(8192))


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # The stream is full, closed or replaced.
            stream.flush()  # type: ignore[union-attr]
    libc.fflush(None)


def redirect(fd: int, path: str | Path) -> None:
    """Point stdin, stdout or stderr at a file."""
    flags = os.O_RDONLY if fd == 0 else os.O_WRONLY | os.O_CREAT | os.O_APPEND
    opened = os.open(path, flags, 0o666)
    os.dup2(opened, fd)
    os.close(opened)
