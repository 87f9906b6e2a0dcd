"""Which runs build on which, and whether a job's parent is still the one that the job was launched with.

The later run has a file with each earlier one's path. An earlier run never changes for a later one's sake, so the
pointers the other way lie in the user's state folder. Any of these runs may have been moved or deleted since.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from orchestrate.runs import files, find, status
from orchestrate.runs.folder import RunFolder, real, shown
from orchestrate.runs.records import Job, ParentVersion, State
from orchestrate.util.errors import Refused


def version_of(run: RunFolder, job: Job) -> ParentVersion:
    had_completed = status.of(job, run.attempts_of(job)).state is State.COMPLETED
    return ParentVersion(str(run.path), run.read().created, job.number, job.first_attempt, had_completed)


def is_same(one: ParentVersion | None, other: ParentVersion | None) -> bool:
    """A version that is not on record is not known to differ."""
    if one is None or other is None:
        return True
    return (one.created, one.number, one.first_attempt) == (other.created, other.number, other.first_attempt)


def problem(job: Job) -> str | None:
    """Say why a job that is starting cannot count on its parent's files, if it cannot.

    One whose config does not lead there may still find them through `init().parent`. It would notice their absence.
    """
    may_read = job.parent_version and job.parent_version.had_completed and not job.continues
    if not (job.parent and (job.reads_parent or may_read)):
        return None
    if job.reads_parent and not files.is_listed(Path(job.parent)):
        return f"its parent {shown(Path(job.parent))} was moved or deleted. Put it back, or link to it, and `resume`"
    return replacement(job)


def replacement(job: Job) -> str | None:
    """Say so if the parent's folder holds the results of other work now."""
    if not (job.parent and job.parent_version):
        return None
    run = RunFolder(job.parent_version.run)
    try:
        if run.read().created != job.parent_version.created:
            what = "is another run's now"
        elif run.job(job.parent_version.number).first_attempt != job.parent_version.first_attempt:
            what = "has run again"
        else:
            return None
    except (Refused, OSError):  # A record that cannot be read proves nothing.
        return None
    return (
        f"its parent {shown(Path(job.parent))} {what}, so the files there are not those that this job was launched "
        "for. To run it on the new ones, repeat its launch command with --into"
    )


def note_earlier_runs(run: RunFolder, builds_on: Iterable[RunFolder]) -> None:
    for other in (each for direct in builds_on for each in (direct, *earlier_runs(direct))):
        if other.path != run.path:
            _point(run.earlier_runs, other)
            with contextlib.suppress(OSError):  # The user has no writable home.
                _point(_later_folder(other), run)


def earlier_runs(run: RunFolder) -> list[RunFolder]:
    return _pointed_to(run.earlier_runs)


def later_runs(run: RunFolder) -> list[RunFolder]:
    return _pointed_to(_later_folder(run))


def _later_folder(run: RunFolder) -> Path:
    return find.state_of(real(run.path)).with_suffix(".later")


def _point(folder: Path, run: RunFolder) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path = os.fsencode(run.path)
    files.write_bytes(folder / hashlib.sha256(path).hexdigest()[:16], path)


def _pointed_to(folder: Path) -> list[RunFolder]:
    names = files.listing(folder) if files.is_listed(folder) else []
    return [RunFolder(os.fsdecode(files.read_bytes(folder / name))) for name in sorted(names)]
