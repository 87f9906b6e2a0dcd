"""Keeps up with the states of a run's jobs, and reads only those that may have changed. Nothing here writes.

A job that waits or has ended changes only with a new name among the attempts or the submissions. A running one is
looked at in its turn. What the records cannot tell, the backends are asked, and far less often.
"""

import time
from collections import deque
from collections.abc import Collection, Iterable

from orchestrate.backends import control
from orchestrate.runs import files, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State
from orchestrate.runs.status import JobStatus


class Tracker:
    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.statuses: dict[int, JobStatus] = {}
        self.stalled: set[int] = set()
        self.changed_at = time.monotonic()  # When some job's records last gave it another state.
        self._names: set[str] = set()
        self._listings: dict[int, set[str]] = {}  # The folder of each running job, as it was last listed.
        self._turns: deque[int] = deque()

    @property
    def live(self) -> list[JobStatus]:
        return [each for each in self.statuses.values() if each.state.live]

    def read_changes(self, most_running: int, first: Collection[int] = ()) -> None:
        """Of the running jobs, look at those that come `first`, and at so many others."""
        count = len(self.run.job_numbers())
        names = {*files.listing(self.run.attempts_folder), *files.listing(self.run.submissions_folder)}
        numbers = {name.partition(".")[0] for name in names - self._names}
        self._names = names
        changed = {int(number) for number in numbers if number.isdecimal() and int(number) < count}
        changed.update(range(len(self.statuses), count))
        for number in {*first, *self._next_turns(most_running)} - changed:
            if number in self._listings and self._list(number):
                changed.add(number)
        self._read(changed)

    def ask_backends(self) -> list[JobStatus]:
        """This may be slow, and changes nothing, so another thread may call it. Give its answer to `take`."""
        return control.survey(self.run, [number for number, each in list(self.statuses.items()) if not each.verdict])

    def take(self, surveyed: Iterable[JobStatus]) -> None:
        """An answer counts only if the job's records are still as they were when it was given."""
        surveyed = list(surveyed)
        self._read([each.job.number for each in surveyed if _on_record(each) != self._known(each.job.number)])
        for each in surveyed:
            if _on_record(each) == self._known(each.job.number):
                self.statuses[each.job.number] = each
                if each.state is not State.RUNNING:
                    self.stalled.discard(each.job.number)

    def _known(self, number: int) -> object:
        return _on_record(self.statuses[number]) if number in self.statuses else None

    def _next_turns(self, most: int) -> list[int]:
        if not self._turns:
            self._turns.extend(self._listings)
        return [self._turns.popleft() for _ in range(min(most, len(self._turns)))]

    def _list(self, number: int) -> bool:
        """List a running job's folder, and return whether it has other names than before."""
        found = self.statuses[number]
        folder = found.attempts[-1]
        names = set(folder.names())
        has_changed = names != self._listings.get(number)
        self._listings[number] = names
        if folder.stall.name in names and found.state is State.RUNNING:
            self.stalled.add(number)
        else:
            self.stalled.discard(number)
        return has_changed

    def _read(self, numbers: Collection[int]) -> None:
        for number, found in status.read_all(self.run, sorted(numbers)).items():
            if _on_record(found) != self._known(number):
                self.statuses[number] = found
                self.changed_at = time.monotonic()
                self._listings.pop(number, None)
                self.stalled.discard(number)
            if found.is_running:
                # The listing comes after the reading, so a verdict in it has yet to be read.
                self._list(number)
                folder = found.attempts[-1]
                self._listings[number] -= {folder.verdict_record.name, folder.observed_verdict.name}


def _on_record(found: JobStatus) -> object:
    """Return the part of a status that no backend's answer changes."""
    verdict = None if found.is_unrecorded else found.verdict
    return found.job.first_attempt, len(found.attempts), found.is_running, verdict
