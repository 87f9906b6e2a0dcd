"""The local backend, as the command sees it."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrate.backends.local import leases
from orchestrate.backends.local.queue_handle import QueueHandle
from orchestrate.backends.local.sizing import Machine, at_once, fit
from orchestrate.backends.protocol import Backend, Sizing, Submission, WarmStart
from orchestrate.runs import files, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job, Size, State, Verdict
from orchestrate.runs.settings import Settings
from orchestrate.runs.status import JobStatus
from orchestrate.util import gpus, processes, system

if TYPE_CHECKING:
    from orchestrate.backends.submitit_job import QueuedJob


class LocalBackend(Backend):
    name = "local"
    runs_on_this_machine = True
    longest_pause_s = 0

    def __init__(self) -> None:
        self._queue: QueueHandle | None = None

    def prepare(self, likely: WarmStart | None) -> None:
        """The queue has torch to import, which it does while Hydra composes."""
        self._queue = self._queue or QueueHandle(likely)

    def note_opening(self) -> None:
        if self._queue:
            self._queue.known_variables = dict(os.environ)

    @property
    def queue(self) -> QueueHandle:
        """Return the latest. A search gets a new one if its queue is killed."""
        assert self._queue
        return self._queue

    @functools.cached_property
    def _machine(self) -> Machine:
        found = gpus.available()
        count = len(found)
        has_slices = any(gpu.id.startswith("MIG-") for gpu in found)
        foreign = len(leases.acquire(count + 1, 1).foreign) if count else 0
        return Machine(system.cores(), count, count - foreign, has_slices)

    def size(self, settings: Settings, sizing: Sizing) -> tuple[Size, str | None]:
        size, note = fit(settings, self._machine, sizing)
        if size.gpus_per_node > 1 and self._machine.has_slices:
            note = "warning: NCCL cannot join MIG slices, and a process uses only one. If the job fails, use -n 1"
        return size, note

    def why_no_gpu(self) -> str:
        if gpus.named_by_user():
            return f"{' and '.join(name for name in gpus.VARIABLES if name in os.environ)} in this shell allow none"
        return "the GPU driver shows none. Is it loaded, and does this container have the GPUs? `doctor -l` checks"

    def check(self, run: RunFolder, jobs: list[Job]) -> None:
        """Any job that has been given a size can run here."""

    def slots(self, job: Job) -> int:
        return at_once(job.settings, self._machine, job.size.tasks_per_node, job.size.gpus_per_node)

    def starts_at_once(self, job: Job) -> bool:
        if not job.size.most_gpus:
            return True
        lease = leases.acquire(job.size.most_gpus, 1)
        lease.close()
        return len(lease.gpus) == job.size.most_gpus

    def own(self, run: RunFolder, jobs: list[Job], package: Path) -> list[Job]:
        eager = (job for job in jobs if job.settings.warm_start and not job.settings.wrapper)
        wanted = WarmStart.of(run, next(eager, jobs[0]))
        if not (self._queue and self._queue.suits(wanted)):
            if self._queue:
                self._queue.close()
            self._queue = QueueHandle(wanted)
        return [replace(job, owner=self._queue.id) for job in jobs]

    def submit(self, run: RunFolder, jobs: list[Job], package: Path) -> Submission:
        from orchestrate.backends.local.executor import QueueExecutor  # Importing submitit would slow `status` down.

        return _Queued(run, jobs, self, QueueExecutor(run, self.queue, package).submit_jobs(jobs))

    def state(self, run: RunFolder, live: Sequence[JobStatus]) -> list[JobStatus]:
        return [_checked(run, each) for each in live]

    def cancel(self, run: RunFolder, live: Sequence[JobStatus]) -> None:
        """The queue finds the request in the run folder."""

    def reports_own_end(self, job: Job) -> bool:
        return bool(job.owner and job.owner.alive())


def _checked(run: RunFolder, found: JobStatus) -> JobStatus:
    queue_lives = found.job.owner.alive() if found.job.owner else False
    if found.attempt is None:
        if queue_lives is not False:
            return found
        note = f"its launcher ended before it started{status.full_disk_clause(run)}"
        return status.ended(found, Verdict(State.CANCELLED, note=note))
    supervisor_lives = found.attempt.supervisor.alive()
    if supervisor_lives is None:
        return status.unseen(found, f"its process on {found.attempt.supervisor.host} cannot be seen from here")
    if supervisor_lives or queue_lives:  # A live queue clears up after a dead supervisor, and then says so.
        return found
    verdict = status.lost(run, "it left no record: it was killed, or its machine or disk failed")
    return status.ended(found, verdict)


class _Queued(Submission):
    ends_with_command = True

    def __init__(self, run: RunFolder, jobs: list[Job], backend: LocalBackend, handles: "list[QueuedJob]") -> None:
        super().__init__(jobs, handles=handles)
        self._run = run
        self._backend = backend
        self._freeze_watch = processes.FreezeWatch()

    def signal(self, signum: int) -> None:
        self._backend.queue.signal(signum)

    def detach(self) -> None:
        self._backend.queue.detach()

    def tend(self) -> None:
        if (process := self._backend.queue.process).poll() is None:
            self._freeze_watch.check([process.pid])

    def trouble(self) -> str | None:
        queue = self._backend.queue
        if (queue.process.poll() or 0) <= 0:
            return None
        return (
            "the process that starts this run's jobs "
            f"failed:\n{queue.early_output() or files.tail(self._run.queue_log)}"
        )
