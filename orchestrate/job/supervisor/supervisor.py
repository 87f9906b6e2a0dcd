"""The supervisor: one process for each job. It runs attempts, and decides on restarts and requeues."""

import contextlib
import os
import time
from dataclasses import replace

from orchestrate.job.supervisor.allocation import Allocation
from orchestrate.job.supervisor.attempt import SIGNALS, RunningAttempt
from orchestrate.job.supervisor.children import Children
from orchestrate.runs import files, ledger, metrics, parentage, status, upgrade
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Failure, Job, State, Stop, Verdict
from orchestrate.runs.verdicts import lost
from orchestrate.util import file_descriptors, processes, system


def job_for_allocation(run: RunFolder, number: int, first_attempt: int, id: str) -> Job:
    """Return the submission that a scheduler's allocation `id` is to run, or raise Superseded.

    An observer may have given the job up too early, as when its submitter was killed before it had noted the id.
    """
    found = status.read_all(run, [number])[number]
    job = run.job(number) if found.is_damaged else found.job
    if job.first_attempt > first_attempt and job.handle != id:
        raise ledger.Superseded
    if job.first_attempt < first_attempt:  # This node still sees an earlier record.
        return replace(job, first_attempt=first_attempt)
    if run.is_cancelled(job):
        ledger.end_own(run, job, status.CANCELLED)
        raise ledger.Superseded
    if found.verdict and found.verdict != found.attempts[-1].own_verdict():
        return ledger.take_back(run, found, id)
    return job


def supervise(run: RunFolder, job: Job, allocation: Allocation) -> Verdict | None:
    """Run attempts until one needs no restart. Return None if the submission has ended or been superseded."""
    signals = processes.Signals(*SIGNALS)
    system.adopt_orphans()
    anchor = os.open(run.path, os.O_RDONLY)
    while not run.is_gone():
        earlier = run.attempts_of(job)
        try:
            folder = ledger.next_attempt(run, job, earlier, allocation.job_id)
            attempt = RunningAttempt(run, job, folder, allocation, signals, earlier, Children())
        except ledger.Superseded:
            return None
        found, stop, requeue = attempt.run(), attempt.stop, False
        if run.is_gone():
            return _conclude_elsewhere(anchor, run, folder)
        is_lost = found.failure and found.failure.kind == "lost"
        if not stop and (attempt.has_obeyed_scheduler or (is_lost and allocation.is_being_ended())):
            stop, found = Stop.TERMINATE, attempt.judge(Stop.TERMINATE)
        if stop and found.stop and stop is not Stop.PRUNE:
            if run.is_cancelled(job):
                stop = Stop.CANCEL
            else:
                stop, requeue = allocation.classify_stop(stop, has_saved=found.state is State.STOPPED)
            found = attempt.judge(stop)
        if stop is Stop.TERMINATE and (failed_start := attempt.failed_start()) and not allocation.is_being_ended():
            stop, found = None, failed_start
        restart = found.state is State.FAILED and not stop and _crashes(job, earlier) < job.settings.max_restarts
        if found.blames_host and not stop and found.failure and found.failure.host:
            must_move, note = allocation.exclude(found.failure.host)
            found = replace(found, note=f"{found.note} {note}".strip())
            if must_move and restart:
                restart, requeue = False, True
        if found.state is State.COMPLETED and job.reads_parent and (problem := parentage.replacement(job)):
            found = replace(found, state=State.FAILED, result=None, failure=Failure(None, "lost", problem))
        found = replace(found, time=time.time(), again=restart or requeue)
        with contextlib.suppress(OSError):
            metrics.save_summary(run.metrics(job.number))
        files.try_write(folder.verdict_record, found)
        if requeue:
            allocation.requeue()
        if not restart:
            upgrade.remove_data_links(run, status.is_finished)
            return found
    return None


def _crashes(job: Job, earlier: list[AttemptFolder]) -> int:
    verdicts = [each.verdict() for each in earlier if each.number >= job.first_attempt]
    return sum(1 for verdict in verdicts if verdict and verdict.failure and not verdict.stop)


def _conclude_elsewhere(anchor: int, run: RunFolder, folder: AttemptFolder) -> Verdict:
    """Leave the verdict in a run folder that has been moved, if it is still on this disk."""
    verdict = lost(f"the run folder was moved away from {run.path}; what the job has saved since is still there")
    moved = RunFolder(file_descriptors.path_of(anchor))
    if not moved.is_gone() and moved.created == run.created:  # A folder that was emptied may hold a new run.
        files.try_write(moved.attempt(folder.job, folder.number).verdict_record, replace(verdict, time=time.time()))
    return verdict
