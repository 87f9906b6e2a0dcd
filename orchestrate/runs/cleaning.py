"""Finds the checkpoints that `clean` may remove: those that we can show that we wrote, and that nothing needs."""

import os
import shutil
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from orchestrate.runs import checkpoint_files, files, find, locks, parentage, status
from orchestrate.runs.folder import MARKER, RunFolder, real
from orchestrate.runs.records import State
from orchestrate.runs.status import JobStatus
from orchestrate.util.words import plain


def removable(run: RunFolder, statuses: Sequence[JobStatus]) -> list[Path]:
    """Return the completed jobs' checkpoints other than the last and the best, and the shards that only they use."""
    try:
        return _removable(run, statuses)
    except (OSError, files.Damaged) as error:
        print(plain(f"warning: all checkpoints stay, as it is not known which are needed: {error}"), file=sys.stderr)
        return []


def _removable(run: RunFolder, statuses: Sequence[JobStatus]) -> list[Path]:
    dirs = [(find.dir_of(run, each.job, each.attempts), each.state is State.COMPLETED) for each in statuses]
    contents = {dir: _contents(dir) for dir, _ in dirs}
    everything = {*_contents(run.path), *(path for paths in contents.values() for path in paths)}
    linked = checkpoint_files.link_targets(everything)
    unfinished = {dir for dir, is_completed in dirs if not is_completed}
    in_use = {real(dir) for dir in unfinished}
    in_use |= {real(each.job.parent) for each in statuses if each.job.parent and each.state is not State.COMPLETED}
    in_use |= _needed_by_later_runs(run, contents.keys())
    in_use |= checkpoint_files.link_targets(path for dir in unfinished for path in contents[dir])
    gone: dict[Path, checkpoint_files.Header] = {}
    for dir in sorted(contents.keys() - unfinished):
        for folder in sorted({path.parent for path in contents[dir] if checkpoint_files.is_step_name(path.name)}):
            if not in_use.intersection([real(folder), *real(folder).parents]):
                found = _intermediate(folder, dir).items()
                gone |= {path: said for path, said in found if not checkpoint_files.is_linked(path, linked)}
    shards = {path.parent / said.shards for path, said in gone.items() if said.shards}
    shards &= {path for folder in {each.parent for each in shards} for path in checkpoint_files.own_shards(folder)}
    if shards:  # A user's copy of a checkpoint may be anywhere in the run.
        needed = checkpoint_files.shards_needed_by(p for p in everything - gone.keys() if p.suffix != ".distcp")
        shards = {path for path in shards if path.name not in needed and not checkpoint_files.is_linked(path, linked)}
    return [*sorted(gone), *sorted(shards)]


def _needed_by_later_runs(run: RunFolder, dirs: Collection[Path]) -> set[Path]:
    """A stage that has not completed needs its parents. One that has none in this run may read any job's files."""
    own = set(map(real, dirs))
    needed = set()
    for later in parentage.later_runs(run):
        if later.is_gone() or all(real(each.path) != real(run.path) for each in parentage.earlier_runs(later)):
            continue
        statuses = status.read_all(later).values()
        unfinished = [each.job for each in statuses if not each.state.is_done]
        parents = {real(job.parent or later.path) for job in unfinished}
        may_add_jobs = not statuses or locks.holder(later, locks.Role.SWEEP)
        if may_add_jobs or parents:
            needed |= parents if parents <= own and not may_add_jobs else own
            print(plain(f"checkpoints stay for {later}, which builds on them and has not completed"), file=sys.stderr)
    return needed


def _intermediate(folder: Path, job_dir: Path) -> dict[Path, checkpoint_files.Header]:
    """Return the checkpoints that were written in this very folder, and that a whole last and best one outdate."""
    found = checkpoint_files.own_steps(folder).items()
    usual = checkpoint_files.DEFAULT_FOLDER
    steps = {path: said for path, said in found if real(job_dir / (said.folder or usual)) == real(folder)}
    last = next((path for path in steps if path.suffix == ".pt" and checkpoint_files.is_intact(path)), None)
    if last is None:
        return {}
    if (score := steps[last].best) is not None:
        best = checkpoint_files.header(path := folder / checkpoint_files.BEST)
        if not (best and best.best is not None and best.best >= score and checkpoint_files.is_intact(path)):
            return {}  # One of the others may be the only good copy of the best.
    finite = checkpoint_files.last_finite(steps)  # A training that has diverged can go back to it.
    outdated = {path: said for path, said in steps.items() if path.suffix != ".pt" or said.step < steps[last].step}
    return {path: said for path, said in outdated.items() if path != finite}


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def size(path: Path) -> int:
    """Return the bytes in a file or under a folder, without following links."""
    inside = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
    found = map(os.lstat, inside if path.is_dir() else [str(path)])
    return sum({(each.st_dev, each.st_ino): each.st_size for each in found}.values())  # Snapshots share files.


def _contents(folder: Path) -> list[Path]:
    """Return everything under the folder but a run's records. A listing that fails raises its error."""

    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    found = []
    for top, folders, names in os.walk(folder, onerror=fail):
        folders[:] = [name for name in folders if name != MARKER]
        found += [Path(top, name) for name in (*folders, *names)]
    return found
