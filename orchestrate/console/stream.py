"""Streams one attempt's files to the screen, and for `logs` replays its past in the order of time."""

import heapq
import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from orchestrate.console.lines import LineSplitter
from orchestrate.console.screen import Screen
from orchestrate.runs import files, services
from orchestrate.runs.folder import AttemptFolder
from orchestrate.runs.records import Job, Start
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean, numbered

_CHUNK = 1 << 20
_BAR_EVERY_S = 10  # In a pipe, a progress bar is shown this often.
_MAP_WAIT_S = 0.15
_COSTLY_S = 0.5
_ENTRY = re.compile(rb"(?m)^(\d+\.\d+) (\d+) (\d+)\n")
_ERROR = re.compile(
    r"^(?:.*(?:error|exception|traceback|fatal|critical).*|  File \".*)\n", re.IGNORECASE | re.MULTILINE
)


@dataclass(frozen=True)
class Replay:
    """How `logs` shows what has been written already."""

    tail: int | None = None
    timestamps: bool = False


class LastLines:
    """Keeps the last lines of what it is given, each with where it belongs."""

    def __init__(self, count: int) -> None:
        self.lines: deque[tuple[str, str, int, str]] = deque(maxlen=count)
        self._count = count

    def add(self, stream: str, label: str, rank: int, text: str) -> None:
        self.lines.extend((stream, label, rank, f"{line}\n") for line in text[:-1].rsplit("\n", self._count))


class Tail:
    """A growing file. Opening it for each read holds no descriptor, and makes NFS show what is new."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        self._path = os.fspath(path)
        self.offset = 0
        self.splitter = LineSplitter()
        self.bar_due = 0.0

    def read(self, most: int = _CHUNK) -> bytes:
        try:
            data = files.read_bytes(self._path, self.offset, most)
        except FileNotFoundError:
            return b""
        self.offset += len(data)
        return data


@dataclass(frozen=True)
class Choice:
    """Whose output is shown. None means all."""

    ranks: Collection[int] | None = None  # The others still show their errors.
    services: Collection[str] | None = None

    @classmethod
    def checked(cls, jobs: Sequence[Job], ranks: list[int] | None, names: list[str] | None) -> "Choice":
        """Return the choice of just those ranks and services, or of all if neither is given."""
        most = max(job.size.ranks for job in jobs)
        for rank in set(ranks or ()) - set(range(most)):
            raise Refused(f"there is no rank {rank}. Give a --rank from 0 to {most - 1}.")
        known = {word for job in jobs for copy in services.copies(job) for word in (copy.name, copy.label)}
        for name in set(names or ()) - known:
            choices = f"Choose from: {', '.join(sorted(known))}" if known else "These jobs have no services"
            raise Refused(f"there is no service {name!r}.{did_you_mean(name, known)} {choices}.")
        return cls(ranks or [], names or []) if ranks or names else cls()

    @property
    def has_only_services(self) -> bool:
        return bool(self.services) and not self.ranks


class AttemptStream:
    """A *writer* is a rank, under its number, or a copy of a service, under a number that follows the ranks'."""

    def __init__(
        self, folder: AttemptFolder, ranks: int, job: Job, title: str, label: str, choice: Choice, screen: Screen
    ) -> None:
        self._folder = folder
        self._ranks = ranks
        self._title = title
        self._choice = choice
        self._screen = screen
        self._labels: dict[int, str] = {}
        self._times: dict[int, Path] = {}
        self._tails: dict[tuple[int, str], Tail] = {}
        for rank in range(0 if choice.has_only_services else ranks):
            self._labels[rank] = f"{label}rank {rank}"
            self._times[rank] = folder.log(rank, "times")
            self._tails |= {(rank, stream): Tail(folder.log(rank, stream)) for stream in ("out", "err")}
        for writer, copy in enumerate(services.copies(job), ranks):
            if choice.services is None or {copy.name, copy.label} & set(choice.services):
                self._labels[writer] = label + copy.label
                self._times[writer] = folder.service_log(copy.label, "times")
                self._tails[writer, "out"] = Tail(folder.service_log(copy.label))
        self._keys = {tail.name: key for key, tail in self._tails.items()}
        self._notes = Tail(folder.notes)
        self._starts = Tail(folder.starts)
        self._growth = Tail(folder.growth)
        self._to_read: dict[str, None] = {}  # The logs that may have grown, the next to read first.
        self._unfinished: dict[tuple[int, str], Tail] = {}
        self._map_since: float | None = time.monotonic()
        self._has_timestamps = False
        self._written_at: float | None = None  # The lines that are being shown have this time, if it is known.
        self._last_lines: LastLines | None = None

    @property
    def has_begun(self) -> bool:
        """Return whether all its ranks have been announced."""
        return self._map_since is None

    def show_past(self, options: Replay, last_lines: LastLines | None, has_ended: bool) -> None:
        """Show what has been written so far, in the order of time. `last_lines` takes the lines, if given."""
        self._has_timestamps = options.timestamps
        self._last_lines = last_lines
        self._show_map()
        names = set(self._folder.names())
        present = {key for key, tail in self._tails.items() if tail.name in names}
        for written_at, writer, stream, size in _timed_writes(self._times, names):
            if (writer, stream) not in present:  # Both streams are in one file.
                stream = "out"
            tail = self._tails[writer, stream]
            self._written_at = written_at
            while tail.name in names and tail.offset < size:
                data = tail.read(min(_CHUNK, size - tail.offset))
                if not data:
                    break
                self._show(writer, stream, tail.splitter.feed(data))
        # The rest was written a moment ago, or by a release that kept no times.
        for key in sorted(present, key=lambda key: (key[1], key[0])):
            while self._read(key):
                pass
        if has_ended:
            self.close()
        self._last_lines = None

    def pump(self, names: Collection[str], most_files: int | None = None) -> bool:
        """Show what is new in the files of that listing. Return whether there is more at once."""
        self._show_map()
        if self._map_since and time.monotonic() < self._map_since + _MAP_WAIT_S:
            return False
        if most_files is not None and self._growth.name in names:
            self._to_read |= dict.fromkeys(self._growth.splitter.feed(self._growth.read()).split())
        else:
            self._to_read = dict.fromkeys(self._keys)
            most_files = None
        more = False
        for name in [name for name in self._to_read if name in names and name in self._keys][:most_files]:
            del self._to_read[name]
            if self._read(self._keys[name]) == _CHUNK:
                self._to_read[name] = None
                more = True
        if self._starts.name in names:
            self._mention_cold_start()
        if self._notes.name in names:
            notes = self._notes.splitter.feed(self._notes.read())
            if notes:
                self._screen.say(notes.rstrip("\n"), alarm=True)
        return more

    def _mention_cold_start(self) -> None:
        for start in files.decode_lines(Start, self._starts.splitter.feed(self._starts.read())):
            if start.import_s is not None and start.import_s >= _COSTLY_S:
                text = f"{self._title} has started cold, and taken {start.import_s:g} s to import torch: {start.reason}"
                self._screen.say_once("cold start", text)

    def _read(self, key: tuple[int, str]) -> int:
        tail = self._tails[key]
        data = tail.read()
        if data:
            self._show(*key, tail.splitter.feed(data))
            self._unfinished[key] = tail
            self._thin(key, tail)
        return len(data)

    def mark_time(self) -> None:
        """Take what comes next to have been written now."""
        self._written_at = time.time()

    def close(self) -> None:
        self._show_map()
        self._map_since = None
        names = set(self._folder.names())
        while self.pump(names):
            pass
        for key, tail in self._tails.items():
            self._show(*key, tail.splitter.close())

    def live_lines(self) -> list[str]:
        texts = {key: tail.splitter.unfinished for key, tail in sorted(self._unfinished.items())}
        self._unfinished = {key: self._tails[key] for key, text in texts.items() if text}
        shown = [(writer, text) for (writer, _), text in texts.items() if text and self._is_shown(writer)]
        return [f"[{self._labels[writer]}] {text}" for writer, text in shown]

    def _is_shown(self, writer: int) -> bool:
        return writer >= self._ranks or self._choice.ranks is None or writer in self._choice.ranks

    def _show(self, writer: int, stream: str, text: str) -> None:
        if not self._is_shown(writer):
            text = "".join(_ERROR.findall(text)) if stream == "err" else ""
        if not text:
            return
        label = self._labels[writer]
        if self._has_timestamps:
            label = f"{_timestamp(self._written_at)} {label}"
        if self._last_lines:
            self._last_lines.add(stream, label, writer, text)
        else:
            self._screen.lines(stream, label, writer, text)

    def _thin(self, key: tuple[int, str], tail: Tail) -> None:
        if self._screen.is_terminal or not tail.splitter.is_bar:
            return
        tail.bar_due = tail.bar_due or time.monotonic() + _BAR_EVERY_S / 5
        if time.monotonic() < tail.bar_due:
            return
        text = tail.splitter.take_unfinished()
        if text:
            tail.bar_due = time.monotonic() + _BAR_EVERY_S
            self._show(*key, text)

    def _show_map(self) -> None:
        if self._map_since is None or len(self._folder.rank_records()["placement"]) < self._ranks:
            return
        self._map_since = None
        places = defaultdict(list)
        for rank, place in self._folder.placements().items():
            if self._ranks > 8:  # A large job is listed by host, not by GPU.
                places[f"{place.host}, {'their GPUs' if place.gpus else 'CPU'}"].append(rank)
            else:
                places[str(place)].append(rank)
        parts = [f"{numbered('rank', ranks)} on {place}" for place, ranks in places.items()]
        self._screen.say(f"{self._title}: " + "; ".join(parts if len(parts) <= 8 else [*parts[:7], "..."]))


def _timestamp(seconds: float | None) -> str:
    if seconds is None:
        return "time unknown"
    return datetime.fromtimestamp(seconds).isoformat(" ", "milliseconds")


def _timed_writes(times: Mapping[int, Path], names: Collection[str]) -> Iterator[tuple[float, int, str, int]]:
    """Yield the time, the writer, the stream and that stream's new size, in the order of time."""

    def of_writer(writer: int) -> Iterator[tuple[float, int, str, int]]:
        for entry in _ENTRY.finditer(files.read_bytes(times[writer])):
            yield float(entry[1]), writer, "out", int(entry[2])
            yield float(entry[1]), writer, "err", int(entry[3])

    timed = [writer for writer, path in times.items() if path.name in names]
    return heapq.merge(*map(of_writer, timed), key=lambda write: write[0])
