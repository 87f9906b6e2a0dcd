"""Keeps W&B's own count of steps going from attempt to attempt, where no server can tell it how far the run has come.

An offline run counts from 0, so a job's attempts would all log the same steps.
"""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from orchestrate.runs import files
from orchestrate.util import patching

_WIDTH = 20


class _Count:
    def __init__(self, path: Path, is_offline: bool) -> None:
        self.next = 0
        if files.is_listed(path):
            with contextlib.suppress(ValueError):
                self.next = int(files.read_bytes(path))
        self.is_behind = is_offline and self.next > 0
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)

    def note(self, step: int | None, commit: bool | None) -> None:
        """Write the count at each call, as an attempt may be killed at any moment."""
        self.next = max(self.next, step or 0)
        if commit or (commit is None and step is None):
            self.next += 1
            unused = self.next
        else:
            unused = self.next + 1
        with contextlib.suppress(OSError):
            os.pwrite(self._file, f"{unused:{_WIDTH}}".encode(), 0)


_counts: dict[str, _Count] = {}


def install() -> None:
    patching.wrap_all([(sys.modules["wandb.sdk.wandb_run"].Run, "log", _log)])


def follow(run: Any, path: Path) -> None:
    """Count the steps of a run that has just been opened, in the file that its earlier attempts have used."""
    if run.id not in _counts:
        with contextlib.suppress(OSError):
            _counts[run.id] = _Count(path, run.offline)


def _log(original: Any, run: Any, data: Any, step: int | None = None, commit: Any = None, **kwargs: Any) -> None:
    count = _counts.get(run.id)
    if count and count.is_behind and step is None:
        original(run, {}, step=count.next, commit=False)
    original(run, data, step, commit, **kwargs)
    if count:
        count.is_behind = False
        count.note(step, commit)
