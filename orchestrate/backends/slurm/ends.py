"""The verdict on a job whose allocation has ended without leaving one."""

from dataclasses import replace

from orchestrate.backends.slurm import batch_logs, nodes, scheduler
from orchestrate.backends.slurm.pool import Member
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Failure, State, Verdict
from orchestrate.runs.status import JobStatus

LATE_RECORD_S = 2  # A verdict that was written on another host may take this long to show.
NEVER_SUBMITTED = Verdict(State.CANCELLED, note="the process that was to submit it has ended. `resume` submits it")
_FAILURES = {
    "TIMEOUT": ("timeout", "Raise hydra.launcher.timeout_min."),
    "OUT_OF_MEMORY": ("scheduler", "Raise hydra.launcher.mem_gb."),
    "NODE_FAIL": ("scheduler", "A node went down. `resume` starts the job again."),
}
_NOT_REQUEUED = ("scheduler", "Slurm has not requeued the allocation. `resume` goes on in a new one.")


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
    said = batch_logs.last_words(run, found.job, member.id)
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
    said = batch_logs.last_words(run, found.job, id)
    if not (said or found.attempt or fix):
        fix = batch_logs.why_silent(run, found.job, id)
    is_at_hand = found.attempt and not scheduler.place_of(found.job).cluster  # We see only this cluster's nodes.
    host = nodes.lost_in(found.attempts[-1]) if entry.state == "NODE_FAIL" and is_at_hand else None
    failure = Failure(None, kind, f"{name} ended as {entry.state}", host)
    verdict = Verdict(State.FAILED, 0, failure, f"{said}\n{fix}".strip(), blames_host=host is not None)
    memory_note = "Slurm killed it for memory" if entry.state == "OUT_OF_MEMORY" else ""
    return replace(verdict, symptom=entry.state, memory_note=memory_note)
