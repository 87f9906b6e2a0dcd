"""The record of the project's files that a run's jobs have written. Those are outputs, and no snapshot holds them back.

Each has an empty file, named by the hash of its path, so that one listing tells all.
"""

import contextlib
import hashlib
import os
from pathlib import Path

from orchestrate.runs import files, parentage
from orchestrate.runs.folder import RunFolder


class Outputs:
    """A job also sees the outputs of the runs that it has waited for or was made from, and of theirs."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._known: set[str] = set()

    def add(self, path: str) -> None:
        self._known.add(_name(path))
        with contextlib.suppress(OSError):  # The disk is full. This rank knows all the same.
            self._run.outputs.mkdir(exist_ok=True)
            (self._run.outputs / _name(path)).touch()

    def __contains__(self, path: str) -> bool:
        """A folder that a job has moved or removed counts for all within it."""
        names = {_name(str(each)) for each in (Path(path), *Path(path).parents)}
        if self._known.isdisjoint(names):
            self._known.update(*map(_recorded, [self._run, *parentage.earlier_runs(self._run)]))
        return not self._known.isdisjoint(names)


def _recorded(run: RunFolder) -> list[str]:
    with contextlib.suppress(PermissionError):
        return files.listing(run.outputs) if files.is_listed(run.outputs) else []
    return []


def _name(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:24]
