"""`hold`: a run whose only job is an allocation. Its batch script is the allocation's queue, and runs no program."""

import contextlib
import os
import time
from dataclasses import replace
from pathlib import Path

from submitit.core.utils import FailedJobError

from orchestrate.backends.held import messages
from orchestrate.backends.held.queue import HeldQueue
from orchestrate.backends.protocol import Submission
from orchestrate.backends.slurm import arrays, options, stops
from orchestrate.backends.slurm.backend import SlurmBackend
from orchestrate.backends.slurm.batch import BatchRun
from orchestrate.runs import files, ledger
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.holds import Holding
from orchestrate.runs.records import Attempt, Job, State, Verdict
from orchestrate.util import channels
from orchestrate.util.errors import Refused
from orchestrate.util.system import ProcessId

_HEARTBEAT_S = 10


class HoldBackend(SlurmBackend):
    """Runs in the command. Once it is submitted, a hold is a Slurm job like any other."""

    def check(self, run: RunFolder, jobs: list[Job]) -> None:
        if len(jobs) > 1:
            raise Refused("`hold` gets one allocation, so each setting takes one value.")
        if not jobs[0].settings.idle_min:
            raise Refused("hydra.launcher.idle_min is 0, so the allocation would be given back at once. Raise it.")
        super().check(run, [_as_hold(jobs[0])])

    def own(self, run: RunFolder, jobs: list[Job], package: Path) -> list[Job]:
        return super().own(run, [_as_hold(jobs[0])], package)

    def submit(self, run: RunFolder, jobs: list[Job], package: Path) -> Submission:
        try:
            jobs = arrays.submit_one(run, arrays.executor_for(run, jobs[0], package), jobs, _HoldRun)
        except FailedJobError as error:
            raise options.refusal(str(error)) from None
        return Submission(jobs, f"asked for as Slurm job {jobs[0].handle}")


def _as_hold(job: Job) -> Job:
    """If it were requeued, it would come back when nobody expects it, and stand idle."""
    extra = job.settings.additional_parameters | {"no-requeue": True}
    settings = replace(job.settings, additional_parameters=extra, pack=None, jobs_per_gpu=1, max_restarts=0)
    return replace(job, settings=settings, is_hold=True)


class _HoldRun(BatchRun):
    def serve(self, run: RunFolder, job: Job, id: str) -> None:
        """The attempt begins once launches can connect."""
        folder = ledger.next_attempt(run, job, run.attempts_of(job), id)
        listener = channels.listen(messages.socket_name(id))
        if listener is None:
            raise RuntimeError("another process has taken the name of this allocation's socket")
        queue = HeldQueue(id, listener, job.settings.idle_min, _Reporter(run, folder).report)
        ledger.begin(folder, Attempt(time.time(), id, job.dir, ProcessId.own(), 0, "", 0), has_growth=True)
        queue.serve()
        verdict = Verdict(State.COMPLETED, note=f"it was given back after {job.settings.idle_min:g} min without a job")
        if queue.was_signalled:
            verdict = _ended_by_slurm(run, job, stops.describe(id)[0])
        files.try_write(folder.verdict_record, replace(verdict, time=time.time()))


def _ended_by_slurm(run: RunFolder, job: Job, fields: dict[str, str]) -> Verdict:
    if stops.is_past_limit(fields):
        return Verdict(State.COMPLETED, note="it reached its time limit")
    if stops.is_preempted(fields) and not run.is_cancelled(job):
        return Verdict(State.STOPPED, note="Slurm preempted it")
    return Verdict(State.CANCELLED, note="it was given back")


class _Reporter:
    def __init__(self, run: RunFolder, folder: AttemptFolder) -> None:
        self._run = run
        self._folder = folder
        self._written: Holding | None = None
        self._beat_at = time.monotonic()

    def report(self, holding: Holding) -> bool:
        """Return False once the hold's folder is gone, as `list` and `cancel` can then no longer find it."""
        if holding != self._written:
            self._written = holding
            files.try_write(self._folder.holding, holding)
        if time.monotonic() >= self._beat_at + _HEARTBEAT_S:
            self._beat_at = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(self._folder.record)
            return not self._run.is_gone()
        return True
