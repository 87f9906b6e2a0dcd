"""Tells whether a job's parent is still the one that the job was launched with."""

from dataclasses import replace
from pathlib import Path

from orchestrate.runs import files
from orchestrate.runs.folder import RunFolder, shown
from orchestrate.runs.records import Job, ParentVersion
from orchestrate.util.errors import Refused


def version_of(run: RunFolder, job: Job) -> ParentVersion:
    return ParentVersion(str(run.path), run.read().created, job.number, job.first_attempt)


def is_same(one: ParentVersion | None, other: ParentVersion | None) -> bool:
    """A job of an earlier release has no record, and so is not known to differ."""
    return one is None or other is None or replace(one, run="") == replace(other, run="")


def problem(job: Job) -> str | None:
    """Say why the job cannot count on its parent's files, if it cannot."""
    if not (job.parent and job.reads_parent):
        return None
    if not files.is_listed(Path(job.parent)):
        return f"its parent {shown(Path(job.parent))} was moved or deleted. Put it back, or link to it, and `resume`"
    return replacement(job)


def replacement(job: Job) -> str | None:
    """Say so if the parent's folder holds the results of other work now."""
    if not (job.parent and job.parent_version and job.reads_parent):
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
        "for. To run it on the new ones, type its launch again with --into"
    )
