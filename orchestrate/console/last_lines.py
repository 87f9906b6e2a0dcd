"""The last lines of an attempt's output, in the order of time. Only the end of each file is read."""

import bisect
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrate.console.lines import LineSplitter
from orchestrate.runs import files, services
from orchestrate.runs.folder import AttemptFolder
from orchestrate.runs.records import Job

_BYTES_PER_LINE = 200
_LEAST_BYTES = 1 << 14
_TIMES = re.compile(rb"\n(\d+\.\d+) (\d+) (\d+)(?=\n)")


@dataclass(frozen=True)
class Writer:
    """A rank, or a copy of a service."""

    label: str
    logs: tuple[Path, ...]
    times: Path


def writers(job: Job, folder: AttemptFolder, ranks: int) -> list[Writer]:
    found = [
        Writer(f"rank {rank}", (folder.log(rank, "out"), folder.log(rank, "err")), folder.log(rank, "times"))
        for rank in range(ranks)
    ]
    for copy in services.copies(job):
        found.append(Writer(copy.label, (folder.service_log(copy.label),), folder.service_log(copy.label, "times")))
    return found


def read(chosen: Sequence[Writer], names: Collection[str], count: int) -> list[tuple[str, str]]:
    """Return each line with its writer's label. `names` is the listing of the attempt's folder."""
    most_bytes = max(_LEAST_BYTES, count * _BYTES_PER_LINE)
    timed: list[tuple[float, str, str]] = []
    for writer in chosen:
        entries = _TIMES.findall(b"\n" + _end_of(writer.times, most_bytes)[1]) if writer.times.name in names else []
        times = [*(float(entry[0]) for entry in entries), math.inf]  # What has no entry yet is the latest.
        for column, log in enumerate(writer.logs, 1):
            sizes = [int(entry[column]) for entry in entries]
            lines = _lines(log, most_bytes, count) if log.name in names else []
            timed += [(times[bisect.bisect_left(sizes, end)], writer.label, text) for end, text in lines]
    timed.sort(key=lambda line: line[0])
    return [(label, text) for _, label, text in timed[-count:]]


def _lines(log: Path, most_bytes: int, count: int) -> list[tuple[int, str]]:
    """Return each line's end in the file, and its text. A line that is drawn again and again has its last state."""
    start, data = _end_of(log, most_bytes)
    end = start + len(data)
    found: list[tuple[int, str]] = []
    for line in reversed(data.split(b"\n")):
        text = LineSplitter().feed(line + b"\n").rstrip()
        if text:
            found.append((end, text))
        if len(found) == count:
            break
        end -= len(line) + 1
    return found[::-1]


def _end_of(path: Path, most_bytes: int) -> tuple[int, bytes]:
    """Return where the last whole lines begin, and those lines."""
    start = max(0, path.stat().st_size - most_bytes)
    data = files.read_bytes(path, start, 4 * most_bytes)
    cut = data.find(b"\n", 0, len(data) // 2) + 1 if start else 0
    return start + cut, data[cut:]
