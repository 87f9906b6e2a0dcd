"""Runs in an allocation's queue: puts back the jobs whose allocation has died, and withdraws spare allocations."""

import contextlib
import math
from collections.abc import Collection
from dataclasses import replace

from orchestrate.backends.slurm import ends, nodes, scheduler
from orchestrate.backends.slurm.packing import members
from orchestrate.backends.slurm.pool import Pool, Work
from orchestrate.runs import ledger, locks, status
from orchestrate.runs.records import Failure, Job, State, Stop, Verdict
from orchestrate.runs.status import JobStatus
from orchestrate.util.clock import Clock

_ASK_SLURM_S = 10
_MISSED_BEATS_S = 30
_LOST = Verdict(State.STOPPED, note="Its allocation was lost.", stop=Stop.EVICT, again=True)
_MOST_LOSSES = 10
_LOST_TOO_OFTEN = Verdict(
    State.FAILED,
    failure=Failure(None, "lost", f"it was lost with its allocation {_MOST_LOSSES} times in a row"),
    detail="It may bring its node down, or save for longer than Slurm waits after SIGTERM. `resume` starts it again.",
)


class Recovery:
    def __init__(self, pool: Pool, id: str, allocation: Job, clock: Clock) -> None:
        self._pool = pool
        self._id = id
        self._allocation = allocation
        self._clock = clock
        self._ask_slurm_at = -math.inf

    def work(self, own: Collection[int], is_last: bool = False) -> Work:
        """Return the pool's jobs, with those that were lost as waiting. This allocation now runs those in `own`."""
        work = self._pool.work()
        others = [each for each in work.running if each.job.number not in own]
        lost = [each for each in others if members.holder(each) == self._id]  # Jobs from before a requeue.
        if is_last or self._clock.now() >= self._ask_slurm_at:
            with contextlib.suppress(scheduler.Unreachable):
                lost += self._ask_slurm(work, others, is_last)
        if not lost:
            return work
        self._clock.sleep(ends.LATE_RECORD_S)
        for found in lost:
            host = nodes.lost_in(found.attempts[-1])
            note = nodes.exclude(self._pool.run, self._allocation, host)[1] if host else ""
            verdict = _LOST_TOO_OFTEN if _is_lost_every_time(found) else _LOST
            ledger.end(self._pool.run, found, replace(verdict, note=f"{verdict.note} {note}".strip()))
        return self._pool.work()

    def _ask_slurm(self, work: Work, others: list[JobStatus], is_last: bool) -> list[JobStatus]:
        """Ask only where the records give a reason. Return the jobs that other allocations have lost."""
        peers = [member for member in self._pool.members() if member.id != self._id]
        silent = [each for each in others if status.silent_s(each) > _MISSED_BEATS_S]
        has_spare = bool(members.spare(peers, work)) and not locks.holder(self._pool.run, locks.Role.SWEEP)
        if not (silent or has_spare or (is_last and others)):
            return []
        self._ask_slurm_at = self._clock.now() + _ASK_SLURM_S
        ids = {self._id, *(member.id for member in peers if not member.end), *map(members.holder, others)}
        place = scheduler.Place(user=self._allocation.user)
        entries = members.with_known_ends(scheduler.states([id for id in ids if id], place), peers)
        if has_spare:
            members.withdraw_spare(self._pool, work, entries, place)
        return [each for each in others if self._is_lost(each, entries)]

    def _is_lost(self, found: JobStatus, entries: dict[str, scheduler.Entry]) -> bool:
        """A Slurm that lists this allocation and not its sibling has forgotten that one, which so has ended."""
        entry = entries.get(str(members.holder(found)), scheduler.Entry())
        is_forgotten = entries[self._id].state and not entry.state and status.silent_s(found) > status.SILENT_S
        return bool(members.has_let_go(entry) or is_forgotten)


def _is_lost_every_time(found: JobStatus) -> bool:
    latest = [each for each in found.attempts if each.number >= found.job.first_attempt][-_MOST_LOSSES:]
    return len(latest) == _MOST_LOSSES and not any(each.own_verdict() for each in latest)
