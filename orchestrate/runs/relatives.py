"""Which runs build on which, through `--after`, `--each` or `--from`, directly or by way of others.

The later run has a file with each earlier one's path. An earlier run never changes for a later one's sake, so the
pointers the other way lie in the user's state folder. Any of these runs may have been moved or deleted since.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from orchestrate.runs import files, find
from orchestrate.runs.folder import RunFolder, real


def note(run: RunFolder, builds_on: Iterable[RunFolder]) -> None:
    for other in (each for direct in builds_on for each in (direct, *earlier(direct))):
        if other.path != run.path:
            _point(run.earlier_runs, other)
            with contextlib.suppress(OSError):  # The user has no writable home.
                _point(_later_runs(other), run)


def earlier(run: RunFolder) -> list[RunFolder]:
    return _pointed_to(run.earlier_runs)


def later(run: RunFolder) -> list[RunFolder]:
    return _pointed_to(_later_runs(run))


def _later_runs(run: RunFolder) -> Path:
    return find.state_of(real(run.path)).with_suffix(".later")


def _point(folder: Path, run: RunFolder) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path = os.fsencode(run.path)
    files.write_bytes(folder / hashlib.sha256(path).hexdigest()[:16], path)


def _pointed_to(folder: Path) -> list[RunFolder]:
    names = files.listing(folder) if files.is_listed(folder) else []
    return [RunFolder(os.fsdecode(files.read_bytes(folder / name))) for name in sorted(names)]
