"""Runs as the batch script of a packed allocation: the queue, which takes its jobs from the pool."""

import contextlib
import math
import os
import signal
import sys
from dataclasses import replace

from orchestrate.backends import preload
from orchestrate.backends.local.queue import Entry, ProcessTable, Queue, Started, lost_supervisor
from orchestrate.backends.local.sizing import Needs
from orchestrate.backends.protocol import WarmStart
from orchestrate.backends.slurm import nodes, scheduler, stops
from orchestrate.backends.slurm.packing import members, room
from orchestrate.backends.slurm.packing.allocation import PackedAllocation, Slot
from orchestrate.backends.slurm.packing.recovery import Recovery
from orchestrate.backends.slurm.pool import DONE, Pool
from orchestrate.job.supervisor import supervisor
from orchestrate.runs import ledger, locks, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job, Stop
from orchestrate.util import gpus, processes, system
from orchestrate.util.clock import REAL_TIME, Clock

_PAUSE_S = 0.5
_READ_ALL_S, _JOBS_READ_PER_S = 10, 20  # A busy allocation looks for interrupted jobs only so often.
_ASK_LIMIT_S = 60
_ROUNDING_S = 1  # Slurm gives its times in whole seconds.
_EARLY_SHARE = 0.1  # A job that begins within this share of the allocation has had as good as all of it.
_LINGER_S = 60  # While a search may choose another trial, an allocation stays for this long without a job.
TRUE_OF_EACH_JOB = ("SLURMD_NODENAME", "SLURM_TMPDIR")


def main(run: str, name: str, slots: str, *_submitits_arguments: str) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, system.WARNINGS)  # One would end us while we import.
    pool = Pool(RunFolder(run), name)
    id = os.environ["SLURM_JOB_ID"]
    pool.enrol(id, int(slots))
    job = room.with_slots(pool.example(), int(slots))
    if problem := unnamed_gpus(room.allocation_for(job).size.most_gpus):
        return _refuse(problem)
    preload.preload(None if job.settings.python else WarmStart.of(pool.run, job))
    preload.prepare_for(len(pool.unbegun()))
    queue = PoolQueue(pool, id, int(slots), processes)
    if not queue.has_time():
        return _refuse(
            "The allocation had too little time left for a job. Raise hydra.launcher.pack_timeout_min, "
            "or lower .timeout_min or .signal_delay_s."
        )
    pool.note_serving(id, True)
    queue.serve(*system.WARNINGS)
    queue.leave()
    if queue.problem:
        pool.note_serving(id, False)
        return _refuse(queue.problem)
    return 0


def unnamed_gpus(count: int) -> str | None:
    """Say so if we cannot tell which of this node's GPUs are the allocation's."""
    if len(gpus.named(os.environ) or []) >= count or (shown := len(gpus.available())) == count:
        return None
    return (
        f"The allocation has {count} GPU(s), but Slurm has not said which, and the node shows {shown}. "
        "Export CUDA_VISIBLE_DEVICES in hydra.launcher.setup, or ask the administrator."
    )


def _refuse(reason: str) -> int:
    """The allocation fails, and is not requeued. If no other is left, its jobs fail with these words."""
    print(reason, file=sys.stderr)
    return 1


class PoolQueue(Queue):
    def __init__(self, pool: Pool, id: str, slots: int, table: ProcessTable, clock: Clock = REAL_TIME) -> None:
        super().__init__(math.inf, table)  # Slurm has counted the cores.
        self._pool = pool
        self._id = id
        self._clock = clock
        self._run = pool.run
        self._job = job = room.with_slots(pool.example(), slots)
        self._allocation = room.allocation_for(job)
        self._recovery = Recovery(pool, id, self._allocation, clock)
        self._needs = Needs(job.size.most_gpus, job.settings.jobs_per_gpu, 0, slots)
        self._slots: dict[int, Slot] = {}  # The keys here and below are the numbers of jobs.
        self._warned: set[int] = set()
        self._interrupted: dict[int, int] = {}  # Jobs that were last seen waiting for their next attempt.
        self._began = self._last_end = clock.now()
        self._has_ended = False
        self._running_in_all = 0
        self._read_all_at = self._ask_limit_at = -math.inf
        self._ends_at = clock.now() + scheduler.minutes_of(self._allocation) * 60
        self._time_limit: str | None = None
        self._bad_before = set(pool.run.bad_nodes())
        self._has_bad_gpu = self._is_requeued_early = False
        self.problem = ""  # For this reason the allocation gives up.
        self._ask_limit()

    def has_time(self) -> bool:
        """Return whether a job may begin. One without a limit of its own must not be warned as soon as it has."""
        needed = room.job_limit_s(self._job) or 2 * scheduler.warning_s(self._allocation)
        return self._clock.now() + needed <= self._ends_at

    def leave(self) -> None:
        """An allocation that was requeued before its jobs had ended may have none to come back for."""
        if not self._is_requeued_early:
            return
        work = self._pool.work()  # A job that is still ours on record has lost its supervisor, and must resume.
        if not (work.waiting or self._id in map(members.holder, work.running)):
            with contextlib.suppress(scheduler.Unreachable):
                self._pool.note_end(self._id, DONE)
                scheduler.cancel([self._id], scheduler.HERE)

    def _requeue(self) -> None:
        stops.requeue(self._id)
        nodes.update_pending(self._pool.run, [self._job.with_handle(self._id)])

    @property
    def _warned_at(self) -> float:
        return self._ends_at - scheduler.warning_s(self._allocation)

    def _may_get_more(self) -> bool:
        return not self._has_ended

    def _wait(self, signals: processes.Signals) -> set[int]:
        return signals.wait(_PAUSE_S)[0]

    def _heed(self, received: set[int]) -> None:
        was_stopping = self._is_stopping
        super()._heed(received)
        if self._is_stopping and not was_stopping and stops.is_past_limit(stops.describe(self._id)[0]):
            self._requeue()  # Slurm may kill us before the jobs have ended.
            self._is_requeued_early = True
        if signal.SIGUSR2 in received and self._ask_limit():
            received = received - {signal.SIGUSR2}  # The clock will pass it on at the right time.
        for pid, started in self._running.items():
            for signum in received.intersection(system.WARNINGS):
                self._table.send(pid, signum)
            if started.job.number not in self._warned and self._is_due_a_warning(self._slots[started.job.number]):
                self._warned.add(started.job.number)
                self._table.send(pid, signal.SIGUSR2)

    def _is_due_a_warning(self, slot: Slot) -> bool:
        """The allocation's limit does not concern a job whose own limit comes first."""
        if slot.job_ends_at <= self._ends_at + _ROUNDING_S:
            return self._clock.now() >= slot.job_warned_at
        return self._clock.now() >= min(slot.job_warned_at, self._warned_at)

    def _ask_limit(self) -> bool:
        """The limit may be changed at any time. Return whether a warning from Slurm would now be about it."""
        fields, left = stops.describe(self._id)
        self._ask_limit_at = self._clock.now() + _ASK_LIMIT_S
        if left is not None:
            self._ends_at = self._clock.now() + left
            self._time_limit = fields.get("TimeLimit")
        return stops.true_reason(Stop.TIMEOUT, fields, left, scheduler.warning_s(self._allocation)) is Stop.TIMEOUT

    def _refresh_pending(self) -> None:
        self._pending.clear()
        if self._clock.now() >= self._ask_limit_at:
            self._ask_limit()
        free = self._needs.parallelism - len(self._running)
        waiting = self._pool.unbegun() | self._interrupted if free else {}
        if self._clock.now() >= self._read_all_at + self._reading_pause(has_idle_slots=len(waiting) < free):
            work = self._recovery.work(self._slots)
            self._read_all_at = self._clock.now()
            self._interrupted = {number: work.waiting[number] for number in work.waiting.keys() - self._pool.unbegun()}
            waiting = work.waiting
            self._running_in_all = len(work.running)
        numbers = sorted(waiting.keys() - self._slots.keys())  # Our own may not have begun on record yet.
        if numbers and free and self._may_take():
            self._pending[self._needs] += [Entry(self._pool.run, number, waiting[number]) for number in numbers[:free]]
        elif not self._running:
            self._end_unless_needed()

    def _reading_pause(self, has_idle_slots: bool) -> float:
        """Return how long to wait between two readings of all running jobs, which the file server has to bear."""
        if not has_idle_slots:
            return _READ_ALL_S
        return max(self._running_in_all / _JOBS_READ_PER_S, min(_READ_ALL_S, (self._clock.now() - self._last_end) / 4))

    def _may_take(self) -> bool:
        """A GPU that has failed would fail every job that is left, one after another."""
        is_on_bad_node = os.environ.get("SLURMD_NODENAME") in set(self._pool.run.bad_nodes()) - self._bad_before
        return self.has_time() and not (is_on_bad_node or self._has_bad_gpu)

    def _end_unless_needed(self) -> None:
        may_grow = locks.holder(self._pool.run, locks.Role.SWEEP)
        if may_grow and self._may_take() and self._clock.now() < self._last_end + _LINGER_S:
            return
        self._pool.note_end(self._id, DONE)  # Whoever adds a job after our last look will see this.
        work = self._recovery.work(self._slots, is_last=True)
        if work.waiting:
            self._pool.enrol(self._id, self._needs.parallelism)
            if self._may_take():
                self._read_all_at = -math.inf
                return
            if self._has_bad_gpu and os.environ.get("SLURMD_NODENAME") not in self._pool.run.bad_nodes():
                self.problem = "A GPU of this allocation has failed, and there is no other node to move to."
            else:
                self._requeue()
        self._has_ended = True

    def _admit(self, run: RunFolder, job: Job) -> Job:
        self._interrupted.pop(job.number, None)
        limit = room.job_limit_s(job) or math.inf
        now = self._clock.now()
        # The job is warned as long before its limit as an unpacked one, whose limit is in whole minutes.
        warning = scheduler.warning_s(job) * min(1, limit / (scheduler.minutes_of(job) * 60))
        length = self._ends_at - self._began
        self._slots[job.number] = Slot(
            allocation=self._id,
            cpus=self._free_cpus(),
            is_first=now - self._began < _EARLY_SHARE * length,
            job_warned_at=now + limit - warning,
            job_ends_at=now + limit,
            allocation_warned_at=self._warned_at,
            allocation_s=length,
            time_limit=self._time_limit,
        )
        # Slurm may have given the allocation more cores than it asked for, and may have chosen its partition.
        share = max(1, int(os.environ.get("SLURM_CPUS_ON_NODE", 1)) // self._allocation.size.ranks)
        size = replace(job.size, cores_per_task=job.size.cores_per_task or share)
        return replace(job, size=size, settings=replace(job.settings, partition=scheduler.partition_of(job)))

    def _free_cpus(self) -> list[int]:
        cpus = sorted(os.sched_getaffinity(0))
        if str(len(cpus)) != os.environ.get("SLURM_CPUS_ON_NODE"):  # Other allocations may be on the same ones.
            return []
        taken = {cpu for slot in self._slots.values() for cpu in slot.cpus}
        return [cpu for cpu in cpus if cpu not in taken][: len(cpus) // room.slots(self._job)]

    def _environment(self) -> dict[str, str]:
        """Neighbours would take the allocation's id for their own, and might then share a folder or a tracker run."""
        return super()._environment() | {name: os.environ[name] for name in TRUE_OF_EACH_JOB if name in os.environ}

    def _supervise(self, run: RunFolder, job: Job) -> None:
        supervisor.supervise(run, job, PackedAllocation(run, job, self._slots[job.number]))

    def _note_end(self, started: Started, code: int) -> None:
        """Another allocation may have taken the job first, or since."""
        run = started.run
        number = started.job.number
        del self._slots[number]
        self._warned.discard(number)
        self._last_end = self._clock.now()
        found = status.read_all(run, [number])[number]
        if found.attempt and found.attempt.handle == self._id and (verdict := found.attempts[-1].own_verdict()):
            self._has_bad_gpu |= bool(verdict.blames_host and verdict.failure and verdict.failure.kind != "lost")
        if found.verdict or found.job.first_attempt != started.job.first_attempt or self._is_stopping:
            return  # If Slurm has killed the supervisor, the next allocation finds the job lost, and resumes it.
        if members.holder(found) == self._id or (code and not found.is_running):
            ledger.end(run, found, lost_supervisor(run, code))
        elif not found.is_running:
            self._interrupted[number] = found.job.first_attempt
