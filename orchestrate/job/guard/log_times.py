"""Runs in the guard: notes when its rank's logs grow, so that `logs` can put all ranks' lines in order."""

import time
from collections.abc import Callable
from pathlib import Path

from orchestrate.runs import files
from orchestrate.util import inotify, processes

_TICK_S = 0.02  # A rank that prints without pause wakes the guard no more often than this.
_PUBLISH_S = 0.5  # The guard passes new output on after this long.
_FREE_TICKS = 20  # So many writes in a burst are each timed by themselves.


class LogTimes:
    """Each line of its file has a time, and the sizes that stdout and stderr had then."""

    def __init__(self, path: Path, logs: list[Path], sizes: Callable[[], list[int]]) -> None:
        self._path, self._sizes = path, sizes
        self._writes = inotify.Writes()
        self._writes.watch_only(set(logs))
        self._is_woken = self._writes.watch_only(set(logs))  # Otherwise the user has no watches left.
        self._noted = [0, 0]
        self._unsaved: list[str] = []

    def wait(self, signals: processes.Signals, seconds: float, *fds: int) -> set[int]:
        """Wait as `signals` does, but only briefly once there is output. Return the signals received."""
        deadline, watched, wakes = time.monotonic() + seconds, [self._writes.fd] if self._is_woken else [], 0
        while True:
            if self.has_news or not self._is_woken:
                deadline = min(deadline, time.monotonic() + _PUBLISH_S)
            received, ready = signals.wait(max(0, deadline - time.monotonic()), *fds, *watched)
            if self._writes.fd in ready:
                ready.remove(self._writes.fd)
                self._writes.clear()
            self._note()
            if received or ready or time.monotonic() >= deadline:
                return received
            if (wakes := wakes + 1) > _FREE_TICKS:
                time.sleep(_TICK_S)

    @property
    def has_news(self) -> bool:
        return bool(self._unsaved)

    def save(self) -> None:
        self._note()
        if self._unsaved:
            files.append(self._path, "\n".join(self._unsaved))
            self._unsaved.clear()

    def _note(self) -> None:
        if (sizes := self._sizes()) != self._noted:
            self._noted = sizes
            self._unsaved.append(f"{time.time():.4f} {sizes[0]} {sizes[1]}")
