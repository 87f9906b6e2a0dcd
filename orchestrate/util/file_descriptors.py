"""This process's file descriptors: which are the program's and which ours, and what they lead to.

psutil's `open_files` would not do: it lists no pipe, socket or folder, and reads every descriptor to tell of one.
"""

import contextlib
import ctypes
import fcntl
import os
import socket
import stat
import struct
from collections.abc import Iterator
from typing import Any

from orchestrate.util.system import IS_LINUX, SHARED_MEMORY, flush_output, libc

_MFD_CLOEXEC = 1
_AT_EMPTY_PATH = 0x1000
_AT_STATX_FORCE_SYNC = 0x2000
_STATX_SIZE = 0x200
_FIRST_OWN_DESCRIPTOR = 1000  # Programs count up from 3, and `select` takes none above 1023.
_ours: set[int] = set()


def of_the_program() -> set[int]:
    """Return this process's open descriptors, other than the standard three and those that are ours."""
    listed = set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2} - _ours
    return {fd for fd in listed if os.path.lexists(f"/proc/self/fd/{fd}")}  # The listing itself had one.


def move_aside(fd: int) -> int:
    """Give a descriptor of ours in a rank a number that the program will not meet, and return that."""
    lowest = min(_FIRST_OWN_DESCRIPTOR, os.sysconf("SC_OPEN_MAX") - 16)
    try:
        moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, lowest)
    except OSError:  # All of those numbers are taken.
        moved = os.dup(fd)
    os.close(fd)
    return keep_as_ours(moved)


def keep_as_ours(fd: int) -> int:
    os.set_inheritable(fd, False)
    _ours.add(fd)
    return fd


def close_ours(connection: Any) -> None:
    _ours.discard(connection.fileno())
    connection.close()


@contextlib.contextmanager
def captured_output(output: dict[int, bytes]) -> Iterator[None]:
    """Keep back all that is written to descriptors 1 and 2, and put it in `output` at the end."""
    saved = {fd: move_aside(os.dup(fd)) for fd in (1, 2)}
    for fd in saved:
        file = memory_file()
        os.dup2(file, fd)
        os.close(file)
    try:
        yield
    finally:
        flush_output()
        for fd, original in saved.items():
            output[fd] = os.pread(fd, os.fstat(fd).st_size, 0)
            os.dup2(original, fd)
            os.close(original)
            _ours.discard(original)


def open_files() -> dict[int, os.stat_result]:
    """Return the program's descriptors that are files, folders, pipes or sockets, other than torch's shared memory."""
    found = {}
    for fd in {0, 1, 2} | of_the_program():
        with contextlib.suppress(OSError):  # The descriptor has been closed meanwhile.
            status = os.fstat(fd)
            is_wanted = stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFIFO, stat.S_IFSOCK)
            if is_wanted and not path_of(fd).startswith(f"{SHARED_MEMORY}/torch_"):
                found[fd] = status
    return found


def paths_open_for_writing() -> list[str]:
    """Return the program's, where they are regular files that still have a name."""
    named = [fd for fd, status in open_files().items() if stat.S_ISREG(status.st_mode) and status.st_nlink]
    return [path_of(fd) for fd in named if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY]


def duplicate_open_files() -> dict[int, int]:
    found = {}
    for fd in open_files():
        with contextlib.suppress(OSError):  # The descriptor has been closed meanwhile.
            found[fd] = os.dup(fd)
    return found


def memory_file() -> int:
    """Return a nameless file in memory, which the size of /dev/shm does not limit."""
    fd: int = libc.memfd_create(b"orchestrate", _MFD_CLOEXEC)  # conda's Python is built without os.memfd_create.
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def socket_bytes() -> int:
    """Return how many bytes this process's open TCP sockets have carried. psutil's `io_counters` leaves those out."""
    total = 0
    info = ctypes.create_string_buffer(136)
    size = ctypes.c_uint()
    for fd in map(int, os.listdir("/proc/self/fd")):
        size.value = len(info)
        if libc.getsockopt(fd, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size)) == 0:
            total += sum(struct.unpack_from("QQ", info, 120))  # tcpi_bytes_acked and tcpi_bytes_received.
    return total


def refresh_attributes(fd: int) -> None:
    """Make a network file system ask its server for an open file's size, which it may remember for seconds."""
    if IS_LINUX:
        libc.statx(fd, b"", _AT_EMPTY_PATH | _AT_STATX_FORCE_SYNC, _STATX_SIZE, ctypes.create_string_buffer(256))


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
