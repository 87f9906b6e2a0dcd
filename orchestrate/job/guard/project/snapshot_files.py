"""The files of a snapshot, and how the project's compare with them."""

import functools
import os
from pathlib import Path

from orchestrate.job.view.snapshot import WITHHELD, Entry, Snapshot
from orchestrate.runs import files, find
from orchestrate.util import system


class SnapshotFiles:
    """Most jobs never need the list, and to make it takes a call to the file system for each folder."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot

    @functools.cached_property
    def folders(self) -> dict[str, list[str]]:
        """Return each folder of the project that has a copy, with the names of the files in that."""
        found = {}
        for root, copy in self.snapshot.copies.items():
            for top, inner, names in os.walk(copy):
                folder = root + top.removeprefix(copy)
                inner[:] = [
                    name for name in inner if name != "__pycache__" and f"{folder}/{name}" != self.snapshot.left_out
                ]
                found[folder] = [name.removesuffix(WITHHELD) for name in names]
        return found

    @functools.cached_property
    def by_path(self) -> dict[str, Entry]:
        paths = (os.path.join(folder, name) for folder, names in self.folders.items() for name in names)
        return {entry.path: entry for entry in map(self.snapshot.entry, paths) if entry}

    def is_edited_in_another_project(self, path: str, launched: float) -> bool:
        """Libraries generate and download Python files too, but not into projects that were there at the launch."""
        is_a_copy = any(Path(path).is_relative_to(copy) for copy in self.snapshot.copies.values())
        if is_a_copy or _is_in_our_package(path) or files.modified(Path(path)) <= launched:
            return False
        project = next(filter(find.is_project, Path(path).parents), None)
        if project is None or project == Path.home() or os.path.realpath(project) in self.snapshot.copies:
            return False
        return any(each.lstat().st_ctime < launched for each in project.iterdir())


def _is_in_our_package(path: str) -> bool:
    """A run's copy of our package is newer than the launch, if the run was resumed after an upgrade."""
    real = Path(os.path.realpath(path))
    return real.is_relative_to(system.installed_package()) or system.is_in_a_runs_copy(str(real))


def differs(entry: Entry) -> bool:
    """A file that was only touched, or was edited and restored, does not."""
    if entry.seems_unchanged():
        return False
    try:
        return entry.is_withheld or files.read_unnoticed(entry.path) != files.read_unnoticed(entry.copy)
    except OSError:
        return True
