"""The state of a laptop's copy of a run, read without asking the host. Only the host can tell how a live job is."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrate.runs import files, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State, Verdict
from orchestrate.runs.status import JobStatus

UNANSWERED = "outputs/.unanswered"  # In the project: the notes of launches that have no copy yet.
_FRESH_S = 60


@dataclass(frozen=True)
class SeenJob:
    """A job as the host last saw it."""

    state: State
    next_attempt: int
    reason: str = ""
    has_ended: bool = False
    verdict: Verdict | None = None  # Only one that is not on record.
    is_stalled: bool = False

    @classmethod
    def of(cls, found: JobStatus) -> "SeenJob":
        verdict = found.verdict if found.is_unrecorded else None
        return cls(found.state, found.next_attempt, found.reason, found.verdict is not None, verdict, found.is_stalled)


@dataclass(frozen=True)
class Home:
    """A copy's `remote.json`. The run is in `path` on the host, and was launched from `cwd` within the `project`."""

    host: str
    project: str
    cwd: str
    path: str
    named: list[str] = field(default_factory=list)  # Files that its launches have named, which a later one may need.
    seen: list[Any] = field(default_factory=list)  # The JSON of each job's latest `SeenJob`.
    seen_at: float = 0
    may_grow: bool = True
    stage: list[str] | None = None  # The state and the note of a stage that had not started.
    fetched: list[Any] | None = None  # `seen`, as it was just before the files were last copied.

    @property
    def is_whole(self) -> bool:
        """Return whether the run had ended when it was fetched, and has not been seen to change since."""
        return self.fetched == self.seen and not self.may_grow and all(each["has_ended"] for each in self.seen)

    @property
    def is_fresh(self) -> bool:
        return time.time() - self.seen_at < _FRESH_S


def home_of(run: RunFolder) -> Home | None:
    return files.read(Home, run.home) if run.is_copy() else None


def home_of_copy(copy: RunFolder) -> Home:
    home = files.read(Home, copy.home)
    assert home
    return home


def host_of(run: RunFolder) -> str | None:
    home = home_of(run)
    return home.host if home else None


def live_hosts(runs: Iterable[RunFolder]) -> list[str]:
    """Return the hosts of those copies whose runs had not ended when they were last seen."""
    homes = filter(None, map(home_of, runs))
    return [home.host for home in homes if home.may_grow or not all(each["has_ended"] for each in home.seen)]


def stage_state(copy: RunFolder) -> tuple[State, str]:
    """Return the state and the note of a stage that had not started."""
    home = home_of_copy(copy)
    if home.stage and home.is_fresh:
        return State(home.stage[0]), home.stage[1]
    return State.UNKNOWN, f"it had not started when {home.host} was last asked"


def statuses(run: RunFolder, numbers: Iterable[int] | None) -> list[JobStatus]:
    """A job's own records count only if it had ended before they were copied, as they may be incomplete otherwise."""
    home = home_of_copy(run)
    found = []
    for number, each in status.read_all(run, numbers).items():
        seen = files.decode(SeenJob, home.seen[number]) if number < len(home.seen) else None
        is_fetched = home.seen[number : number + 1] == (home.fetched or [])[number : number + 1]
        if seen and seen.has_ended and is_fetched and seen.next_attempt == each.next_attempt:
            found.append(replace(each, state=seen.state, verdict=each.verdict or seen.verdict))
        elif seen and home.is_fresh:
            found.append(replace(each, state=seen.state, reason=seen.reason, verdict=None))
        else:
            found.append(replace(each, state=State.UNKNOWN, reason=f"{home.host} cannot be asked", verdict=None))
    return found
