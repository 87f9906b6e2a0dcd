"""Runs in the guard: its rank's two logs. The rank writes them, and the guard makes that known."""

import contextlib
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from orchestrate.job.guard.scraper import Scraper
from orchestrate.job.messages import Link
from orchestrate.runs import files, hints, metrics
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job
from orchestrate.util import file_descriptors, inotify, processes

_SAVE_TIMES_S = 0.3
_TIMES_SAVED_PER_S = 10  # A limit for all of a job's ranks together.
_TICK_S = 0.02  # A rank that prints without pause wakes the guard no more often than this.
_PUBLISH_S = 0.5  # The guard passes new output on after this long.
_MOST_NEW_BYTES = 1 << 16
_MOST_PIECES = 128
_LINE_END = re.compile(rb"(?<=\n)|[\r\n]")
_FREE_TICKS = 20  # So many writes in a burst are each timed by themselves.


class RankLogs:
    def __init__(
        self, run: RunFolder, job: Job, folder: AttemptFolder, rank: int, link: Link, is_distant: bool
    ) -> None:
        """`is_distant` says that the console may read these files from another host."""
        self._link = link
        self._is_distant = is_distant
        stderr = "out" if job.settings.stderr_to_stdout else "err"
        self._paths = [folder.log(rank, "out"), folder.log(rank, stderr)]
        with link.using_files():
            self.out, self.err = (os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666) for path in self._paths)
        self.times = LogTimes(folder.log(rank, "times"), self._paths, self.sizes)
        self._save_times_every_s = _SAVE_TIMES_S + job.size.ranks / _TIMES_SAVED_PER_S
        self._times_due = 0.0
        self._published = [0, 0]
        self._read_up_to = [0, 0]
        self._scraper = None
        if patterns := job.settings.metric_patterns:
            self._scraper = Scraper(
                patterns, self._paths, metrics.file_of(run.metrics(job.number), rank), folder.number
            )

    def sizes(self) -> list[int]:
        """The rank shares these descriptors, so their offsets tell without a word to the file server."""
        return [file_descriptors.offset_of(fd) for fd in (self.out, self.err)]

    def publish(self, is_last: bool = False) -> None:
        """NFS holds written data back for 30 s, unless a descriptor of the file is closed."""
        sizes = self.sizes()
        grown = [index for index in (0, 1) if sizes[index] != self._published[index]]
        self._published = sizes
        if self._scraper and (grown or is_last):
            with self._link.using_files(), contextlib.suppress(OSError):
                self._scraper.read(to_the_end=is_last)
        if is_last or (self.times.has_news and time.monotonic() >= self._times_due):
            self._times_due = time.monotonic() + self._save_times_every_s
            with self._link.using_files():
                self.times.save()
        if grown and self._is_distant:
            with self._link.using_files(), contextlib.suppress(OSError):
                for index in grown:
                    os.close(os.dup((self.out, self.err)[index]))
            self._link.send(grown=[self._paths[index].name for index in grown])

    def new_output(self) -> list[tuple[float, str]]:
        """Return what the logs have gained since the last call, or of a flood its end, in pieces with their times."""
        sizes = self.sizes()
        is_one_file = self._paths[0] == self._paths[1]
        growth = self.times.take_growth()
        pieces: list[tuple[float, str]] = []
        for index, size in enumerate([max(sizes)] if is_one_file else sizes):
            start = max(self._read_up_to[index], size - _MOST_NEW_BYTES)
            self._read_up_to[index] = size
            if size > start:
                with self._link.using_files(), contextlib.suppress(OSError):
                    data = files.read_bytes(self._paths[index], start, size - start)
                    ends = [(when, (max(then) if is_one_file else then[index]) - start) for when, then in growth]
                    pieces += _in_pieces(data, ends)
        return sorted(pieces, key=lambda piece: piece[0])

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def say(self, text: str) -> None:
        with self._link.using_files(), contextlib.suppress(OSError):
            os.write(self.err, f"{text}\n".encode(errors="backslashreplace"))

    def last_words(self) -> str:
        with self._link.using_files():
            return hints.last_words(files.tail(self._paths[1], 2000))


def _in_pieces(data: bytes, ends: list[tuple[float, int]]) -> Iterator[tuple[float, str]]:
    """Cut the data where it had come to at each of those times, or at the end of that line."""
    start = 0
    for when, end in [*ends, (time.monotonic(), len(data))]:
        if end > start and start < len(data):
            line_end = _LINE_END.search(data, end)
            end = line_end.start() if line_end else len(data)
            yield when, data[start:end].decode(errors="replace")
            start = end


class LogTimes:
    """Notes when the logs grow, so that `logs` can put all ranks' lines in order.

    Each line of its file has a time, and the sizes that stdout and stderr had then.
    """

    def __init__(self, path: Path, logs: list[Path], sizes: Callable[[], list[int]]) -> None:
        self._path = path
        self._sizes = sizes
        self._writes = inotify.Writes()
        self._writes.watch_only(set(logs))
        self._is_woken = self._writes.watch_only(set(logs))  # Otherwise the user has no watches left.
        self._noted = [0, 0]
        self._unsaved: list[str] = []
        self._growth: deque[tuple[float, list[int]]] = deque(maxlen=_MOST_PIECES)

    def wait(self, signals: processes.Signals, seconds: float, *fds: int) -> set[int]:
        """Wait as `signals` does, but only briefly once there is output. Return the signals received."""
        deadline = time.monotonic() + seconds
        watched = [self._writes.fd] if self._is_woken else []
        wakes = 0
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
            wakes += 1
            if wakes > _FREE_TICKS:
                time.sleep(_TICK_S)

    @property
    def has_news(self) -> bool:
        return bool(self._unsaved)

    def take_growth(self) -> list[tuple[float, list[int]]]:
        """Return the sizes since the last call, with their times by the monotonic clock."""
        self._note()
        growth = list(self._growth)
        self._growth.clear()
        return growth

    def save(self) -> None:
        self._note()
        if self._unsaved:
            files.append(self._path, "\n".join(self._unsaved))
            self._unsaved.clear()

    def _note(self) -> None:
        sizes = self._sizes()
        if sizes != self._noted:
            self._noted = sizes
            self._growth.append((time.monotonic(), sizes))
            self._unsaved.append(f"{time.time():.4f} {sizes[0]} {sizes[1]}")
