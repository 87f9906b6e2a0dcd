"""Finds runs by folder, by name or by age."""

import contextlib
import hashlib
import itertools
import os
from pathlib import Path

from orchestrate.runs import files, records
from orchestrate.runs.folder import MARKER, RunFolder
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean

DOCTOR = "doctor"  # `doctor` gives this name to its test launches, which are never taken for the latest run.


def _index() -> Path:
    """Lists the runs launched from this directory, wherever their folders are."""
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    return state / "orchestrate" / hashlib.sha256(os.getcwdb()).hexdigest()[:16]


def remember(run: RunFolder) -> None:
    with contextlib.suppress(OSError):  # Without a writable home, runs are still found by folder.
        _index().parent.mkdir(parents=True, exist_ok=True)
        with _index().open("ab") as file:
            file.write(os.fsencode(run.path) + b"\0")


def _newest_first(paths: set[Path]) -> list[RunFolder]:
    runs = [run for run in map(RunFolder, paths) if os.path.exists(run.record)]
    return sorted(runs, key=lambda run: run.record.stat().st_mtime, reverse=True)


def recent() -> list[RunFolder]:
    paths = {m.parent for top in ("outputs", "multirun") for m in Path.cwd().glob(f"{top}/*/*/{MARKER}")}
    with contextlib.suppress(OSError):
        paths.update(Path(os.fsdecode(path)) for path in _index().read_bytes().split(b"\0") if path)
    return _newest_first(paths)


def find(word: str | None) -> RunFolder:
    """Return the run in that folder, or the latest of that name, or the latest of all."""
    if word and (Path(word) / MARKER).exists():
        runs = [RunFolder(word)]
    elif word:
        names = {run: _name(run) for run in recent()}
        runs = [run for run, name in names.items() if name == word]
        runs = runs or _newest_first({marker.parent for marker in Path(word).glob(f"*/{MARKER}")})
        if not runs:
            nearest = did_you_mean(word, names.values())
            raise Refused(f"no run has the folder or the name '{word}'.{nearest} `list` shows the runs.")
    elif not (runs := list(itertools.islice((run for run in recent() if _name(run) != DOCTOR), 1))):
        raise Refused("no run was launched from this directory. Give a run's folder.")
    runs[0].read()
    return runs[0]


def _name(run: RunFolder) -> str:
    with contextlib.suppress(Refused, OSError):  # One damaged run must not hide the others.
        if record := files.read(records.Run, run.record):
            return record.name
    return ""
