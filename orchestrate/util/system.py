"""Every Linux-only call: /proc, prctl, memory files and glibc.

A Mac imports this too, for `--on` and the verbs that only read. What those call looks at `IS_LINUX`.
"""

import contextlib
import ctypes
import fcntl
import functools
import io
import math
import os
import re
import shutil
import signal
import socket
import stat
import struct
import sys
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

IS_LINUX = sys.platform == "linux" and hasattr(signal, "SIGRTMIN")
_REAL_TIME = signal.SIGRTMIN if IS_LINUX else 0
DUMP_STACK = _REAL_TIME + 7  # faulthandler answers it, even while C code holds the GIL.
DUMP_WORKER_STACK = _REAL_TIME + 8  # The same, from a rank to a worker that has deadlocked.
RANK_HAS_FAILED = _REAL_TIME + 9  # A rank sends it to its guard, as Python may take a while to end it.
LOOPBACK_INTERFACE = "lo"
SHARED_MEMORY = "/dev/shm"
PACKAGE = Path(__file__).resolve().parent.parent

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_MFD_CLOEXEC, _MADV_COLLAPSE = 1, 25
_IN_MODIFY, _IN_MOVED_TO, _IN_CREATE = 0x2, 0x80, 0x100
_AT_EMPTY_PATH, _AT_STATX_FORCE_SYNC, _STATX_SIZE = 0x1000, 0x2000, 0x200
_HELPER_THREAD = "orchestrate"
_SYSTEM_CALLS = {"x86_64": ("202", "288"), "aarch64": ("98", "242"), "ppc64le": ("221", "344")}
_FUTEX, _ACCEPT = _SYSTEM_CALLS.get(os.uname().machine, ("", ""))
_PRIVATE_WAITS = (0x80, 0x89, 0x189)  # FUTEX_WAIT, and FUTEX_WAIT_BITSET on either clock, with FUTEX_PRIVATE_FLAG.
_FIRST_OWN_DESCRIPTOR = 1000  # Programs count up from 3, and `select` takes none above 1023.
_libc = ctypes.CDLL(None, use_errno=True)
_own_descriptors: set[int] = set()


@dataclass(frozen=True)
class ProcessId:
    """Names one process for ever: a bare pid is reused."""

    host: str
    boot: str
    pid: int
    started: int
    namespace: str = ""  # In a container, the same pid is another process.

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        return cls(socket.gethostname(), _boot_id(), pid, int(_stat(pid)[19]), os.readlink("/proc/self/ns/pid"))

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
        return fields[0] != b"Z" and int(fields[19]) == self.started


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


def has_pending_signal(pid: int, signum: int) -> bool:
    return bool(int(_status(pid, "ShdPnd"), 16) >> (signum - 1) & 1)


def is_frozen(pid: int) -> bool:
    return _status(pid, "State") == "T"


def is_traced(pid: int) -> bool:
    return _status(pid, "TracerPid") != "0"


def seconds_awake(pid: int) -> float:
    """Return how long its main thread has run or waited for a core, or 0 where the kernel does not count."""
    with contextlib.suppress(OSError):
        return sum(map(int, Path(f"/proc/{pid}/schedstat").read_text().split()[:2])) / 1e9
    return 0.0


def native_threads() -> set[int]:
    return {int(name) for name in os.listdir("/proc/self/task")}


def has_running_thread(name: str) -> bool:
    """Return whether a thread of this process with that name runs, or waits for a core."""
    return any(_status(thread, "Name") == name and is_running(thread) for thread in native_threads())


def mark_as_helper(thread: int) -> None:
    """Name a thread of this process as one that only carries messages, and wakes no thread of the program."""
    with contextlib.suppress(OSError):
        Path(f"/proc/self/task/{thread}/comm").write_text(_HELPER_THREAD)


def name_own_thread(role: str) -> None:
    """Let `top -H` and a profiler tell this thread from the program's."""
    _libc.prctl(_PR_SET_NAME, f"{_HELPER_THREAD}-{role}".encode(), 0, 0, 0)


def is_helper(name: str) -> bool:
    """Return whether this is the name that `name_own_thread` gives to one of our processes."""
    return name.startswith(f"{_HELPER_THREAD}-")


def wake_ups(pid: int, thread: int) -> int:
    """Return how often a thread has gone to sleep, and so how often it has woken."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{pid}/task/{thread}/status").read_text(errors="replace")
        return sum(map(int, re.findall(r"(?m)^voluntary_ctxt_switches:\s*(\d+)", status)))
    return 0


def can_see_deadlocks() -> bool:
    """Some sandboxes do not show which system call a thread is in."""
    return bool(_FUTEX) and os.access("/proc/self/syscall", os.R_OK)


def deadlocked_threads(pid: int) -> dict[int, int]:
    """Return how often each of a child's threads has been scheduled, if nothing can wake any of them. Else nothing."""
    found = {}
    try:
        if not _waits_for_ever(_system_call(pid, pid)):  # This is all that a healthy process costs.
            return {}
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            status = Path(f"/proc/{pid}/task/{thread}/status").read_text(errors="replace")
            call = _system_call(pid, thread)
            if status.startswith(f"Name:\t{_HELPER_THREAD}\n") and thread != pid and call[0] in (_FUTEX, _ACCEPT):
                continue  # It is idle, or it waits for the GIL, which has a timeout.
            if not (_waits_for_ever(call) and "State:\tS" in status):
                return {}
            found[thread] = sum(map(int, re.findall(r"ctxt_switches:\s*(\d+)", status)))
    except OSError:  # It has ended, or we may not look.
        return {}
    return found


def _system_call(pid: int, thread: int) -> list[str]:
    """Return the call's number and its arguments, or ["running"]."""
    with open(f"/proc/{pid}/task/{thread}/syscall") as file:
        return file.read().split()


def _waits_for_ever(call: list[str]) -> bool:
    """Return whether this is a wait without a timeout, which only a thread of the same process can end."""
    return len(call) > 4 and call[0] == _FUTEX and int(call[2], 16) in _PRIVATE_WAITS and int(call[4], 16) == 0


@dataclass(frozen=True)
class SharedMapping:
    """A range of this process's memory in which it sees the writes of other processes."""

    start: int
    end: int
    is_writable: bool
    file: str | None  # None if no path leads to it any more, or ever did.
    offset: int


def shared_mappings() -> list[SharedMapping]:
    found = []
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    for start, end, write, offset, path in re.findall(r"(?m)^(\w+)-(\w+) .(.).s (\w+) \S+ \d+ *(.*)", maps):
        file = path if os.path.isfile(path) else None  # The kernel adds " (deleted)" to the path of a replaced file.
        found.append(SharedMapping(int(start, 16), int(end, 16), write == "w", file, int(offset, 16)))
    return found


def descriptors() -> set[int]:
    """Return this process's open descriptors, other than the standard three and those that are ours."""
    listed = set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2} - _own_descriptors
    return {fd for fd in listed if os.path.lexists(f"/proc/self/fd/{fd}")}  # The listing itself had one.


def move_aside(fd: int) -> int:
    """Give a descriptor of ours in a rank a number that the program will not meet, and return that."""
    lowest = min(_FIRST_OWN_DESCRIPTOR, os.sysconf("SC_OPEN_MAX") - 16)
    try:
        moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, lowest)
    except OSError:  # All of those are taken.
        moved = os.dup(fd)
    os.close(fd)
    return keep_as_ours(moved)


def keep_as_ours(fd: int) -> int:
    os.set_inheritable(fd, False)
    _own_descriptors.add(fd)
    return fd


def close_ours(connection: Any) -> None:
    _own_descriptors.discard(connection.fileno())
    connection.close()


def open_files() -> dict[int, os.stat_result]:
    """Return the program's descriptors that are files, folders, pipes or sockets, other than torch's shared memory."""
    found = {}
    for fd in {0, 1, 2} | descriptors():
        with contextlib.suppress(OSError):  # It has been closed meanwhile.
            status = os.fstat(fd)
            is_wanted = stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFIFO, stat.S_IFSOCK)
            if is_wanted and not path_of(fd).startswith(f"{SHARED_MEMORY}/torch_"):
                found[fd] = status
    return found


def duplicate_open_files() -> dict[int, int]:
    found = {}
    for fd in open_files():
        with contextlib.suppress(OSError):  # It has been closed meanwhile.
            found[fd] = os.dup(fd)
    return found


def count_amd_gpus() -> int:
    """The driver lists CPUs too, and GPUs that a container may not open."""
    count = 0
    for node in Path("/sys/class/kfd/kfd/topology/nodes").glob("*/properties"):
        with contextlib.suppress(OSError):
            count += bool(re.search(r"(?m)^simd_count [1-9]", node.read_text()))
    return count


def libraries() -> set[bytes]:
    """Return the files whose code this process has mapped."""
    with io.FileIO("/proc/self/maps") as maps:  # While Python finalizes, `open` is gone.
        return set(re.findall(rb" r-xp [^/\n]*(/.*)", maps.readall()))


def keep_for_ever(value: object) -> None:
    """Keep an object, and all that it holds, from being destroyed even when Python finalizes."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def has_opened_a_gpu() -> bool:
    """Return whether this process has mapped a GPU's memory, as any library does that computes on one."""
    return bool(re.search(rb"/dev/(nvidia-uvm|nvidia\d|kfd|dxg)", Path("/proc/self/maps").read_bytes()))


def kills_for_memory() -> int:
    """Return how many processes the kernel has killed for memory since its start, at a cgroup's limit too."""
    with contextlib.suppress(OSError):  # A sandbox may lack the file.
        if found := re.search(r"(?m)^oom_kill (\d+)", Path("/proc/vmstat").read_text()):
            return int(found[1])
    return 0


def memory_share(pid: int) -> int:
    """Return the bytes that a process holds, with each shared page divided among those that share it."""
    with contextlib.suppress(OSError):  # It has ended.
        if found := re.search(r"(?m)^Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text()):
            return int(found[1]) << 10
    return 0


def main_thread_usage(pid: int) -> tuple[float, int]:
    """Return for how long a process's main thread has run or waited for a core, and how many bytes it has moved."""
    with contextlib.suppress(OSError):
        text = Path(f"/proc/{pid}/task/{pid}/io").read_text()
        return seconds_awake(pid), sum(map(int, re.findall(r"(?m)^[rw]char: (\d+)", text)))
    return seconds_awake(pid), 0


def is_running(pid: int) -> bool:
    return _status(pid, "State") == "R"


def socket_bytes() -> int:
    """Return how many bytes this process's open TCP sockets have carried. /proc/PID/io does not count those."""
    total, info, size = 0, ctypes.create_string_buffer(136), ctypes.c_uint()
    for fd in map(int, os.listdir("/proc/self/fd")):
        size.value = len(info)
        if _libc.getsockopt(fd, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size)) == 0:
            total += sum(struct.unpack_from("QQ", info, 120))  # These are tcpi_bytes_acked and tcpi_bytes_received.
    return total


def refresh_attributes(fd: int) -> None:
    """Make a network file system ask its server for an open file's size, which it may remember for seconds."""
    if IS_LINUX:
        _libc.statx(fd, b"", _AT_EMPTY_PATH | _AT_STATX_FORCE_SYNC, _STATX_SIZE, ctypes.create_string_buffer(256))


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


def use_huge_pages() -> None:
    """Ask the kernel to merge this process's heap into huge pages, so that a fork copies far fewer table entries."""
    for span in re.findall(r"(?m)^(\w+)-(\w+) rw-p 0+ 00:00 0 *(?:\[heap\])?$", Path("/proc/self/maps").read_text()):
        start, end = (int(address, 16) for address in span)
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)  # It needs Linux 6.1.


def memory_file() -> int:
    """Return a nameless file in memory, which the size of /dev/shm does not limit."""
    fd: int = _libc.memfd_create(b"orchestrate", _MFD_CLOEXEC)  # conda's Python is built without os.memfd_create.
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


class Writes:
    """Its descriptor turns readable when this host writes to a file or in a folder that is watched."""

    def __init__(self) -> None:
        self.fd = -1  # It also stays so if the user has no such descriptor left.
        if IS_LINUX:
            self.fd = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watches: dict[Path, int] = {}

    def watch_only(self, paths: Collection[Path]) -> bool:
        """Return whether they were all being watched already, so that no write can have been missed."""
        for path in self._watches.keys() - paths:
            _libc.inotify_rm_watch(self.fd, self._watches.pop(path))
        new = [path for path in paths if path not in self._watches]
        for path in new:
            events = _IN_MODIFY | _IN_MOVED_TO | _IN_CREATE
            if (watch := _libc.inotify_add_watch(self.fd, os.fsencode(path), events)) >= 0:
                self._watches[path] = watch
        return not new

    def clear(self) -> None:
        with contextlib.suppress(OSError):  # There was nothing to read.
            os.read(self.fd, 1 << 20)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self.fd)


def short_path(folder: str) -> str:
    """Return another name for a folder, short enough for a socket's address, valid while this process lives."""
    return f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_RDONLY)}"


def offset_of(fd: int) -> int:
    """Return an open file's offset. `lseek` would wait for any process that is stuck in a write through it."""
    with open(f"/proc/self/fdinfo/{fd}", "rb", buffering=0) as facts:
        return int(facts.read(64).split()[1])


def path_of(fd: int) -> str:
    """Return where an open file or folder is now."""
    return os.readlink(f"/proc/self/fd/{fd}")


def line_buffer_c_stdout() -> None:
    buffer = ctypes.c_void_p(None)
    _libc.malloc.restype = ctypes.c_void_p
    buffer.value = _libc.malloc(8192)  # glibc keeps an unbuffered stream's single byte unless given one.
    _libc.setvbuf(ctypes.c_void_p.in_dll(_libc, "stdout"), buffer, 1, ctypes.c_size_t(8192))


def own_search_path() -> list[str]:
    """Return the `sys.path` with which this helper's Python began. engine.py has put one entry before it."""
    return sys.path[1:]


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # The stream is full, closed or replaced.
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
    """Return a temporary folder that `remove_leftovers` finds if this process is killed."""
    return tempfile.mkdtemp(prefix=_folder_prefix(os.getpid()))


def _folder_prefix(pid: int) -> str:
    return f"orchestrate-{os.stat('/proc/self/ns/pid').st_ino}-{pid}-"  # Containers may share /tmp.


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
    if -code in list(signal.Signals):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"
