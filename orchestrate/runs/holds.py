"""The runs that `hold` has made, and what their queues say of them."""

from dataclasses import dataclass

from orchestrate.runs import files, find, status
from orchestrate.runs.folder import RunFolder
from orchestrate.util.errors import Refused


@dataclass(frozen=True)
class HeldJob:
    run: str
    number: int
    hosts: list[str]


@dataclass(frozen=True)
class Holding:
    size: str
    hosts: list[str]
    ends_at: float | None  # Slurm's time limit.
    idle_ends_at: float | None  # It will be given back then, unless a job comes. None while it has one.
    jobs: list[HeldJob]
    waiting: int


def is_hold(run: RunFolder) -> bool:
    return any(each.job.is_hold for each in status.read_each(run, run.job_numbers()[:1]))


def require_program(run: RunFolder) -> None:
    if is_hold(run):
        raise Refused(f"{run} is a hold, and runs no program. `status` shows what runs in it, and --in launches there.")


def live(name: str) -> RunFolder | None:
    """Return the latest hold with that name or folder that has not ended on record."""
    for run in filter(is_hold, find.matching(name)):
        found = status.read_all(run, [0])[0]
        if found.job.handle and not found.verdict:
            return run
    return None


def holding(run: RunFolder) -> Holding | None:
    """Return None unless the run is a hold that, on record, has its allocation now."""
    for found in status.read_each(run, run.job_numbers()[:1]):
        if found.job.is_hold and found.is_running and found.attempts[-1].holding.name in found.attempts[-1].names():
            return files.read_if_whole(Holding, found.attempts[-1].holding)
    return None
