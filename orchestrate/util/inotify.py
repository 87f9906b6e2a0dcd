"""Linux's reports of the reads and writes that this host makes. Those of other hosts on NFS do not show."""

import contextlib
import os
import struct
from collections.abc import Collection, Iterator
from pathlib import Path

from orchestrate.util.system import IS_LINUX, libc

ACCESS = 0x1
MODIFY = 0x2
MOVED_FROM = 0x40
MOVED_TO = 0x80
CREATE = 0x100
DELETE = 0x200
OVERFLOW = 0x4000
_EVENT = struct.Struct("iIII")


def start() -> int:
    """Return a descriptor for watches, or -1 if the user has too many already, or this is not Linux."""
    if not IS_LINUX:
        return -1
    return int(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def add_watch(fd: int, path: str | Path, mask: int) -> int:
    """Return the watch's number, or -1."""
    return int(libc.inotify_add_watch(fd, os.fsencode(path), mask))


def events(fd: int) -> Iterator[tuple[int, int, str]]:
    """Yield the watch's number, the mask and the file's name, for each event that has come."""
    try:
        data = os.read(fd, 1 << 22)  # More than the kernel's queue holds.
    except OSError:  # There is nothing to read.
        return
    offset = 0
    while offset < len(data):
        number, mask, _, length = _EVENT.unpack_from(data, offset)
        offset += _EVENT.size + length
        yield number, mask, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))


class Writes:
    """A descriptor that turns readable when this host writes to a file, or in a folder, that is watched."""

    def __init__(self) -> None:
        self.fd = start()
        self._watches: dict[Path, int] = {}

    def watch_only(self, paths: Collection[Path]) -> bool:
        """Return whether they were all being watched already, so that no write can have been missed."""
        for path in self._watches.keys() - paths:
            libc.inotify_rm_watch(self.fd, self._watches.pop(path))
        new = [path for path in paths if path not in self._watches]
        for path in new:
            watch = add_watch(self.fd, path, MODIFY | MOVED_TO | CREATE)
            if watch >= 0:
                self._watches[path] = watch
        return not new

    def clear(self) -> None:
        with contextlib.suppress(OSError):  # There was nothing to read.
            os.read(self.fd, 1 << 20)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self.fd)
