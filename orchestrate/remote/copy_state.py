"""A laptop's copy of a run that is on another host. Only that host can tell how a live job fares."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrate.runs import files, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State, Verdict
from orchestrate.runs.status import JobStatus

_FRESH_S = 60


@dataclass(frozen=True)
class Sighting:
    """The host has seen a job like this."""

    state: State
    next_attempt: int
    reason: str = ""
    has_ended: bool = False
    verdict: Verdict | None = None  # It is here only if it is not on record.

    @classmethod
    def of(cls, found: JobStatus) -> "Sighting":
        verdict = found.verdict if found.is_unrecorded else None
        return cls(found.state, found.next_attempt, found.reason, found.verdict is not None, verdict)


@dataclass(frozen=True)
class Home:
    """The run is in `path` on the host, and was launched from `cwd` within the `project` there."""

    host: str
    project: str
    cwd: str
    path: str
    named: list[str] = field(default_factory=list)  # Its launches have named these files, which a later one may need.
    seen: list[Any] = field(default_factory=list)  # It has the JSON of each job's latest `Sighting`.
    seen_at: float = 0
    may_grow: bool = True
    stage: list[str] | None = None  # A stage that had not started was seen with this state and note.
    fetched: list[Any] | None = None  # These were the sightings just before the files were last copied.

    @property
    def is_whole(self) -> bool:
        """Return whether the run had ended when it was fetched, and has not been seen to change since."""
        return self.fetched == self.seen and not self.may_grow and all(each["has_ended"] for each in self.seen)

    @property
    def is_fresh(self) -> bool:
        return time.time() - self.seen_at < _FRESH_S

    def standing(self) -> tuple[State, str]:
        if self.stage and self.is_fresh:
            return State(self.stage[0]), self.stage[1]
        return State.UNKNOWN, f"it had not started when {self.host} was last asked"


def is_copy(run: RunFolder) -> bool:
    return files.is_listed(run.home)


def home_of(run: RunFolder) -> Home | None:
    return files.read(Home, run.home) if is_copy(run) else None


def host_of(run: RunFolder) -> str | None:
    home = home_of(run)
    return home.host if home else None


def statuses(run: RunFolder, numbers: Iterable[int] | None) -> list[JobStatus]:
    """A job's own records count only if it had ended before they were copied, as they may be incomplete otherwise."""
    home = files.read(Home, run.home)
    assert home
    found = []
    for number, each in status.read_all(run, numbers).items():
        seen = files.decode(Sighting, home.seen[number]) if number < len(home.seen) else None
        is_fetched = home.seen[number : number + 1] == (home.fetched or [])[number : number + 1]
        if seen and seen.has_ended and is_fetched and seen.next_attempt == each.next_attempt:
            found.append(replace(each, state=seen.state, verdict=each.verdict or seen.verdict))
        elif seen and home.is_fresh:
            found.append(replace(each, state=seen.state, reason=seen.reason, verdict=None))
        else:
            found.append(replace(each, state=State.UNKNOWN, reason=f"{home.host} cannot be asked", verdict=None))
    return found
