"""Gives a resumed attempt the random numbers with which the interrupted one began. It imports neither torch nor numpy.

A program without a seed would otherwise draw another split of its data, and train on what it has validated on.
"""

import json
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrate.runs import files
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job
from orchestrate.util import environment

_first: dict[str, Any] = {}  # The generators' states, before the program could draw or seed.


def origin_of(job: Job) -> str:
    """Return a text that two attempts share if they are of one job, and run the same code."""
    code = job.launch if job.use_snapshot else f"attempt {os.environ.get(environment.ATTEMPT, 0)}"
    return f"{os.environ.get(environment.JOB_KEY)} {code}"


def attach(run: RunFolder, job: Job, after_import: Callable[[str, Callable[[], object]], None]) -> None:
    kept: dict[str, Any] = {}
    if os.environ.get(environment.ATTEMPT, "0") != "0" and files.is_listed(_file(run, job)):
        kept = json.loads(files.read_bytes(_file(run, job)))
    if kept.get("origin") != origin_of(job):
        kept = {}
    _first.clear()
    if "python" in kept:
        version, numbers, gauss = kept["python"]
        random.setstate((version, tuple(numbers), gauss))
    _first["python"] = random.getstate()
    after_import("numpy.random", lambda: _begin_numpy(kept.get("numpy")))
    after_import("torch", lambda: _begin_torch(kept.get("torch")))


def _begin_numpy(state: Any) -> None:
    module = sys.modules["numpy.random"]
    if state:
        module.set_state(tuple(state))
    name, keys, *rest = module.get_state()
    _first["numpy"] = name, keys.tolist(), *rest


def _begin_torch(seed: int | None) -> None:
    torch = sys.modules["torch"]
    if seed is not None:
        torch.default_generator.manual_seed(seed)
    _first["torch"] = torch.initial_seed()


def keep(run: RunFolder, job: Job) -> None:
    """Call it on each rank when a record is written."""
    files.try_write(_file(run, job), _first | {"origin": origin_of(job)})


def drop(run: RunFolder, job: Job) -> None:
    if files.is_listed(_file(run, job)):
        _file(run, job).unlink(missing_ok=True)


def programs_seed() -> int | None:
    """Return the seed that the program has given to torch, if it has."""
    seed: int = sys.modules["torch"].initial_seed()
    return None if seed == _first.get("torch") else seed


def _file(run: RunFolder, job: Job) -> Path:
    return run.metrics(job.number) / f"generators-{os.environ.get('RANK', 0)}.json"
