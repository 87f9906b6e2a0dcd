"""Chooses between a file of the project and its copy. Where the two differ, the rank's guard has the answer."""

from __future__ import annotations

import _socket
import os

from .snapshot import CODE, Entry, Snapshot

_LIBRARY = os.path.dirname(os.__file__) + "/"
_TRIES = 3  # The guard hangs up on a process that is held up in the middle of its question.
SEPARATOR = "\0"
# What a Python process tells its guard. A path, a command line or the process's own facts follow.
START = "start"
END = "end"
RUN = "run"
OPEN = "open"
WRITE = "write"
IMPORT = "import"
# What it asks about a file that has changed, and the answers. If the job cannot continue, the guard ends it instead.
STAT = "stat"
READ = "read"
PROJECT = "project"
COPY = "copy"


class Choices:
    def __init__(self, snapshot: Snapshot, guard: str, package: str = "") -> None:
        """`guard` is the name of the guard's socket, and `package` the job's copy of ours. The launcher has neither."""
        self.package = package
        self.snapshot = snapshot
        self._guard = guard
        self._written: set[str] = set()
        self._opened: set[str] = set()

    def entry(self, path: object) -> Entry | None:
        """Take any argument that `open` takes. A bad one is for the function that was called to refuse."""
        if type(path) is str and path.rpartition("/")[0] in self.snapshot.outside:  # torch's import asks 30,000 times.
            return None
        if not isinstance(path, (str, bytes, os.PathLike)):
            return None
        try:
            return self.snapshot.entry(os.fsdecode(path))
        except (TypeError, ValueError):
            return None

    def copy_of(self, path: object) -> str | None:
        """Return the copy whose existence and size count for a path that has changed, unless it is an output."""
        entry = self.entry(path)
        return None if entry is None or self._is_output(STAT, entry) else entry.copy

    def to_read(self, path: object) -> str | None:
        """Return the copy to read for this path, or None. Even an unchanged file could be edited while it is read."""
        entry = self.entry(path)
        if entry is None or entry.path in self._written:
            return None
        if entry.seems_unchanged():
            if not entry.path.endswith(".py") and entry.path not in self._opened:
                self._opened.add(entry.path)
                self.ask(OPEN, entry.path)
            is_file = not (entry.is_withheld or entry.is_added or os.path.isdir(entry.copy))
            return entry.copy if is_file else None
        if self._is_output(READ, entry) or entry.is_withheld:
            return None
        return entry.copy

    def listing(self, folder: str, names: list[str]) -> list[str]:
        """Return a folder's `names` without the code that was added since the launch, and with what was removed."""
        before = self.snapshot.names_in(folder) or set()
        added = [name for name in names if name.endswith(CODE) and name not in before]
        removed = sorted(before.difference(names))
        differing = {name for name in (*added, *removed) if self.copy_of(os.path.join(folder, name))}
        return [name for name in names if name not in differing] + [name for name in removed if name in differing]

    def note_import(self, path: str) -> None:
        """The program may have put a folder on its path of which the launch knew nothing."""
        is_ours = bool(self.package) and path.startswith(self.package + "/")
        if not (is_ours or path.startswith(_LIBRARY) or "-packages/" in path or self.entry(path)):
            self.ask(IMPORT, os.path.abspath(path))

    def note_write(self, path: object) -> None:
        """What a job writes, moves or removes is its output, and from then on is read from the project."""
        entry = self.entry(path)
        if entry and entry.path not in self._written:
            self.ask(WRITE, entry.path)
            self._written.add(entry.path)

    def _is_output(self, question: str, entry: Entry) -> bool:
        return entry.path in self._written or self.ask(question, entry.path) == PROJECT

    def ask(self, *words: str) -> str:
        """Without an answer, as on a node that the job has reached by itself, the snapshot counts."""
        if not self._guard:
            return COPY
        for _ in range(_TRIES):
            answer = self._ask_once(os.fsencode(SEPARATOR.join(words)))
            if answer:
                return answer.decode()
        return COPY

    def _ask_once(self, question: bytes) -> bytes:
        connection = _socket.socket(_socket.AF_UNIX)
        try:
            connection.settimeout(None)
            connection.connect("\0" + self._guard)
            connection.sendall(question, _socket.MSG_NOSIGNAL)
            connection.shutdown(_socket.SHUT_WR)
            return connection.recv(100)
        except ConnectionError:
            return b""
        finally:
            connection.close()
