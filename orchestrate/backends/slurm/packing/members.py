"""What Slurm says of a pool's allocations, and what follows from that for them and for the pool's jobs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from orchestrate.backends.slurm import ends, reasons, scheduler
from orchestrate.backends.slurm.pool import DONE, Member, Pool, Work
from orchestrate.backends.slurm.scheduler import Entry
from orchestrate.runs import heartbeats, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State
from orchestrate.runs.status import JobStatus


def holder(found: JobStatus) -> str | None:
    """Return the allocation that runs the job, as far as its records say."""
    return found.attempt.handle if found.is_running and found.attempt else None


def with_known_ends(entries: Mapping[str, Entry], members: Sequence[Member]) -> dict[str, Entry]:
    """Add the ends on record for those that Slurm has forgotten, as it soon does without accounting."""
    forgotten = [member for member in members if member.end and entries.get(member.id) == Entry()]
    return {**entries, **{each.id: Entry("COMPLETED" if each.end == DONE else each.end) for each in forgotten}}


def has_let_go(entry: Entry) -> bool:
    """Return whether nothing runs any more that the allocation had begun before we asked."""
    return entry.ended or entry.state == "PENDING"


def checked(run: RunFolder, found: JobStatus, members: Sequence[Member], entries: Mapping[str, Entry]) -> JobStatus:
    """Return the true status of a live packed job. It has ended only if all allocations of its pool have."""
    if id := holder(found):
        if not entries[id].state:
            return status.unseen(found, f"Slurm does not list job {id} here")
        if not has_let_go(entries[id]):
            return found
    waiting = replace(found, state=State.PENDING)
    live = [entries[member.id] for member in members if entries[member.id].state and not entries[member.id].ended]
    if any(entry.state == "RUNNING" for entry in live):
        return replace(waiting, reason="waiting for a slot in an allocation that runs")
    if live:
        return replace(waiting, reason=reasons.of(waiting, live[0]))
    if found.job.owner and heartbeats.is_alive(run, found.job.owner):
        return replace(waiting, reason="it has yet to be submitted")
    if unlisted := [member.id for member in members if not entries[member.id].state]:
        return status.unseen(found, f"Slurm does not list job {unlisted[0]} here")
    if failed := [member for member in members if member.end != DONE]:
        to_blame = next((member for member in members if member.id == id), failed[-1])
        return status.ended(found, ends.of_packed_job(run, found, to_blame, entries[to_blame.id]))
    return status.ended(found, status.NEVER_SUBMITTED)


def spare(members: Sequence[Member], work: Work) -> list[str]:
    """Return the allocations that run no job, beyond the oldest few that the waiting jobs can fill."""
    busy = set(map(holder, work.running))
    idle = [member for member in members if not (member.end or member.id in busy)]
    needed = math.ceil(len(work.waiting) / max((member.slots for member in idle), default=1))
    return [member.id for member in idle[needed:]]


def withdraw_spare(pool: Pool, work: Work, entries: Mapping[str, Entry], place: scheduler.Place) -> None:
    """Cancel the allocations that would start only to find nothing to do. `entries` is newer than `work`."""
    members = [member for member in pool.members() if member.id in entries]
    for member in members:
        if entries[member.id].ended and not member.end:
            pool.note_end(member.id, entries[member.id].state)
    lost = [each for each in work.running if entries.get(str(holder(each)), Entry()).state != "RUNNING"]
    work = Work(work.waiting | {each.job.number: each.job.first_attempt for each in lost}, [])
    if ids := spare([member for member in members if entries[member.id].state == "PENDING"], work):
        scheduler.cancel(ids, place, "--state=PENDING")
        for id in ids:
            pool.note_end(id, DONE)
