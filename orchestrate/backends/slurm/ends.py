"""The verdict on a job whose allocation has ended without leaving one, from Slurm's state and the script's logs.

`additional_parameters` may have sent those logs out of the run folder.
"""

import glob
import os
import re
from dataclasses import replace
from pathlib import Path

from orchestrate.backends.slurm import nodes, scheduler
from orchestrate.backends.slurm.pool import Member
from orchestrate.runs import files
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Failure, Job, State, Verdict
from orchestrate.runs.status import JobStatus
from orchestrate.util.errors import Refused

LATE_RECORD_S = 2  # A verdict that was written on another host may take this long to show.

_FAILURES = {
    "TIMEOUT": ("timeout", "Raise hydra.launcher.timeout_min."),
    "OUT_OF_MEMORY": ("scheduler", "Raise hydra.launcher.mem_gb."),
    "NODE_FAIL": ("scheduler", "A node went down. `resume` starts the job again."),
}
_NOT_REQUEUED = ("scheduler", "Slurm has not requeued the allocation. `resume` asks for a new one.")


def of_packed_job(run: RunFolder, found: JobStatus, member: Member, entry: scheduler.Entry) -> Verdict:
    """An allocation that has never got to take jobs has failed them all. Otherwise it has failed only those it ran."""
    verdict = verdict_of(run, found, member.id, entry)
    if not (member.has_served and verdict.failure):
        return verdict
    what = verdict.failure.message
    if entry.state == "FAILED":
        what = f"the process that ran the jobs of Slurm job {member.id} was killed, or has crashed"
    if not found.is_running:
        state, waited_for = (State.STOPPED, "its next attempt") if found.attempt else (State.CANCELLED, "a slot")
        return Verdict(state, note=f"it was waiting for {waited_for} when {what}. `resume` starts it")
    if entry.state != "FAILED":
        return verdict
    said = last_words(run, found.job, member.id)
    return replace(verdict, failure=Failure(None, "lost", what), detail=f"{said}\n`resume` starts it again.".strip())


def verdict_of(run: RunFolder, found: JobStatus, id: str, entry: scheduler.Entry) -> Verdict:
    name = f"Slurm job {id}"
    if entry.state == "CANCELLED":
        return Verdict(State.CANCELLED, note=f"{name} was cancelled")
    if entry.state == "PREEMPTED":
        return Verdict(State.STOPPED, note=f"{name} was preempted, and not requeued")
    kind, fix = _FAILURES.get(entry.state, ("scheduler", ""))
    if found.job.pool and entry.state in ("TIMEOUT", "COMPLETED"):
        kind, fix = _NOT_REQUEUED
    said = last_words(run, found.job, id)
    if not (said or found.attempt or fix):
        fix = why_silent(run, found.job, id)
    is_at_hand = found.attempt and not scheduler.place_of(found.job).cluster  # We see only this cluster's nodes.
    host = nodes.lost_in(found.attempts[-1]) if entry.state == "NODE_FAIL" and is_at_hand else None
    failure = Failure(None, kind, f"{name} ended as {entry.state}", host)
    verdict = Verdict(State.FAILED, 0, failure, f"{said}\n{fix}".strip(), blames_host=host is not None)
    memory_note = "Slurm killed it for memory" if entry.state == "OUT_OF_MEMORY" else ""
    return replace(verdict, symptom=entry.state, memory_note=memory_note)


_MAKES_FOLDERS_SINCE = (23, 2)
_PLACEHOLDER = re.compile(r"%\d*[A-Za-z]")


def require_folders(job: Job) -> None:
    """A job whose log Slurm cannot open fails without a word."""
    for option, pattern in _chosen(job, os.getcwd()).items():
        if (folder := _missing_folder(pattern)) and scheduler.version() < _MAKES_FOLDERS_SINCE:
            raise Refused(
                f"hydra.launcher.additional_parameters.{option} is in the folder {folder}, which is missing, and "
                "this Slurm does not create it. Create it, or leave the option out."
            )


def last_words(run: RunFolder, job: Job, id: str) -> str:
    """Return the last lines of the batch script: Slurm's, srun's, or a `setup` line's."""
    from submitit.core.utils import JobPaths

    paths = JobPaths(run.path / job.settings.submitit_folder, id)
    patterns = {"error": str(paths.stderr), "output": str(paths.stdout)}
    candidates = {option: [pattern] for option, pattern in patterns.items()}
    candidates |= {option: _matches(pattern, id) for option, pattern in _chosen(job, _cwd(run, job)).items()}
    for found in candidates.values():
        if existing := list(filter(os.path.isfile, found)):
            lines = files.tail(Path(max(existing, key=os.path.getmtime))).splitlines()
            return "\n".join(line for line in lines if not line.startswith("submitit INFO"))
    return ""


def why_silent(run: RunFolder, job: Job, id: str) -> str:
    """Return the likely reason why a batch script has left no words."""
    for option, pattern in _chosen(job, _cwd(run, job)).items():
        if not _matches(pattern, id):
            return (
                f"Slurm has not written {pattern} (hydra.launcher.additional_parameters.{option}). "
                "Its folder must exist, and the compute nodes must be able to write there."
            )
    return "It wrote nothing: do the compute nodes see the run folder?"


def _cwd(run: RunFolder, job: Job) -> str:
    try:
        return run.launch(job.launch).program().cwd
    except Refused:
        return os.getcwd()


def _chosen(job: Job, cwd: str) -> dict[str, str]:
    """Return the absolute pattern of each log that the user has named."""
    given = job.settings.additional_parameters
    start = os.path.join(cwd, str(given.get("chdir") or ""))
    return {option: os.path.join(start, str(given[option])) for option in ("error", "output") if given.get(option)}


def _missing_folder(pattern: str) -> str | None:
    folder = os.path.dirname(pattern)
    return None if _matches(folder) else folder


def _matches(pattern: str, id: str = "") -> list[str]:
    """Return the files that fit one of sbatch's patterns. A placeholder that `id` does not give may be any text."""
    array, _, index = id.partition("_")
    known = {"%A": array, "%a": index, "%j": "" if index else id}
    return glob.glob(_PLACEHOLDER.sub(lambda found: known.get(found[0]) or "*", glob.escape(pattern)))
