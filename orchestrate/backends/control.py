"""Finds the true state of a run's jobs, writes it down, and cancels them, through whichever backends they have."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from orchestrate import backends
from orchestrate.runs import elsewhere, leads, ledger, links, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State
from orchestrate.runs.status import JobStatus
from orchestrate.util.system import ProcessId


def survey(run: RunFolder, numbers: Iterable[int] | None = None) -> list[JobStatus]:
    """Ask each backend once, about all those of its jobs that the records call live. This only reads."""
    if elsewhere.is_copy(run):
        return elsewhere.statuses(run, numbers)
    before = status.read_all(run, numbers)
    found = dict(before)
    for name, live in _live_by_backend(before.values()).items():
        found |= {each.job.number: each for each in backends.create(name).state(run, live)}
    # A process that has ended since we read the records may have written some more first.
    after = status.read_all(run, [number for number, each in found.items() if each.is_unrecorded])
    return list((found | {number: each for number, each in after.items() if each != before[number]}).values())


def reconcile(run: RunFolder, numbers: Iterable[int] | None = None) -> list[JobStatus]:
    """Survey the jobs, and write down the end of those that have died. Only owners and changing verbs do this."""
    found = {each.job.number: each for each in survey(run, numbers)}
    written = []
    for number, each in found.items():
        if each.is_unrecorded and each.verdict:
            verdict = backends.create(each.job.backend).learn_from(run, each.job, each.verdict)
            with contextlib.suppress(OSError):  # It is another user's run, or the disk is full.
                ledger.end(run, each, verdict)
                written.append(number)
    found |= status.read_all(run, written)
    if all(each.verdict for each in found.values()):
        links.remove_if_finished(run)
    return list(found.values())


def may_grow(run: RunFolder) -> bool:
    """Return whether another command is choosing jobs for the run, or may choose more."""
    return any(leads.holder(run, role) for role in leads.Role)


def cancel_search(run: RunFolder) -> bool:
    """Have a search start no more trials. Return whether one was at work."""
    if run.search():
        run.search_cancel_request.touch()
    return bool(run.search()) and may_grow(run)


def cancel(run: RunFolder, statuses: Sequence[JobStatus]) -> list[int]:
    """Leave a request in the run folder, so that no process is ever signalled by a stored id.

    Return the jobs that have yet to heed it. The others had not begun, and now have their verdict.
    """
    stopping = []
    for name, live in _live_by_backend(statuses).items():
        for each in live:
            run.cancel_request(each.job).touch()
            if each.attempt:  # A running supervisor lists only this folder.
                each.attempts[-1].cancel_request.touch()
        backends.create(name).cancel(run, live)
        for each in live:
            if each.state is State.RUNNING or not ledger.end(run, each, status.CANCELLED):
                stopping.append(each.job.number)
    links.remove_if_finished(run)
    return stopping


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
