"""Runs in rank 0: numbers a job's training runs across its attempts, so that each has its own stretch of the curves."""

from dataclasses import dataclass, field
from typing import Any

from orchestrate.integrations.resume import traits
from orchestrate.integrations.resume.traits import Traits
from orchestrate.runs import files
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job, State

_used: set[int] = set()  # The numbers that this attempt's training runs have taken.


@dataclass(frozen=True)
class _Record:
    fits: list[dict[str, Any]] = field(default_factory=list)  # Each has its `identity`, and `is_finished`.


class Curves:
    def __init__(self, run: RunFolder, job: Job) -> None:
        self._run = run
        self._job = job
        self._path = run.metrics(job.number) / "fits.json"

    def begin(self, own: Traits, step: int) -> int:
        """Return the number of the earlier attempt's training run that this one resumes or repeats, or a new one."""
        fits = self._read()
        if fits and not _used and self._follows_a_completed_attempt():
            fits = []
        equal = [number for number, each in enumerate(fits) if each["identity"] == own]
        unfinished = [number for number, each in enumerate(fits) if not each["is_finished"]]
        candidates = [number for number in unfinished if number in equal]
        if len(equal) == 1:  # Of several equal ones that have finished, nothing shows that this repeats one.
            candidates += equal
        for number in reversed(unfinished):
            if step > 0 or fits[number]["identity"][traits.LINES] == own[traits.LINES]:
                candidates.append(number)
        number = next((number for number in candidates if number not in _used), len(fits))
        _used.add(number)
        fits[number : number + 1] = [{"identity": own, "is_finished": False}]
        files.try_write(self._path, _Record(fits))
        return number

    def finish(self, number: int) -> None:
        fits = self._read()
        if number < len(fits):  # The disk may have been full when it began.
            fits[number]["is_finished"] = True
            files.try_write(self._path, _Record(fits))

    def _read(self) -> list[dict[str, Any]]:
        record = files.read_if_whole(_Record, self._path) if files.is_listed(self._path) else None
        return record.fits if record else []

    def _follows_a_completed_attempt(self) -> bool:
        verdicts = [attempt.verdict() for attempt in self._run.attempts_of(self._job)[-2:-1]]
        return any(verdict and verdict.state is State.COMPLETED for verdict in verdicts)
