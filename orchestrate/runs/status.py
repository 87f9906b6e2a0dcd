"""A job's state as its records have it, and the verdict for a job that could not write its own."""

import contextlib
import time
from dataclasses import dataclass, replace

from orchestrate.runs import files, verdicts
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Attempt, Job, Size, State, Verdict
from orchestrate.runs.settings import Settings

CANCELLED = Verdict(State.CANCELLED, note="it was cancelled")
_SILENT_S = 120  # A supervisor touches its record every 10 s, and the hosts' clocks may differ.


@dataclass(frozen=True)
class JobStatus:
    job: Job
    state: State
    attempts: list[AttemptFolder]
    attempt: Attempt | None = None  # This is the latest, if it belongs to the latest submission.
    verdict: Verdict | None = None  # It is there once the job is over.
    reason: str = ""  # It says why the job is pending, or why its state is in doubt.
    is_damaged: bool = False  # The job's record cannot be read, and `job` only stands in for it.


def read(run: RunFolder, number: int, attempts: list[AttemptFolder]) -> JobStatus:
    try:
        return _from_records(run.job(number), attempts)
    except files.Damaged as damage:
        ranks = max((attempt.ranks for folder in attempts if (attempt := folder.read())), default=1)
        found = _from_records(Job(number, [], str(number), "", Size(1, ranks, 0), Settings()), attempts)
        if found.verdict is None:
            found = replace(found, state=State.UNKNOWN, verdict=Verdict(State.UNKNOWN, note=str(damage)))
        return replace(found, reason=str(damage), is_damaged=True)


def _from_records(job: Job, attempts: list[AttemptFolder]) -> JobStatus:
    if not attempts or attempts[-1].number < job.first_attempt:
        return JobStatus(job, State.PENDING, attempts)
    names = attempts[-1].names()
    verdict, attempt = attempts[-1].verdict(names), attempts[-1].read(names)
    if verdict and not verdict.again:
        return JobStatus(job, verdict.state, attempts, attempt, verdict)
    if attempt and not verdict:
        return JobStatus(job, State.RUNNING, attempts, attempt)
    return JobStatus(job, State.PENDING, attempts, attempt)


def unseen(found: JobStatus, why: str) -> JobStatus:
    """Return the status of a job that its backend cannot see from here. That proves nothing, so nothing is written."""
    if found.state is State.RUNNING:
        with contextlib.suppress(OSError):
            if time.time() - found.attempts[-1].record.stat().st_mtime < _SILENT_S:
                return found
    return replace(found, state=State.UNKNOWN, reason=f"{why}. If it has ended, `cancel` it and then `resume`")


def record_end(run: RunFolder, job: Job, verdict: Verdict) -> JobStatus:
    """Write an observer's verdict on a job, unless the job has just written its own."""
    attempts = run.attempts_of(job)
    status = _from_records(job, attempts)
    if not status.state.live:
        return status
    if not attempts or attempts[-1].number < job.first_attempt or attempts[-1].verdict():  # It was waiting to start.
        attempts.append(run.next_attempt(job, attempts))
    verdict = replace(verdict, time=time.time())
    with contextlib.suppress(OSError):  # It is another user's run, or the disk is full.
        attempts[-1].path.mkdir(exist_ok=True)
        files.write(attempts[-1].observed_verdict, verdict)
    return replace(status, state=verdict.state, attempts=attempts, verdict=verdict)


def lost(run: RunFolder, what: str) -> Verdict:
    return verdicts.lost(what + full_disk_clause(run))


def full_disk_clause(run: RunFolder) -> str:
    return "; the disk is full, so free some space" if files.is_disk_full(run.path, margin=1 << 20) else ""
