"""Runs in the supervisor of a packed job. It starts its guards as a local one does, and is stopped by Slurm."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from orchestrate.backends.local.queue import LocalAllocation
from orchestrate.backends.slurm import nodes, scheduler, stops
from orchestrate.backends.slurm.packing import room
from orchestrate.job.guard import guard
from orchestrate.job.messages import REMOTE
from orchestrate.job.supervisor.allocation import guard_command, may_time_out_again
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job, Stop
from orchestrate.util import processes

# A job without a limit of its own stops after this many allocations' worth of time, as it may not really be saving.
_MOST_ALLOCATIONS = 20


@dataclass(frozen=True)
class Slot:
    """A job has this place in an allocation. The times are those of `time.monotonic`."""

    allocation: str
    cpus: list[int]  # The list is empty where Slurm does not confine the allocation to certain ones.
    is_first: bool  # The job began with the allocation, so no other would give it more time.
    job_warned_at: float
    job_ends_at: float
    allocation_warned_at: float
    allocation_s: float
    time_limit: str | None  # Slurm had this for the allocation when the job began.


class PackedAllocation(LocalAllocation):
    has_distant_console = sends_warnings = True

    def __init__(self, run: RunFolder, job: Job, slot: Slot) -> None:
        super().__init__(run, job)
        self._slot = slot
        self._queue = os.getppid()
        self.handle = slot.allocation
        self.job_id = f"{slot.allocation}-{job.number}"
        if slot.cpus:
            os.sched_setaffinity(0, slot.cpus)

    def start(
        self, folder: AttemptFolder, in_child: Callable[[], None], variables: Mapping[str, str]
    ) -> dict[int, list[int]]:
        self.time_limit_s = self._slot.job_ends_at - time.monotonic()  # As unpacked, restarts share the one limit.
        return super().start(folder, in_child, variables)

    def _become_guard(self, *arguments: str) -> int:
        settings = self._job.settings
        if settings.wrapper or settings.python:
            processes.become(guard_command(settings, *arguments, REMOTE), {**os.environ, **self._job.env})
        return guard.main(*arguments, REMOTE)

    def signals_every_process(self) -> bool:
        return scheduler.signals_every_process()

    def is_being_ended(self) -> bool:
        return stops.is_ending(self._slot.allocation)

    def classify_stop(self, stop: Stop, has_saved: bool) -> tuple[Stop, bool]:
        now = time.monotonic()
        if stop is Stop.TIMEOUT and now >= self._slot.job_warned_at:
            return stop, may_time_out_again(self._run, self._job)
        fields, left = stops.describe(self._slot.allocation)
        has_same_limit = fields.get("TimeLimit") in (None, self._slot.time_limit)
        if now >= self._slot.allocation_warned_at and has_same_limit and not room.job_limit_s(self._job):
            if self._seconds_run() > _MOST_ALLOCATIONS * self._slot.allocation_s:
                return Stop.TIMEOUT, False
            if self._slot.is_first and not has_saved:  # The job has run into the limit, as an unpacked one may.
                return Stop.TIMEOUT, may_time_out_again(self._run, self._job)
        elif (
            stop is not Stop.TIMEOUT
            and os.getppid() == self._queue
            and stops.true_reason(stop, fields, left, 0) is stop
        ):
            return stop, False  # The signal was not Slurm's, and was meant for this job.
        return Stop.EVICT, True

    def exclude(self, host: str) -> tuple[bool, str]:
        return nodes.exclude(self._run, room.allocation_for(self._job), host)

    def _seconds_run(self) -> float:
        own = [each for each in self._run.attempts_of(self._job) if each.number >= self._job.first_attempt]
        records = [(each.read(), each.own_verdict()) for each in own]
        return sum(verdict.time - attempt.started for attempt, verdict in records if attempt and verdict)
