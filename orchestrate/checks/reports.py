"""What a rank's checks tell the supervisor, and the file through which that reaches the guard.

The file is in the guard's temporary folder, on the rank's own node. Unlike a pipe it never makes a rank wait, needs no
descriptor that stays open, and is there for the loader workers too.
"""

import contextlib
import json
import os
from dataclasses import dataclass
from typing import Any

from orchestrate.runs import files
from orchestrate.util import environment

_FILE = "checks.jsonl"
# A state counts as lasting after this many optimizer steps, or if the program ends in it.
PATIENCE = 25


@dataclass(frozen=True)
class Mistake:
    """A rank has found this by itself."""

    check: str
    step: int
    text: str  # What was seen, and the fix.
    onset: int | None = None  # The backward pass in which the loss stopped being finite, where that is known.


@dataclass(frozen=True)
class Group:
    """The ranks that average the gradients of one model."""

    key: str  # The same on each of those ranks, and on no other model.
    size: int


@dataclass(frozen=True)
class Weights:
    """A sample of the parameters of a DDP model."""

    group: Group
    step: int  # The optimizer steps that this model has had.
    sums: str  # Two float32 numbers for each parameter, in base 64: a weighted sum of some values, and their size.
    sync: str  # `averaged`, or why DDP has once not done that in a step: `no_sync` or `bypassed`.
    is_exempt: bool = False  # The program keeps these replicas in its own way, so they may differ.
    # Only the group's first rank sends the rest, and only when that has changed.
    names: list[str] | None = None
    late: list[str] | None = None  # Parameters that were frozen or missing when the model was wrapped.
    line: str = ""


@dataclass(frozen=True)
class Batches:
    """Checksums of the data and the losses in a model's first steps."""

    group: Group
    steps: int
    data: str
    losses: str  # Empty if dropout may give different losses on the same data.
    line: str


@dataclass(frozen=True)
class Draws:
    """A loader's first worker has drawn random numbers for its first batch."""

    seed: int  # The seed that torch gave to this start of the loader's workers.
    states: dict[str, str]  # A checksum of each generator that was used, by a name for people.
    items: str  # A checksum of the batch and its indices.
    dataset: str


@dataclass(frozen=True)
class TrainingLoader:
    """The workers that started with this seed have served a training, and not a validation."""

    seed: int
    step: int
    line: str


Report = Mistake | Weights | Batches | Draws | TrainingLoader
_KINDS = {kind.__name__: kind for kind in (Mistake, Weights, Batches, Draws, TrainingLoader)}


class Outbox:
    def __init__(self) -> None:
        self._path = os.path.join(os.environ[environment.SOCKETS], _FILE)

    def send(self, report: Report) -> None:
        """One write appends the whole line, so the rank's and its workers' lines cannot mix."""
        line = json.dumps([type(report).__name__, report], default=vars).encode() + b"\n"
        with contextlib.suppress(OSError), open(self._path, "ab", buffering=0) as file:  # The disk is full.
            file.write(line)


class Inbox:
    """Runs in the guard."""

    def __init__(self, private_folder: str) -> None:
        self._path = os.path.join(private_folder, _FILE)
        self._offset = 0

    def take(self) -> list[str]:
        """Return the whole lines that are new."""
        try:
            data = files.read_bytes(self._path, self._offset)
        except OSError:
            return []
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        return whole.decode(errors="replace").splitlines()


def decode(line: str) -> Report | None:
    """Return None for a line that a full disk has cut short."""
    try:
        kind, fields = json.loads(line)
        report: Any = files.decode(_KINDS[kind], fields)
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
    return report  # type: ignore[no-any-return]
