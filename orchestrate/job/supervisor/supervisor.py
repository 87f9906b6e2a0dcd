"""The supervisor, one process for each job: runs attempts, and decides on restarts and requeues."""

import contextlib
import os
import time
from dataclasses import replace

from orchestrate.job.supervisor.allocation import Allocation
from orchestrate.job.supervisor.attempt import RunningAttempt
from orchestrate.job.supervisor.children import ProcessTable
from orchestrate.job.supervisor.ending import SIGNALS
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
    if job.first_attempt < first_attempt:  # An earlier record still shows on this node.
        return replace(job, first_attempt=first_attempt)
    if run.is_cancelled(job):
        ledger.end_own(run, job, status.CANCELLED)
        raise ledger.Superseded
    if found.verdict and found.verdict != found.attempts[-1].own_verdict():
        return ledger.take_back(run, found, id)
    return job


def supervise(run: RunFolder, job: Job, allocation: Allocation) -> Verdict | None:
    """Run attempts until one needs no restart. Return None if the submission has ended or been superseded."""
    table = ProcessTable()
    verdict = _run_attempts(run, job, allocation, table)
    table.close()
    return verdict


def _run_attempts(run: RunFolder, job: Job, allocation: Allocation, table: ProcessTable) -> Verdict | None:
    signals = processes.Signals(*SIGNALS)
    system.adopt_orphans()
    anchor = os.open(run.path, os.O_RDONLY)
    while not run.is_gone():
        earlier = run.attempts_of(job)
        try:
            folder = ledger.next_attempt(run, job, earlier, allocation.job_id)
            attempt = RunningAttempt(run, job, folder, allocation, signals, earlier, table)
        except ledger.Superseded:
            return None
        verdict = attempt.run()
        if run.is_gone():
            return _conclude_in_moved_run(anchor, run, folder)
        verdict, stop, requeue = _with_true_reason(verdict, attempt, run, job, allocation)
        restart = verdict.state is State.FAILED and not stop and _crashes(job, earlier) < job.settings.max_restarts
        if verdict.failure and verdict.failure.kind == "check":  # Another attempt would make the same mistake.
            restart = False
        if restart and (node := allocation.lost_node()):
            restart = False
            note = f"It cannot restart, as {node} no longer answers. `resume` starts it again."
            verdict = replace(verdict, note=f"{verdict.note} {note}".strip())
        if verdict.blames_host and not stop and verdict.failure and verdict.failure.host:
            must_move, note = allocation.exclude(verdict.failure.host)
            verdict = replace(verdict, note=f"{verdict.note} {note}".strip())
            if must_move and restart:
                restart = False
                requeue = True
        verdict = replace(_unless_parent_was_replaced(verdict, job), time=time.time(), again=restart or requeue)
        with contextlib.suppress(OSError):
            metrics.save_summary(run.metrics(job.number))
        files.try_write(folder.verdict_record, verdict)
        if requeue:
            allocation.requeue()
        if not restart:
            upgrade.remove_data_links(run, status.is_finished)
            return verdict
        attempt.repeat_stop_signals()
    return None


def _with_true_reason(
    verdict: Verdict, attempt: RunningAttempt, run: RunFolder, job: Job, allocation: Allocation
) -> tuple[Verdict, Stop | None, bool]:
    """Return the verdict, the reason for a stop, and whether to requeue. A signal alone does not say why it came."""
    stop = attempt.stop
    requeue = False
    is_lost = verdict.failure and verdict.failure.kind in ("lost", "service")
    if not stop and (attempt.has_obeyed_scheduler or (is_lost and allocation.is_being_ended())):
        stop = Stop.TERMINATE
        verdict = attempt.judge(stop)
    if stop and verdict.stop and stop is not Stop.PRUNE:
        if run.is_cancelled(job):
            stop = Stop.CANCEL
        else:
            stop, requeue = allocation.classify_stop(stop, has_saved=verdict.state is State.STOPPED)
        verdict = attempt.judge(stop)
    if stop is Stop.TERMINATE:
        failed_start = attempt.failed_start()
        if failed_start and not allocation.is_being_ended():
            return failed_start, None, requeue
    return verdict, stop, requeue


def _unless_parent_was_replaced(verdict: Verdict, job: Job) -> Verdict:
    if verdict.state is not State.COMPLETED or not job.reads_parent:
        return verdict
    problem = parentage.replacement(job)
    if not problem:
        return verdict
    return replace(verdict, state=State.FAILED, result=None, failure=Failure(None, "lost", problem))


def _crashes(job: Job, earlier: list[AttemptFolder]) -> int:
    verdicts = [each.verdict() for each in earlier if each.number >= job.first_attempt]
    return sum(1 for verdict in verdicts if verdict and verdict.failure and not verdict.stop)


def _conclude_in_moved_run(anchor: int, run: RunFolder, folder: AttemptFolder) -> Verdict:
    """Leave the verdict in a run folder that has been moved, if it is still on this disk."""
    verdict = lost(f"the run folder was moved away from {run.path}; what the job has saved since is still there")
    moved = RunFolder(file_descriptors.path_of(anchor))
    if not moved.is_gone() and moved.created == run.created:  # A folder that was emptied may hold a new run.
        files.try_write(moved.attempt(folder.job, folder.number).verdict_record, replace(verdict, time=time.time()))
    return verdict
