"""Learns from inotify which files of the project this host reads and changes, though not by which process."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from orchestrate.util import inotify

_CHANGES = inotify.MODIFY | inotify.MOVED_FROM | inotify.MOVED_TO | inotify.CREATE | inotify.DELETE


@dataclass
class Accesses:
    read: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    removed: set[str] = field(default_factory=set)  # A removed file may be back already.
    read_after_change: set[str] = field(default_factory=set)
    unwatched: set[str] = field(default_factory=set)  # Anything may have happened in these folders.

    def note_read(self, path: str) -> None:
        self.read.add(path)
        if path in self.changed:
            self.read_after_change.add(path)


class Watch:
    def __init__(self, folders: Iterable[str]) -> None:
        self.fd = inotify.start()
        self._folders = list(folders)
        self._watches: dict[int, str] = {}
        self.renew()

    def renew(self) -> set[str]:
        """Watch each folder that has been made anew, as by `git checkout`. Return those that had no watch."""
        unwatched = set()
        for folder in self._folders:
            # A new `__pycache__` is not missed much: only Python's reading of a source file fills it.
            cache = self._add(os.path.join(folder, "__pycache__"))
            if cache >= 0:
                self._watches[cache] = os.path.join(folder, "__pycache__")
            number = self._add(folder)
            if number not in self._watches and (number >= 0 or os.path.isdir(folder)):
                unwatched.add(folder)
            if number >= 0:
                self._watches[number] = folder
        return unwatched

    def _add(self, folder: str) -> int:
        return inotify.add_watch(self.fd, folder, inotify.ACCESS | _CHANGES)

    def add_news_to(self, found: Accesses) -> None:
        for number, mask, name in inotify.events(self.fd):
            folder = self._watches.get(number, "")
            if mask & inotify.OVERFLOW:
                found.unwatched.update(self._folders)
            elif os.path.basename(folder) == "__pycache__":
                if mask & inotify.ACCESS:  # Bytecode is read in place of its source.
                    found.note_read(os.path.join(os.path.dirname(folder), name.partition(".")[0] + ".py"))
            elif name and mask & inotify.ACCESS:
                found.note_read(os.path.join(folder, name))
            elif name and mask & _CHANGES:
                found.changed.add(os.path.join(folder, name))
                if mask & (inotify.MOVED_FROM | inotify.DELETE):
                    found.removed.add(os.path.join(folder, name))
