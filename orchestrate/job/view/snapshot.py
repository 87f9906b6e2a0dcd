"""Looks up the project's paths in a snapshot. The view and the guard share it."""

from __future__ import annotations

import os
from os import open as open_descriptor
from os import readlink, scandir  # The originals of the functions that the view replaces.

CODE = (".py", ".yaml", ".yml")  # A snapshot has all such files of a folder, so a job must not see any other there.
WITHHELD = ".withheld"  # A file with this ending stands for one that was not copied, and holds that one's `stamp`.
_MOST_FOLDERS = 50_000
_MOST_LINKS = 40


class Entry:
    """A file or a folder of the project, and what the snapshot has in its place."""

    def __init__(self, path: str, copy: str, *, is_withheld: bool = False, is_added: bool = False) -> None:
        self.path = path
        self.copy = copy
        self.is_withheld = is_withheld
        self.is_added = is_added  # Code that the project lacked at the launch, so `copy` does not exist.

    def seems_unchanged(self) -> bool:
        """Compare sizes and times. To read the file would look to the guard like another program's use of it."""
        now = stamp(self.path)
        if self.is_withheld:
            descriptor = open_descriptor(self.copy, os.O_RDONLY)
            try:
                return now == os.read(descriptor, 100).decode()
            finally:
                os.close(descriptor)
        return now == stamp(self.copy)


def stamp(path: str) -> str:
    """Return a text that changes when the file does. All folders have the same, and what is missing has none."""
    try:
        descriptor = open_descriptor(path, os.O_RDONLY | os.O_NONBLOCK)  # NFS answers a mere `stat` from its cache.
    except OSError:
        return ""
    found = os.fstat(descriptor)
    os.close(descriptor)
    is_folder = found.st_mode & 0o170000 == 0o040000
    return "folder" if is_folder else f"{found.st_size} {found.st_mtime_ns}"


class Snapshot:
    def __init__(self, copies: dict[str, str], left_out: str = "") -> None:
        """`copies` has the copy of each root folder.

        `left_out` is where our own package is installed. A project may hold that folder, but a job runs the copy of
        its submission, and not that of its snapshot.
        """
        self._real_folders: dict[str, str] = {}
        self._listings: dict[str, tuple[str, frozenset[str]]] = {}
        self.outside: set[str] = set()  # Folders that have no copy, as absolute paths have spelt them.
        self.copies = {self._real(root): copy for root, copy in copies.items()}
        self.left_out = left_out

    def entry(self, path: str) -> Entry | None:
        """Return None for data, for outputs, and for all that lies outside the project."""
        spelt, name = os.path.split(_absolute(path).rstrip("/"))
        folder = self._real(spelt)
        copy, names = self._listing(folder)
        if not copy:
            self.outside.add(spelt)
            return None
        path = os.path.join(folder, name)
        copy = os.path.join(copy, name)
        if name in names:
            return Entry(path, copy)
        if name + WITHHELD in names:
            return Entry(path, copy + WITHHELD, is_withheld=True)
        return Entry(path, copy, is_added=True) if name.endswith(CODE) else None

    def names_in(self, folder: str) -> set[str] | None:
        """Return what the snapshot has in a folder, or None if the folder is not part of it."""
        copy, names = self._listing(self._real(_absolute(folder)))
        if not copy:
            return None
        return {name[: -len(WITHHELD)] if name.endswith(WITHHELD) else name for name in names}

    def _listing(self, folder: str) -> tuple[str, frozenset[str]]:
        """Return a folder's copy and the names in that. Only what a listing has shown is looked up, for NFS's sake."""
        found = self._listings.get(folder)
        if found is None:
            found = self._list(folder)
            self._listings[folder] = found
        return found

    def _list(self, folder: str) -> tuple[str, frozenset[str]]:
        copy = self.copies.get(folder, "")
        parent, name = os.path.split(folder)
        if name and not copy and folder != self.left_out:
            parents_copy, siblings = self._listing(parent)
            if name in siblings:
                copy = os.path.join(parents_copy, name)
        if not copy or stamp(copy) != "folder":
            return "", frozenset()
        with scandir(copy) as entries:  # A link in a snapshot leads to data, and is no copy.
            return copy, frozenset(entry.name for entry in entries if not entry.is_symlink()) - {"__pycache__"}

    def _real(self, folder: str, links: int = 0) -> str:
        """Do what `os.path.realpath` does, but with one call to the file system for each new folder."""
        found = self._real_folders.get(folder)
        if found is not None:
            return found
        parent, name = os.path.split(folder)
        if parent == folder:
            return "/"
        parent = self._real(parent, links)
        found = os.path.normpath(os.path.join(parent, name))
        if links < _MOST_LINKS:
            try:  # noqa: SIM105
                found = self._real(os.path.join(parent, readlink(found)), links + 1)
            except OSError:  # The folder is no link.
                pass
        if len(self._real_folders) > _MOST_FOLDERS:  # A data set may have millions.
            self._real_folders.clear()
            self._listings.clear()
            self.outside.clear()
        self._real_folders[folder] = found
        return found


def _absolute(path: str) -> str:
    if path.startswith("/"):
        return path
    try:
        return os.path.join(os.getcwd(), path)
    except OSError:  # The working directory is gone.
        return "/"
