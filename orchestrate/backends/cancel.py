"""Cancels jobs. It leaves a request in the run folder, so no process is ever signalled by a stored id."""

from collections.abc import Sequence

from orchestrate.backends import status
from orchestrate.backends.slurm import scheduler
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State, Verdict

CANCELLED = Verdict(State.CANCELLED, note="it was cancelled")


def cancel(run: RunFolder, statuses: Sequence[status.JobStatus]) -> None:
    live = [each for each in statuses if each.state.live]
    for each in live:
        run.cancel_request(each.job).touch()
    if ids := [each.slurm_id for each in live if each.slurm_id]:
        scheduler.cancel(ids)
    for each in live:
        if each.state is State.PENDING:
            status.bury(run, each.job, CANCELLED)
