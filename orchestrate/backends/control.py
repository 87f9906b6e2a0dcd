"""Finds the true state of a run's jobs, and cancels them, through whichever backends they have."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from orchestrate import backends
from orchestrate.runs import links, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State
from orchestrate.runs.status import JobStatus
from orchestrate.util.system import ProcessId


def survey(run: RunFolder, numbers: Iterable[int] | None = None) -> list[JobStatus]:
    """Ask each backend once, about all those of its jobs that the records call live."""
    attempts = run.attempts()
    found = {n: status.read(run, n, attempts[n]) for n in (run.job_numbers() if numbers is None else numbers)}
    for name, live in _live_by_backend(found.values()).items():
        found |= {each.job.number: each for each in backends.create(name).state(run, live)}
    if all(each.verdict for each in found.values()):
        links.remove_if_finished(run)
    return list(found.values())


def is_live(run: RunFolder) -> bool:
    """A job whose state is unknown may be live."""
    return not all(each.verdict for each in survey(run))


def may_grow(run: RunFolder) -> bool:
    """Return whether a command is choosing jobs for the run, or may choose more."""
    record = run.read()
    choosers = [record.planner, record.launcher if record.is_open_ended or not record.jobs else None]
    return any(each and each != ProcessId.own() and each.alive() for each in choosers)


def cancel_search(run: RunFolder) -> bool:
    """Have a search start no more trials. Return whether one was at work here."""
    if run.search():
        run.search_cancel_request.touch()
    return bool(run.search()) and may_grow(run)


def cancel(run: RunFolder, statuses: Sequence[JobStatus]) -> None:
    """Leave a request in the run folder, so that no process is ever signalled by a stored id."""
    for name, live in _live_by_backend(statuses).items():
        for each in live:
            run.cancel_request(each.job).touch()
            if each.attempt:  # A running supervisor lists only this folder.
                each.attempts[-1].cancel_request.touch()
        backends.create(name).cancel(live)
        for each in live:
            if each.state is not State.RUNNING:
                status.record_end(run, each.job, status.CANCELLED)


def _live_by_backend(statuses: Iterable[JobStatus]) -> dict[str, list[JobStatus]]:
    live = defaultdict(list)
    for each in statuses:
        if each.verdict is None:
            live[each.job.backend].append(each)
    return live
