"""Finds the checkpoints that `clean` may remove. It imports no torch, and unpickles nothing."""

import os
import pickletools
import re
import shutil
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from orchestrate.runs import find
from orchestrate.runs.folder import MARKER, RunFolder
from orchestrate.runs.records import State
from orchestrate.runs.status import JobStatus

_STEP = re.compile(r"step-(\d{9,})\.(pt|abandoned)")
_SHARDS = re.compile(r"shards-\d+-[0-9a-f]{8}")
_OUR_KEYS = {"format", "step", "best", "parts", "random"}


def removable(run: RunFolder, statuses: Sequence[JobStatus]) -> list[Path]:
    """Return the completed jobs' checkpoints other than the last and the best, and the shards that only they use."""
    dirs = [(find.dir_of(run, each.job, each.attempts), each.state is State.COMPLETED) for each in statuses]
    in_use = {dir for dir, is_completed in dirs if not is_completed}
    paths = [Path(top, name) for top, folders, names in _walk(run.path) for name in (*folders, *names)]
    linked = {path.resolve() for path in paths if path.is_symlink()}
    found = []
    for dir in sorted({dir for dir, _ in dirs} - in_use):
        for top, _, names in _walk(dir):
            if not in_use.intersection([Path(top), *Path(top).parents]):
                found += _intermediate(Path(top), names, linked)
    return list(dict.fromkeys(found))


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def size(path: Path) -> int:
    """Return the bytes in a file or under a folder, without following links."""
    inside = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
    return sum(os.lstat(each).st_size for each in (inside if path.is_dir() else [str(path)]))


def _walk(folder: Path) -> Iterable[tuple[str, list[str], list[str]]]:
    for top, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != MARKER]
        yield top, folders, names


def _intermediate(folder: Path, names: list[str], linked: set[Path]) -> list[Path]:
    if not any(map(_STEP.fullmatch, names)):
        return []
    words = {folder / name: _words_in(folder / name) for name in names}
    steps = {path: int(match[1]) for path in words if (match := _STEP.fullmatch(path.name))}
    ours = [path for path in steps if words[path] >= _OUR_KEYS and not path.is_symlink()]
    last = max((path for path in ours if path.suffix == ".pt"), key=steps.__getitem__, default=None)
    gone = sorted(path for path in ours if last and path != last and path.resolve() not in linked)
    needed = {word for path in words if path not in gone for word in words[path]}
    shards = {word for path in gone for word in words[path] if _SHARDS.fullmatch(word)} - needed
    return [*gone, *(folder / name for name in sorted(shards) if (folder / name).is_dir())]


def _words_in(path: Path) -> set[str]:
    """Return the strings in a file of `torch.save`, or none for any other file."""
    try:
        with zipfile.ZipFile(path) as archive:
            pickled = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        return {value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str)}
    except (zipfile.BadZipFile, StopIteration, ValueError, OSError):
        return set()
