"""`orchestrate.log` appends metrics to this rank's file."""

import functools
import json
import os
import threading
import time
from pathlib import Path
from typing import Any

from orchestrate.runs import metrics
from orchestrate.util import environment
from orchestrate.util.activity import activity


def log(step: int | None = None, **values: Any) -> None:
    """Record metrics for `status` and `plot`. Values are numbers, one-element tensors or short texts."""
    activity.logged_names.update(values)
    write(step, values)


def write(step: int | None, values: dict[str, Any]) -> None:
    activity.logged += threading.current_thread() is threading.main_thread()
    if (file := _file()) is not None:
        row = {"step": step, "metrics": values, "time": round(time.time(), 3), "attempt": _attempt()}
        os.write(file, (_encode(row) + "\n").encode())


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
    if folder := os.environ.get(environment.METRICS):
        os.makedirs(folder, exist_ok=True)
        path = metrics.file_of(Path(folder), rank)
    elif rank == 0:
        path = Path(os.environ.get(environment.JOB_DIR, "."), "metrics.jsonl")
    else:
        return None
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
    if (size := os.fstat(file).st_size) and os.pread(file, 1, size - 1) != b"\n":  # A full disk has cut the last line.
        os.write(file, b"\n")
    return file
