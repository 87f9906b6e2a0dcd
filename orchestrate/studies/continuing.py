"""`--continue`: gives a new job a copy of its parent's files, through which it cannot change the parent's."""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrate.runs import checkpoint_files
from orchestrate.runs.folder import MARKER, OF_THE_RUN, RunFolder, real, shown
from orchestrate.runs.records import Job
from orchestrate.util.errors import Refused, refusal_of

_LOOK_AT_MOST = 2000  # A linked folder in which the job wrote none of this many entries counts as its input.


def require_outside(parent: Path, folder: Path) -> None:
    if real(folder).is_relative_to(real(parent)):
        raise Refused(f"{shown(folder)} is within the job that --continue copies. Use another hydra.sweep.dir.")


@contextlib.contextmanager
def copies(parent: Path, began: float, run: RunFolder, jobs: Sequence[Job]) -> Iterator[list[str]]:
    """Copy the files of a parent that `began` at that time for each job, and yield the warnings.

    A later launch would start from whatever lies in a job's folder. So the copies are made out of sight, and are
    removed again unless the block records the jobs.
    """
    children = {job.number: run.path / job.dir for job in jobs}
    for child in children.values():
        require_outside(parent, child)
        if child.is_dir() and _of_the_job(child):
            raise Refused(f"--continue would overwrite the files in {shown(child)}. Use another hydra.sweep.dir.")
    if len(set(children.values())) < len(children):
        raise Refused("--continue needs a folder for each job. Give a hydra.sweep.subdir that differs for every job.")
    copy = _Copy(real(parent), began, [real(run.path), *map(real, children.values())])
    placed: list[tuple[int, Path]] = []
    try:
        try:
            _remove(run.copying)  # A command that was killed may have left it.
            for number in children:
                copy.make(run.copying / str(number))
            for number, child in children.items():
                child.mkdir(parents=True, exist_ok=True)
                for path in list((run.copying / str(number)).iterdir()):
                    placed.append((number, child / path.name))
                    shutil.move(path, child / path.name)
        except OSError as error:
            raise Refused(f"--continue could not copy {shown(parent)}: {refusal_of(error)}") from None
        finally:
            _remove(run.copying)
        yield sorted(copy.warnings)
    except BaseException:
        recorded = run.job_numbers()
        for number, path in placed:
            if number not in recorded:
                _remove(path)
        raise


class _Copy:
    """A link to something that the parent wrote, such as checkpoints on scratch space, becomes a copy of that."""

    def __init__(self, parent: Path, began: float, destinations: list[Path]) -> None:
        self._parent = parent
        self._began = began
        self._destinations = destinations
        self._copied: dict[Path, Path] = {}  # Each file or tree that is copied has its copy.
        self._links: list[tuple[Path, Path]] = []
        self.warnings: set[str] = set()

    def make(self, child: Path) -> None:
        self._copied = {self._parent: child}
        self._copy(self._parent, child)
        while self._links:
            self._copy_link(*self._links.pop(0))

    def _copy(self, source: Path, copy: Path) -> None:
        mode = source.lstat().st_mode
        if stat.S_ISLNK(mode):
            self._links.append((source, copy))
        elif stat.S_ISDIR(mode):
            copy.mkdir(mode=stat.S_IMODE(mode) | stat.S_IRWXU, parents=True)
            for name in sorted(_of_the_job(source) if source == self._parent else os.listdir(source)):
                self._copy(source / name, copy / name)
        elif stat.S_ISREG(mode):  # A pipe or a socket has nothing to copy.
            shutil.copy2(source, copy)
            copy.chmod(stat.S_IMODE(mode) | stat.S_IWUSR)  # The parent's run may have been made read-only.

    def _copy_link(self, link: Path, copy: Path) -> None:
        target = real(link)
        if tree := next((each for each in (target, *target.parents) if each in self._copied), None):
            copy.symlink_to(os.path.relpath(self._copied[tree] / target.relative_to(tree), copy.parent))
        elif self._is_output(link, target):
            self._copied[target] = copy
            self._copy(target, copy)
        else:
            copy.symlink_to(target)
            self.warnings.add(f"warning: the link {shown(link)} is kept, so both jobs share {target}")

    def _is_output(self, link: Path, target: Path) -> bool:
        if not target.exists() or any(each.is_relative_to(target) for each in (self._parent, *self._destinations)):
            return False
        if link.name == checkpoint_files.DEFAULT_FOLDER:
            return True
        paths = [target]
        for path in paths:
            if path.is_dir() and not path.is_symlink():
                paths += list(path.iterdir())[: max(0, _LOOK_AT_MOST - len(paths))]
            elif path.lstat().st_mtime >= self._began or checkpoint_files.is_step_name(path.name):
                return True
        return False


def _of_the_job(folder: Path) -> set[str]:
    """Return the names in a job's folder, less Hydra's record of it and, if it is the run's folder too, the run's."""
    names = set(os.listdir(folder)) - {".hydra"}
    return names - OF_THE_RUN if MARKER in names else names


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
