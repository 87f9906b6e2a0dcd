"""A job's state as its records have it. Nothing here writes."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from orchestrate.runs import files, locks, verdicts
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Attempt, Job, Size, State, Verdict
from orchestrate.runs.settings import Settings

CANCELLED = Verdict(State.CANCELLED, note="it was cancelled")
NEVER_SUBMITTED = Verdict(State.CANCELLED, note="the process that was to submit it has ended. `resume` submits it")
SILENT_S = 120  # A supervisor touches its record every 10 s, and the hosts' clocks may differ.


@dataclass(frozen=True)
class JobStatus:
    job: Job
    state: State
    attempts: list[AttemptFolder]
    attempt: Attempt | None = None  # The latest attempt, if it belongs to the latest submission.
    verdict: Verdict | None = None  # Set once the job is over.
    reason: str = ""  # Why the job is pending, or why its state is uncertain.
    is_damaged: bool = False  # The job's record cannot be read, and `job` only stands in for it.
    is_running: bool = False  # On record, its latest attempt has begun and has no verdict.
    is_unrecorded: bool = False  # The verdict is an observer's, and has yet to be written.

    @property
    def is_stalled(self) -> bool:
        """This lists the attempt's folder."""
        return self.state is State.RUNNING and bool(self.attempts) and files.is_listed(self.attempts[-1].stall)

    @property
    def next_attempt(self) -> int:
        return max([self.job.first_attempt, *(each.number + 1 for each in self.attempts)])


def read_all(run: RunFolder, numbers: Iterable[int] | None = None) -> dict[int, JobStatus]:
    numbers = run.job_numbers() if numbers is None else list(numbers)
    return dict(zip(numbers, read_each(run, numbers), strict=True))


def read_each(run: RunFolder, numbers: Sequence[int]) -> Iterator[JobStatus]:
    """The attempts are listed before the submissions, so none is ever taken for an earlier submission's."""
    if numbers:
        attempts = run.attempts(numbers)
        submissions = run.submissions(numbers)
        yield from (_read(run, number, attempts[number], submissions) for number in numbers)


def _read(run: RunFolder, number: int, attempts: list[AttemptFolder], submissions: Mapping[int, int]) -> JobStatus:
    try:
        return of(run.job(number, submissions), attempts)
    except files.Damaged as damage:
        ranks = max((attempt.ranks for folder in attempts if (attempt := folder.read())), default=1)
        found = of(Job(number, [], str(number), "", Size(1, ranks, 0), Settings()), attempts)
        if found.verdict is None:
            found = replace(found, state=State.UNKNOWN, verdict=Verdict(State.UNKNOWN, note=str(damage)))
        return replace(found, reason=str(damage), is_damaged=True)


def of(job: Job, attempts: list[AttemptFolder]) -> JobStatus:
    if not attempts or attempts[-1].number < job.first_attempt:
        return JobStatus(job, State.PENDING, attempts)
    names = attempts[-1].names()
    verdict = attempts[-1].verdict(names)
    attempt = attempts[-1].read(names)
    if verdict and not verdict.again:
        return JobStatus(job, verdict.state, attempts, attempt, verdict)
    if attempt and not verdict:
        return JobStatus(job, State.RUNNING, attempts, attempt, is_running=True)
    return JobStatus(job, State.PENDING, attempts, attempt)


def silent_s(found: JobStatus) -> float:
    """Return how long ago a running job gave its last sign of life."""
    return time.time() - files.modified(found.attempts[-1].record)


def unseen(found: JobStatus, why: str) -> JobStatus:
    """Return the status of a job that its backend cannot see from here. That proves nothing."""
    if found.is_running and silent_s(found) < SILENT_S:
        return found
    return replace(found, state=State.UNKNOWN, reason=f"{why}. If it has ended, `cancel` it and then `resume`")


def ended(found: JobStatus, verdict: Verdict) -> JobStatus:
    """Return the status of a job that an observer has found dead. It ended at its last sign of life."""
    verdict = replace(verdict, time=files.modified(found.attempts[-1].record) if found.is_running else 0)
    return replace(found, state=verdict.state, verdict=verdict, is_unrecorded=True)


def lost(run: RunFolder, what: str) -> Verdict:
    return verdicts.lost(what + full_disk_clause(run))


def full_disk_clause(run: RunFolder) -> str:
    return "; the disk is full, so free some space" if files.is_disk_full(run.path, margin=1 << 20) else ""


def is_finished(run: RunFolder) -> bool:
    """Return whether all jobs have ended on record, and no sweeper may add more."""
    numbers = run.job_numbers()
    if len(run.attempt_names()) < len(numbers):  # Some job has not even started, which is quick to see.
        return False
    # A job whose record is damaged has a verdict, and may yet be running.
    have_ended = all(each.verdict and not each.is_running for each in read_each(run, numbers[::-1]))
    return have_ended and not locks.holder(run, locks.Role.SWEEP)
