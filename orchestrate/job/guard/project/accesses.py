"""Learns from inotify which files of the project this host reads and changes. It does not tell by which process."""

import ctypes
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

_ACCESS, _MODIFY, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x1, 0x2, 0x40, 0x80, 0x100, 0x200
_CHANGES = _MODIFY | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE
_OVERFLOW = 0x4000
_EVENT = struct.Struct("iIII")
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass
class Accesses:
    read: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    removed: set[str] = field(default_factory=set)  # These may be back already.
    read_after_change: set[str] = field(default_factory=set)
    unwatched: set[str] = field(default_factory=set)  # Anything may have happened in these folders.

    def note_read(self, path: str) -> None:
        self.read.add(path)
        if path in self.changed:
            self.read_after_change.add(path)


class Watch:
    def __init__(self, folders: Iterable[str]) -> None:
        self.fd = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)  # It is -1 if the user has too many.
        self._folders = list(folders)
        self._watches: dict[int, str] = {}
        self.renew()

    def renew(self) -> set[str]:
        """Watch each folder that has been made anew, as by `git checkout`. Return those that had no watch."""
        unwatched = set()
        for folder in self._folders:
            # A new `__pycache__` is not missed much: only Python's reading of a source file fills it.
            if (cache := self._add(os.path.join(folder, "__pycache__"))) >= 0:
                self._watches[cache] = os.path.join(folder, "__pycache__")
            number = self._add(folder)
            if number not in self._watches and (number >= 0 or os.path.isdir(folder)):
                unwatched.add(folder)
            if number >= 0:
                self._watches[number] = folder
        return unwatched

    def _add(self, folder: str) -> int:
        return int(_libc.inotify_add_watch(self.fd, os.fsencode(folder), _ACCESS | _CHANGES))

    def add_news_to(self, found: Accesses) -> None:
        for number, mask, name in self._events():
            folder = self._watches.get(number, "")
            if mask & _OVERFLOW:
                found.unwatched.update(self._folders)
            elif os.path.basename(folder) == "__pycache__":
                if mask & _ACCESS:  # Bytecode is read in place of its source.
                    found.note_read(os.path.join(os.path.dirname(folder), name.partition(".")[0] + ".py"))
            elif name and mask & _ACCESS:
                found.note_read(os.path.join(folder, name))
            elif name and mask & _CHANGES:
                found.changed.add(os.path.join(folder, name))
                if mask & (_MOVED_FROM | _DELETE):
                    found.removed.add(os.path.join(folder, name))

    def _events(self) -> Iterator[tuple[int, int, str]]:
        try:
            data = os.read(self.fd, 1 << 22)  # That is more than the kernel's queue holds.
        except OSError:  # There is nothing to read.
            return
        offset = 0
        while offset < len(data):
            number, mask, _, length = _EVENT.unpack_from(data, offset)
            offset += _EVENT.size + length
            yield number, mask, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
