"""The queue: it starts jobs as GPUs and cores come free, and forks a supervisor for each.

Where its jobs come from is a subclass's affair: from a command on this machine, or from a pool of packed jobs.
"""

import contextlib
import functools
import gc
import os
import signal
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from orchestrate.backends import failure_limit
from orchestrate.backends.local import leases
from orchestrate.backends.local.sizing import Needs
from orchestrate.job.guard import guard
from orchestrate.job.patches import submitit_hooks
from orchestrate.job.supervisor.allocation import KILL_NOW, Allocation, guard_command
from orchestrate.runs import ledger, status, upgrade
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job, Verdict
from orchestrate.util import environment, gpus, processes, system
from orchestrate.util.errors import Refused
from orchestrate.util.words import how_ended

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, KILL_NOW)


class ProcessTable(Protocol):
    """The queue acts on processes only through this. Outside tests, it is the module `processes`."""

    def fork(self, main: Callable[[], int | None], on_parent_death: int | None) -> int: ...

    def send(self, pid: int, signum: int) -> None: ...

    def reap(self) -> dict[int, int]: ...

    def end_descendants(self, spare: Collection[int]) -> None: ...


class Entry(NamedTuple):
    """A submission that waits. Its record is read only when it starts, as every job inherits our memory."""

    run: RunFolder
    number: int
    first_attempt: int


@dataclass(frozen=True)
class Started:
    run: RunFolder
    job: Job
    cores: int
    gpus: list[str]


def lost_supervisor(run: RunFolder, code: int) -> Verdict:
    how = how_ended(code) if code < 0 else "could not write its records"
    return status.lost(run, f"the process that supervised it {how}")


class Queue(ABC):
    def __init__(self, cores: float, table: ProcessTable) -> None:
        self._cores = cores
        self._table = table
        self._pending: dict[Needs, deque[Entry]] = defaultdict(deque)
        self._running: dict[int, Started] = {}  # The keys are the supervisors' process ids.
        self._is_stopping = False
        self._run: RunFolder | None = None

    @abstractmethod
    def _may_get_more(self) -> bool:
        """Return whether jobs may still come that are not pending now."""

    @abstractmethod
    def _wait(self, signals: processes.Signals) -> set[int]:
        """Sleep until there may be something to do, and return the signals that have come."""

    @abstractmethod
    def _supervise(self, run: RunFolder, job: Job) -> None:
        """Runs in the new process, which sees only the job's own GPUs."""

    def _heed(self, received: set[int]) -> None:
        for signum in received.intersection(STOPS):
            self._stop(signum)

    def _refresh_pending(self) -> None:
        """Bring the pending jobs up to date, now that those which have ended have made room."""
        return

    def _note_wait(self, entry: Entry, needs: Needs, lease: leases.Lease) -> None:
        """Called for a job that waits for GPUs."""
        return

    def _admit(self, run: RunFolder, job: Job) -> Job:
        """Called just before the job's supervisor is forked. Return the job as it is to run."""
        return job

    def _note_end(self, started: Started, code: int) -> None:
        """The supervisor is gone. This does nothing to a job that has its verdict."""
        ledger.end_own(started.run, started.job, lost_supervisor(started.run, code))

    @property
    def is_over(self) -> bool:
        has_jobs = bool(self._running) or any(self._pending.values())
        return not has_jobs and (self._is_stopping or not self._may_get_more())

    def serve(self, *more_signals: int) -> None:
        signals = processes.Signals(*STOPS, *more_signals)
        freeze_watch = processes.FreezeWatch()
        system.adopt_orphans()
        self.step(signals.wait(0)[0])
        while not self.is_over:
            self.step(self._wait(signals))
            freeze_watch.check(self._running)
        if self._run:
            upgrade.remove_data_links(self._run, status.is_finished)

    def step(self, received: set[int]) -> None:
        self._heed(received)
        if not self._is_stopping and self._run and self._run.is_gone():
            self._stop(signal.SIGTERM)
        self._reap()
        if not self._is_stopping:
            self._refresh_pending()
            self._start_what_fits()

    def _stop(self, signum: int) -> None:
        self._is_stopping = True
        for pid in self._running:
            self._table.send(pid, signum)
            self._table.send(pid, signal.SIGCONT)
        self._pending.clear()

    def _reap(self) -> None:
        for pid, code in self._table.reap().items():
            if started := self._running.pop(pid, None):
                if code:
                    self._table.end_descendants(spare=self._running)
                try:
                    self._note_end(started, code)
                    failure_limit.enforce(started.run, started.job)
                except (OSError, Refused):  # The disk is full, or the run folder is gone.
                    self._is_stopping = True  # Once we are gone, the console draws its own conclusion.
                    self._pending.clear()

    def _start_what_fits(self) -> None:
        """Start jobs in order, but do not let one that must wait hold up a smaller one."""
        blocked = set()
        while lines := [needs for needs, line in self._pending.items() if line and needs not in blocked]:
            needs = min(lines, key=lambda needs: self._pending[needs][0].number)
            if self._try_start(self._pending[needs][0], needs):
                self._pending[needs].popleft()
            else:
                blocked.add(needs)

    def _try_start(self, entry: Entry, needs: Needs) -> bool:
        """Return whether the entry has been dealt with."""
        used = sum(started.cores for started in self._running.values())
        if len(self._running) >= needs.parallelism or (needs.cores and used and used + needs.cores > self._cores):
            return False
        lease = leases.acquire(needs.gpus, needs.sharers) if needs.gpus else leases.Lease()
        if len(lease.gpus) < needs.gpus:
            self._note_wait(entry, needs, lease)
            return False
        job = self._read(entry)
        if job and (named := gpus.named(job.env)):  # The job's `env_set` will replace whatever GPUs we give it.
            lease.close()
            lease = leases.acquire_named(named, needs.sharers)
            if lease.leased:
                self._note_wait(entry, needs._replace(gpus=len(named)), lease)
                return False
        if job:
            started = Started(entry.run, self._admit(entry.run, job), needs.cores, [gpu.id for gpu in lease.gpus])
            self._running[self._table.fork(lambda: self._in_child(started), signal.SIGTERM)] = started
        lease.close()
        return True

    def _read(self, entry: Entry) -> Job | None:
        try:
            return entry.run.submitted(entry.number, entry.first_attempt)
        except (OSError, Refused) as problem:
            with contextlib.suppress(OSError):
                verdict = status.lost(entry.run, f"its record cannot be read ({problem})")
                ledger.end_unbegun(entry.run, entry.number, entry.first_attempt, verdict)
            return None

    def _in_child(self, started: Started) -> None:
        gc.freeze()  # Each rank collects garbage as it ends, and would walk the entries of the whole sweep.
        env = self._environment()
        gpus.show_only(env, started.gpus if started.job.size.most_gpus else [])
        os.environ.clear()
        os.environ.update(env)
        self._supervise(started.run, started.job)

    def _environment(self) -> dict[str, str]:
        return environment.without_stale(os.environ)


class LocalAllocation(Allocation):
    has_distant_console = starts_ranks_cold = sends_warnings = False
    starts_guards_itself = True

    def __init__(self, run: RunFolder, job: Job) -> None:
        self._run = run
        self._job = job
        self.job_id = str(os.getpid())
        if job.settings.timeout_min:
            self.time_limit_s = job.settings.timeout_min * 60

    def start(
        self, folder: AttemptFolder, in_child: Callable[[], None], variables: Mapping[str, str]
    ) -> dict[int, list[int]]:
        starters = [functools.partial(self._start_guard, folder, in_child, r) for r in range(self._job.size.ranks)]
        return {processes.fork(start, system.ORPHANED): [rank] for rank, start in enumerate(starters)}

    def _start_guard(self, folder: AttemptFolder, in_child: Callable[[], None], rank: int) -> int:
        in_child()
        os.setsid()  # A program that signals its process group then reaches only itself and its guard.
        os.environ.update(submitit_hooks.local_variables(self.job_id, self._job.size.ranks, rank))
        return self._become_guard(str(self._run.path), str(self._job.number), str(folder.number), str(rank))

    def _become_guard(self, *arguments: str) -> int:
        if self._job.settings.wrapper:  # Without a wrapper, `python` is a key for the cluster only.
            processes.become(guard_command(self._job.settings, *arguments), {**os.environ, **self._job.env})
        return guard.main(*arguments)
