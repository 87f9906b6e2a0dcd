"""`max_failures`: once so many of a sweep's jobs have failed, those that have not begun are cancelled.

Whoever learns first of a job's end calls this: its queue, its batch script, or a command that finds it dead.
"""

import contextlib
from collections import defaultdict

from orchestrate import backends
from orchestrate.runs import ledger, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job, State, Verdict
from orchestrate.util.errors import Refused
from orchestrate.util.words import numbered


def enforce(run: RunFolder, ended: Job) -> None:
    """Only the jobs that were submitted together count, so `resume` and `--into` begin at no failures."""
    if ended.settings.max_failures is None:
        return
    with contextlib.suppress(OSError, Refused):  # The disk is full, or the scheduler does not answer.
        if status.read_all(run, [ended.number])[ended.number].state is State.FAILED:
            _cancel_the_rest(run, ended, ended.settings.max_failures)


def _cancel_the_rest(run: RunFolder, ended: Job, limit: int) -> None:
    together = [each for each in status.read_all(run).values() if each.job.submitted == ended.submitted]
    failed = [each.job.number for each in together if each.state is State.FAILED]
    if len(failed) < limit:
        return
    note = f"not started, as {numbered('job', failed)} had failed (max_failures={limit}). `resume` starts the rest"
    withdrawn = defaultdict(list)
    for each in together:
        is_unbegun = each.verdict is None and each.attempt is None
        if is_unbegun and ledger.withdraw(run, each, Verdict(State.CANCELLED, note=note, symptom=note)):
            withdrawn[each.job.backend].append(each)
    for name, some in withdrawn.items():
        backends.create(name).cancel(run, some)
