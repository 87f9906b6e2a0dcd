"""Finds the true state of a run's jobs, writes it down, and cancels them, through whichever backends they have."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from orchestrate import backends, optional
from orchestrate.backends import failure_limit
from orchestrate.runs import heartbeats, ledger, locks, status, upgrade
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State
from orchestrate.runs.status import JobStatus
from orchestrate.util.clock import Backoff
from orchestrate.util.errors import Refused
from orchestrate.util.system import ProcessId

_LEAVING_S = 10


def survey(run: RunFolder, numbers: Iterable[int] | None = None) -> list[JobStatus]:
    """Ask each backend once, about all those of its jobs that the records call live. This only reads."""
    if run.is_copy():
        return optional.remote.statuses(run, numbers)
    before = status.read_all(run, numbers)
    found = dict(before)
    for name, live in _live_by_backend(before.values()).items():
        found |= {each.job.number: each for each in backends.create(name).state(run, live)}
    # A process that has ended since we read the records may have written some more first.
    after = status.read_all(run, [number for number, each in found.items() if each.is_unrecorded])
    return list((found | {number: each for number, each in after.items() if each != before[number]}).values())


def reconcile(run: RunFolder, numbers: Iterable[int] | None = None) -> list[JobStatus]:
    """Survey the jobs, and record the end of those that have died. A subcommand that only reads never does this."""
    found = {each.job.number: each for each in survey(run, numbers)}
    written = []
    for number, each in found.items():
        if each.is_unrecorded and each.verdict:
            verdict = backends.create(each.job.backend).learn_from(run, each.job, each.verdict)
            with contextlib.suppress(OSError):  # The run is another user's, or the disk is full.
                ledger.end(run, each, verdict)
                written.append(number)
                failure_limit.enforce(run, each.job)
    found |= status.read_all(run, written)
    if all(each.verdict for each in found.values()):
        upgrade.remove_data_links(run, status.is_finished)
    return list(found.values())


def longest_pause_s(backend_names: Iterable[str]) -> float:
    """Return how seldom these backends may be asked about jobs."""
    return max((backends.create(name).longest_pause_s for name in set(backend_names)), default=0)


def may_grow(run: RunFolder) -> bool:
    """Return whether another command is choosing jobs for the run, or may choose more."""
    return any(locks.holder(run, role) for role in (locks.Role.SUBMIT, locks.Role.SWEEP))


def is_ending_a_sweep(run: RunFolder) -> bool:
    """Return whether a driver is about to fire Hydra's `on_multirun_end`, or is at it."""
    drivers = heartbeats.other_live_drivers(run)
    if not drivers:
        return False
    for due in run.due_sweep_ends().values():
        if all(each.state is State.COMPLETED for each in status.read_all(run, due.jobs).values()):
            return True
    return any(driver.runs_program for driver in drivers)  # Hydra fires a search's event in its driver.


def cancel_stage(run: RunFolder, numbers: Iterable[int] | None = None) -> bool:
    """Keep a stage from starting. Return False if it is none, or has started, so that its jobs are to be cancelled."""
    if not run.waiting_stage():
        return False
    if numbers is not None:
        raise Refused(f"{run} has not started, so it can only be cancelled as a whole. Leave out --job.")
    with ledger.lock_run(run):  # The stage looks for the request under the lock under which it records its jobs.
        run.forbid_more_jobs()
        if not run.waiting_stage():
            return False
    backoff = Backoff(longest_s=0.1)
    while may_grow(run) and backoff.waited_s() < _LEAVING_S:  # Until its driver has left, `resume` is refused.
        backoff.sleep()
    return True


def cancel_search(run: RunFolder) -> bool:
    """Have a search start no more trials. Return whether one was at work."""
    if run.search():
        run.forbid_more_jobs()
    return bool(run.search()) and may_grow(run)


def cancel_jobs(run: RunFolder, numbers: Sequence[int] | None) -> None:
    """Cancel those jobs, or the whole run with its stage or search. Running jobs end a little later."""
    if cancel_stage(run, numbers):
        return
    if numbers is None:
        cancel_search(run)
    cancel(run, survey(run, numbers))


def cancel(run: RunFolder, statuses: Sequence[JobStatus]) -> list[int]:
    """Leave a request in the run folder, so that no process is ever signalled by a stored id.

    Return the jobs that have yet to heed it. The others had not begun, and now have their verdict.
    """
    stopping = []
    for name, live in _live_by_backend(statuses).items():
        for each in live:
            if each.is_running:
                ledger.ask_to_stop(run, each.job)
        backends.create(name).cancel(run, live)
        stopping += [each.job.number for each in live if not _end_unless_running(run, each)]
    upgrade.remove_data_links(run, status.is_finished)
    return stopping


def _end_unless_running(run: RunFolder, found: JobStatus) -> bool:
    if found.state is State.RUNNING:
        return False
    if found.is_running:  # Only its record says so. No supervisor may be left to heed the request.
        return ledger.end(run, found, status.CANCELLED)
    return ledger.cancel_unbegun(run, found)


def can_move_here(found: JobStatus) -> bool:
    """Return whether the job waits for another machine, where it could as well run on this one."""
    if found.verdict or found.attempt or found.job.owner is None:
        return False
    return backends.create(found.job.backend).runs_on_this_machine and found.job.owner.alive() is None


def move_here(run: RunFolder, found: JobStatus) -> bool:
    """End the job's submission to the other machine. Return False if it has begun there meanwhile."""
    note = f"it was moved to {ProcessId.own().host} before it started"
    return ledger.end(run, found, replace(status.CANCELLED, note=note, has_moved=True))


def _live_by_backend(statuses: Iterable[JobStatus]) -> dict[str, list[JobStatus]]:
    live = defaultdict(list)
    for each in statuses:
        if each.verdict is None:
            live[each.job.backend].append(each)
    return live
