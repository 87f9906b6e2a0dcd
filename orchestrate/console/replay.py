"""What `logs` needs to show an attempt's past: the order of its ranks' writes, and only the last lines."""

import heapq
import re
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from orchestrate.runs import files
from orchestrate.runs.folder import AttemptFolder

_ENTRY = re.compile(rb"(?m)^(\d+\.\d+) (\d+) (\d+)\n")


@dataclass(frozen=True)
class Replay:
    """These options say how `logs` shows what has been written already."""

    tail: int | None = None
    timestamps: bool = False


def writes(folder: AttemptFolder, ranks: int, names: Collection[str]) -> Iterator[tuple[float, int, str, int]]:
    """Yield the time, the rank, the stream and that stream's new size, in the order of time."""

    def of_rank(rank: int) -> Iterator[tuple[float, int, str, int]]:
        for entry in _ENTRY.finditer(files.read_bytes(folder.log(rank, "times"))):
            yield float(entry[1]), rank, "out", int(entry[2])
            yield float(entry[1]), rank, "err", int(entry[3])

    timed = [rank for rank in range(ranks) if folder.log(rank, "times").name in names]
    return heapq.merge(*map(of_rank, timed), key=lambda write: write[0])


class LastLines:
    """It keeps the last lines of what it is given, each with where it belongs."""

    def __init__(self, count: int) -> None:
        self.lines: deque[tuple[str, str, int, str]] = deque(maxlen=count)
        self._count = count

    def add(self, stream: str, label: str, rank: int, text: str) -> None:
        self.lines.extend((stream, label, rank, f"{line}\n") for line in text[:-1].rsplit("\n", self._count))
