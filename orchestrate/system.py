"""Every Linux-only call: /proc, prctl, memory files and glibc."""

import contextlib
import ctypes
import functools
import math
import os
import shutil
import signal
import socket
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

DUMP_STACK = signal.SIGRTMIN + 7  # faulthandler answers it, even while C code holds the GIL
LOOPBACK_INTERFACE = "lo"
SHARED_MEMORY = "/dev/shm"
PACKAGE = Path(__file__).resolve().parent

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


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

    @classmethod
    def own(cls) -> "ProcessId":
        return cls.of(os.getpid())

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


def seconds_awake(pid: int) -> float:
    """How long its main thread has run, or waited for a core. 0 where the kernel does not count."""
    with contextlib.suppress(OSError):
        return sum(map(int, Path(f"/proc/{pid}/schedstat").read_text().split()[:2])) / 1e9
    return 0.0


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
    fd: int = _libc.memfd_create(b"orchestrate", _MFD_CLOEXEC)  # conda's Python is built without os.memfd_create
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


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


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that none can slip away."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(signum: int = signal.SIGKILL) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(signum), 0, 0, 0)


def private_folder() -> str:
    """A temporary folder that `remove_leftovers` finds if this process is killed."""
    return tempfile.mkdtemp(prefix=_folder_prefix(os.getpid()))


def _folder_prefix(pid: int) -> str:
    return f"orchestrate-{os.stat('/proc/self/ns/pid').st_ino}-{pid}-"  # containers may share /tmp


def remove_leftovers(pid: int) -> None:
    """Of a killed process. torch names each shared segment for an instant, and a kill may come in that instant."""
    for path in Path(SHARED_MEMORY).glob(f"torch_{pid}_*"):
        with contextlib.suppress(OSError):
            path.unlink()
    for path in Path(tempfile.gettempdir()).glob(f"{_folder_prefix(pid)}*"):
        shutil.rmtree(path, ignore_errors=True)


def how_ended(code: int) -> str:
    """`code` is negative for a signal."""
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by {signal.Signals(-code).name if -code in list(signal.Signals) else f'signal {-code}'}"
