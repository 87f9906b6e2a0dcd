"""Lists the checkpoints that a job's trainings have saved, so that none from a lost stretch stays in the way.

After a crash, a training resumes from an earlier step or starts again. Lightning would find its names taken and write
`last-v1.ckpt`, beside a `last.ckpt` of the crashed attempt's. The first rank of each team runs this.
"""

import contextlib
import itertools
import json
import os
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

from orchestrate.integrations.resume import points
from orchestrate.runs import files
from orchestrate.training import group, lookups

_SET_ASIDE = -1  # In place of a step.


@dataclass(frozen=True)
class Entry:
    training: str  # What the training is known by.
    origin: str
    attempt: int
    path: str | None = None  # None says that the training has finished.
    step: int = 0


class Saves:
    def __init__(self, file: Path) -> None:
        self._file = file
        self.entries: list[Entry] = []
        if not lookups.exists(file):
            return
        for line in files.read_bytes(file).splitlines():
            with contextlib.suppress(ValueError, TypeError):  # A full disk has cut the line.
                self.entries.append(files.decode(Entry, json.loads(line)))

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        files.append(self._file, json.dumps(asdict(entry)))

    def of_earlier_attempts(self, now: Entry, with_finished: bool) -> dict[Path, tuple[int, Entry]]:
        """Return the files that this training has made and that are still there, each with its first save."""
        found: dict[Path, tuple[int, Entry]] = {}
        for number, entry in enumerate(self.entries):
            if entry.path is None:
                if entry.training == now.training and not (with_finished and entry.origin == now.origin):
                    found = {}
                continue
            path = group.job_dir() / entry.path
            if entry.training != now.training or entry.attempt == now.attempt or entry.step == _SET_ASIDE:
                found.pop(path, None)
            else:
                found.setdefault(path, (number, entry))
        return {path: first for path, first in found.items() if lookups.exists(path)}

    def set_aside(self, paths: Collection[Path], now: Entry) -> None:
        """The new names match neither `*.ckpt`, `last*` nor `checkpoint-*`."""
        for path in paths:
            taken = files.listing(path.parent)
            names = (f"abandoned-{path.name}.{number}" for number in itertools.count())
            os.rename(path, path.with_name(next(name for name in names if name not in taken)))
            self.add(Entry(now.training, now.origin, now.attempt, points.relative(path), step=_SET_ASIDE))
