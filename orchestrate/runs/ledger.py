"""The only code that writes `run.json`, a job's record, the start of an attempt or an observer's verdict.

A *submission* hands one job to one backend, and is named by the job and its first attempt. Each write here is an
exclusive creation, or goes through a lock. So of two processes that race, one wins, and the other has changed nothing.
"""

import contextlib
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

from orchestrate.runs import files, locks, status
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.locks import Lock, Role
from orchestrate.runs.records import Attempt, Job, Run, Stop, Verdict
from orchestrate.runs.status import JobStatus
from orchestrate.util.errors import Refused

_POLL_S = 0.1
_POLLS_IN_SILENCE = 100


class Superseded(Exception):
    """The submission has been ended or replaced, so its owner must not start the job."""


def lock_run(run: RunFolder) -> Lock:
    """Wait for the lock under which the run's next jobs are chosen."""
    polls = 0
    while (lock := locks.take(run, Role.SUBMIT)) is None:
        if (polls := polls + 1) == _POLLS_IN_SILENCE and (other := locks.holder(run, Role.SUBMIT)):
            print(f"waiting for process {other.pid} on {other.host}, which is adding jobs to {run}", file=sys.stderr)
        time.sleep(_POLL_S)
    return lock


def note_run(lock: Lock, record: Run, is_open_ended: bool) -> None:
    """Record the run, and whether this command may add jobs for as long as it lives."""
    lock.write(lock.run.record, replace(record, is_open_ended=is_open_ended))


def submit(lock: Lock, jobs: Sequence[Job]) -> list[Job]:
    """Record a new submission of each job, and return the jobs with their first attempts. None may be live.

    New jobs count all at once, so that a part of a sweep can never pass for the whole.
    """
    run = lock.run
    record = lock.run.read()
    earlier = status.read_all(run, [job.number for job in jobs if job.number < record.jobs])
    for found in earlier.values():
        if found.verdict is None:
            raise _taken(run, found.job)
    run.submissions_folder.mkdir(exist_ok=True)
    submitted = []
    now = time.time()
    for job in jobs:
        run.metrics(job.number).mkdir(parents=True, exist_ok=True)  # Else NFS may remember it as missing.
        first_attempt = earlier[job.number].next_attempt if job.number in earlier else 0
        job = replace(job, first_attempt=first_attempt, submitted=now)
        path = run.submission(job.number, job.first_attempt)
        encoded = files.encode(job)
        if job.number not in earlier:  # A record that is there already is of a launch that was cut short.
            lock.write(path, encoded)
        elif not lock.create(path, encoded):
            raise _taken(run, job)
        submitted.append(job)
    lock.write(run.record, replace(record, jobs=max(record.jobs, *(job.number + 1 for job in jobs))))
    return submitted


def _taken(run: RunFolder, job: Job) -> Refused:
    return Refused(f"job {job.number} of {run} has been started by another command meanwhile. `status` shows it.")


def take_back(run: RunFolder, found: JobStatus, handle: str) -> Job:
    """Submit a job that an observer has given up, to the allocation that has started for it after all."""
    job = replace(found.job.with_handle(handle), first_attempt=found.next_attempt)
    run.submissions_folder.mkdir(exist_ok=True)
    if not files.create(run.submission(job.number, job.first_attempt), job):
        raise Superseded
    return job


def note_handle(run: RunFolder, jobs: Sequence[Job]) -> list[Job]:
    """Record the handles and owners that these submissions have now. Return those that have been superseded."""
    latest = run.submissions([job.number for job in jobs])
    stale = []
    for job in jobs:
        if latest.get(job.number, 0) > job.first_attempt:
            stale.append(job)
        else:
            files.write(run.submission(job.number, job.first_attempt), job)
    return stale


def next_attempt(run: RunFolder, job: Job, earlier: Sequence[AttemptFolder], id: str) -> AttemptFolder:
    """Return the folder for the attempt after the `earlier` ones, if allocation `id` is still to run the job."""
    found = status.of(job, list(earlier))
    runs_elsewhere = found.is_running and found.attempt and found.attempt.id != id
    # An attempt's folder is never empty. A host that has just lost the race for it may see it so, as NFS remembers
    # that the name was missing.
    is_unseen = job.pool and earlier and earlier[-1].number >= job.first_attempt and not earlier[-1].names()
    if found.verdict or runs_elsewhere or is_unseen or is_superseded(run, job):
        raise Superseded
    return run.attempt(job.number, found.next_attempt)


def begin(folder: AttemptFolder, record: Attempt, has_growth: bool) -> None:
    """Make the attempt's folder, unless an observer has just put its verdict there."""
    contents = {folder.record.name: record, f"{folder.ranks.name}/": None}
    if not files.create_folder(folder.path, contents | ({folder.growth.name: None} if has_growth else {})):
        raise Superseded


def end(run: RunFolder, found: JobStatus, verdict: Verdict) -> bool:
    """Write an observer's verdict on a job as it was `found`. Return False if the job has moved on since."""
    if not found.is_running:
        return end_unbegun(run, found.job.number, found.next_attempt, verdict)
    folder = found.attempts[-1]
    if run.is_replaced() or folder.verdict():
        return False
    return files.create(folder.observed_verdict, replace(verdict, time=time.time()))


def end_unbegun(run: RunFolder, number: int, attempt: int, verdict: Verdict) -> bool:
    """Put a verdict in the place of a job's attempt, unless that has begun. This lists nothing, and so is quick."""
    if run.is_replaced():
        return False
    folder = run.attempt(number, attempt)
    return files.create_folder(folder.path, {folder.observed_verdict.name: replace(verdict, time=time.time())})


def ask_to_stop(run: RunFolder, job: Job) -> None:
    """Leave a cancel request in the folder of the job's latest attempt.

    An attempt looks into the earlier ones once it has begun, and we look for a later one once the request is there.
    So one of the two sees the other.
    """
    asked = None
    while True:
        found = status.read_all(run, [job.number])[job.number]
        if found.job.first_attempt != job.first_attempt or not found.attempts or found.attempts[-1] == asked:
            return
        asked = found.attempts[-1]
        files.write_bytes(asked.cancel_request, b"")


def withdraw(run: RunFolder, found: JobStatus, verdict: Verdict) -> bool:
    """End a job that waits for its next attempt. Return False if it has moved on since.

    The request beside the verdict keeps an allocation that starts after all from taking the job back.
    """
    folder = run.attempt(found.job.number, found.next_attempt)
    contents = {folder.observed_verdict.name: replace(verdict, time=time.time()), folder.cancel_request.name: None}
    return run.is_replaced() or files.create_folder(folder.path, contents)


def cancel_unbegun(run: RunFolder, found: JobStatus) -> bool:
    """Withdraw a job. Return False if it has moved on since, and has been asked to stop."""
    if withdraw(run, found, status.CANCELLED):
        return True
    ask_to_stop(run, found.job)
    return False


def prune(folder: AttemptFolder) -> None:
    """Ask a search's trial to stop, unless it has been asked already."""
    if folder.cancel_request.name not in folder.names():
        files.create(folder.cancel_request, Stop.PRUNE.value.encode())


def end_own(run: RunFolder, job: Job, verdict: Verdict) -> None:
    """Write an owner's verdict on its own submission, unless that has ended or been superseded."""
    found = status.read_all(run, [job.number])[job.number]
    if found.verdict is None and found.job.first_attempt == job.first_attempt:
        end(run, found, verdict)


def is_superseded(run: RunFolder, job: Job) -> bool:
    with contextlib.suppress(files.Damaged):
        return run.job(job.number).first_attempt > job.first_attempt
    return run.submissions([job.number]).get(job.number, 0) > job.first_attempt
