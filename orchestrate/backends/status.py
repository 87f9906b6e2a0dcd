"""The true state of each job: its records, checked against the processes or the scheduler behind them."""

import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from orchestrate.backends.slurm import scheduler
from orchestrate.runs import files, links, verdicts
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Attempt, Failure, Job, Size, State, Verdict

_SILENT_S = 300  # after which a supervisor on another host, with no heartbeat, counts as dead
_LATE_RECORD_S = 2  # for a verdict written on another host


@dataclass(frozen=True)
class JobStatus:
    job: Job
    state: State
    attempts: list[AttemptFolder]
    attempt: Attempt | None = None  # the latest, if it belongs to the latest submission
    verdict: Verdict | None = None  # once the job is over
    reason: str = ""  # why it is pending, or why its state is in doubt
    is_damaged: bool = False  # Its record cannot be read, and `job` only stands in for that.

    @property
    def slurm_id(self) -> str | None:
        return self.job.slurm_id or (self.attempt.id if self.attempt and self.job.backend == "slurm" else None)


def survey(run: RunFolder, numbers: Iterable[int] | None = None) -> list[JobStatus]:
    """Asks Slurm once for all jobs. A job found dead gets an obituary, as Slurm soon forgets."""
    attempts = run.attempts()
    statuses = [_read(run, n, attempts[n]) for n in (run.job_numbers() if numbers is None else numbers)]
    ids = [status.slurm_id for status in statuses if status.state.live and status.slurm_id]
    try:
        queue = scheduler.states(ids) if ids else {}
    except scheduler.Unreachable as problem:
        return [replace(s, reason=str(problem)) if s.state.live else s for s in statuses]
    if any(entry.ended for entry in queue.values()):
        time.sleep(_LATE_RECORD_S)
    statuses = [_checked(run, status, queue) if status.state.live else status for status in statuses]
    if not any(status.state.live for status in statuses):
        links.remove_if_finished(run)
    return statuses


def is_live(run: RunFolder) -> bool:
    return any(status.state.live for status in survey(run))


def bury(run: RunFolder, job: Job, verdict: Verdict) -> JobStatus:
    """End a job that cannot say so itself, unless it just has."""
    attempts = run.attempts_of(job)
    if not (status := _recorded(job, attempts)).state.live:
        return status
    if not attempts or attempts[-1].number < job.first_attempt or attempts[-1].verdict():  # It was waiting to start.
        attempts.append(run.next_attempt(job, attempts))
    verdict = replace(verdict, time=time.time())
    with contextlib.suppress(OSError):  # another user's run, or a full disk
        attempts[-1].path.mkdir(exist_ok=True)
        files.write(attempts[-1].obituary, verdict)
    return replace(status, state=verdict.state, attempts=attempts, verdict=verdict)


def lost(run: RunFolder, what: str) -> Verdict:
    return verdicts.lost(what + _full(run))


def _full(run: RunFolder) -> str:
    return "; the disk is full, so free some space" if files.is_disk_full(run.path, margin=1 << 20) else ""


def _read(run: RunFolder, number: int, attempts: list[AttemptFolder]) -> JobStatus:
    try:
        return _recorded(run.job(number), attempts)
    except files.Damaged as damage:
        ranks = max((attempt.ranks for folder in attempts if (attempt := folder.read())), default=1)
        found = _recorded(Job(number, [], str(number), "", Size(1, ranks, 0), {}), attempts)
        if found.verdict is None:
            found = replace(found, state=State.UNKNOWN, verdict=Verdict(State.UNKNOWN, note=str(damage)))
        return replace(found, reason=str(damage), is_damaged=True)


def _recorded(job: Job, attempts: list[AttemptFolder]) -> JobStatus:
    if not attempts or attempts[-1].number < job.first_attempt:
        return JobStatus(job, State.PENDING, attempts)
    verdict, attempt = attempts[-1].verdict(), attempts[-1].read()
    if verdict and not verdict.again:
        return JobStatus(job, verdict.state, attempts, attempt, verdict)
    return JobStatus(job, State.RUNNING if attempt and not verdict else State.PENDING, attempts, attempt)


def _checked(run: RunFolder, status: JobStatus, queue: dict[str, scheduler.Entry]) -> JobStatus:
    if status.slurm_id:
        entry = queue[status.slurm_id]
        if entry.ended:
            return bury(run, status.job, _slurm_obituary(run, status, entry))
        waits = entry.state not in ("RUNNING", "COMPLETING")
        state = State.PENDING if entry.state == "PENDING" else status.state
        return replace(status, state=state, reason=(entry.reason or entry.state.lower()) if waits else "")
    owner = status.job.owner.alive() if status.job.owner else False
    if status.attempt is None:
        if owner is not False:
            return status
        return bury(run, status.job, Verdict(State.CANCELLED, note=f"its launcher ended before it started{_full(run)}"))
    supervisor = status.attempt.supervisor.alive()
    if supervisor is None:
        supervisor = time.time() - status.attempts[-1].record.stat().st_mtime < _SILENT_S
    if supervisor or owner:  # a live queue clears up after a dead supervisor, and then says so
        return status
    return bury(run, status.job, lost(run, "it left no record: it was killed, or its machine or disk failed"))


def _slurm_obituary(run: RunFolder, status: JobStatus, entry: scheduler.Entry) -> Verdict:
    name = f"Slurm job {status.slurm_id}"
    if entry.state == "CANCELLED" or (not entry.state and status.state is State.PENDING):
        return Verdict(State.CANCELLED, note=f"{name} was cancelled")
    if entry.state == "PREEMPTED":
        return Verdict(State.STOPPED, note=f"{name} was preempted, and not requeued")
    if not entry.state:
        return lost(run, f"{name} has ended without a record, and Slurm no longer knows why")
    kind, fix = {
        "TIMEOUT": ("timeout", "Raise hydra.launcher.timeout_min."),
        "OUT_OF_MEMORY": ("scheduler", "Raise hydra.launcher.mem_gb."),
        "NODE_FAIL": ("scheduler", "A node went down. `resume` starts the job again."),
    }.get(entry.state, ("scheduler", ""))
    said = scheduler.batch_log(run.path / status.job.settings["submitit_folder"], str(status.slurm_id))
    if not said and not status.attempt:
        fix = fix or "It wrote nothing: do the compute nodes see the run folder?"
    return Verdict(State.FAILED, 0, Failure(None, kind, f"{name} ended as {entry.state}"), f"{said}\n{fix}".strip())
