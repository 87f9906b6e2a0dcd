"""`orchestrate.log` appends metrics to this rank's file."""

import contextlib
import functools
import json
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrate.job import rank_state
from orchestrate.runs import metrics, reruns
from orchestrate.util import environment


@dataclass
class _Source:
    """Where the values that are logged now come from."""

    fit: int = 0  # The number of a framework's latest training run.
    is_in_fit: bool = False
    epochs: float | None = None  # How many the training has done, where a loader of ours or Lightning tells that.
    is_recorded: bool = False  # A framework is passing values that we have recorded on to its loggers.


_source = _Source()
_own_names: set[str] = set()  # The program has given these to `log` itself.


def log(step: int | None = None, **values: Any) -> None:
    """Record metrics for `status` and `plot`. Values are numbers, one-element tensors or short texts."""
    if isinstance(step, list | tuple | dict):
        raise TypeError(f"orchestrate.log takes one number as the step, not {step!r:.80}. Log its parts as metrics.")
    _own_names.update(values)
    write(step, values)


def write(step: int | None, values: dict[str, Any], of_latest_fit: bool = False) -> None:
    rank_state.note_progress()
    file = _file()
    if file is not None:
        row: dict[str, Any] = {"step": step, "metrics": values}
        if _source.epochs is not None:
            row["epoch"] = round(_source.epochs, 6)
        row |= {"time": round(time.time(), 3), "attempt": _attempt()}
        if _source.fit and (_source.is_in_fit or of_latest_fit):
            row["fit"] = _source.fit
        os.write(file, (_encode(row) + "\n").encode())


def note_resume() -> None:
    """Say that this attempt has loaded a checkpoint of the job's, so that the earlier attempts' metrics still count."""
    if not _attempt():
        return
    file = _file()
    if file is not None:
        row: dict[str, Any] = {reruns.RESUMED: True, "step": None, "metrics": {}, "attempt": _attempt()}
        os.write(file, (_encode(row) + "\n").encode())


def record(step: int | None, values: Mapping[str, Any], of_latest_fit: bool = False) -> None:
    """Of the values that the program has given to another library, log those that are single numbers."""
    numbers = {}
    for name, value in values.items():
        if hasattr(value, "item") and all(size == 1 for size in getattr(value, "shape", ())):
            value = value.item()
        if isinstance(value, int | float) and name not in _own_names:
            numbers[str(name)] = value
    if numbers and not _source.is_recorded:
        write(step, numbers, of_latest_fit)


@contextlib.contextmanager
def already_recorded() -> Iterator[None]:
    earlier = _source.is_recorded
    _source.is_recorded = True
    try:
        yield
    finally:
        _source.is_recorded = earlier


def note_epochs(epochs: float, is_frameworks: bool = False) -> None:
    """Within a framework's training, a loader's own count does not hold: the framework may cut its epochs short."""
    if is_frameworks or not _source.is_in_fit:
        _source.epochs = epochs


def begin_fit(number: int) -> None:
    _source.fit = number
    _source.is_in_fit = True


def end_fit() -> None:
    _source.is_in_fit = False


@functools.cache
def _attempt() -> int:
    return int(os.environ.get(environment.ATTEMPT, 0))


def _number(value: Any) -> Any:
    try:
        return value.item()
    except (AttributeError, RuntimeError, ValueError):
        raise TypeError(f"orchestrate.log takes single numbers, not {value!r:.80}. Reduce it first.") from None


_encode = json.JSONEncoder(default=_number).encode


@functools.cache
def _file() -> int | None:
    """Outside a launch, rank 0 writes metrics.jsonl in the job's folder or the working directory."""
    rank = int(os.environ.get("RANK", 0))
    folder = os.environ.get(environment.METRICS)
    if folder:
        os.makedirs(folder, exist_ok=True)
        path = metrics.file_of(Path(folder), rank)
    elif rank == 0:
        path = Path(os.environ.get(environment.JOB_DIR, "."), "metrics.jsonl")
    else:
        return None
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
    size = os.fstat(file).st_size
    if size and os.pread(file, 1, size - 1) != b"\n":  # A full disk has cut the last line.
        os.write(file, b"\n")
    return file
