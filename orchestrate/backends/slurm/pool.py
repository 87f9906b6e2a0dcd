"""A pool: packed jobs that are all alike, and the allocations that may take them. It is a folder of small files.

Nothing here says who has which job. An allocation takes one by beginning its attempt, which only one can do.
"""

import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from orchestrate.runs import files, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job
from orchestrate.runs.status import JobStatus

DONE = "DONE"  # The allocation has ended, or was withdrawn, because no job needed it.


@dataclass(frozen=True)
class Member:
    """One of the pool's allocations."""

    id: str
    slots: int
    end: str = ""  # DONE or Slurm's last state, once one of us has learnt of its end.
    has_served: bool = False  # The queue has begun to take jobs, and has not given up.


@dataclass(frozen=True)
class Work:
    """The pool's jobs that have not ended."""

    waiting: dict[int, int]  # Each job's number leads to the first attempt of its submission.
    running: list[JobStatus]  # Running as far as their records say. Their allocation may have died.

    def without(self, numbers: Collection[int]) -> "Work":
        waiting = {number: first for number, first in self.waiting.items() if number not in numbers}
        return Work(waiting, [each for each in self.running if each.job.number not in numbers])


class Pool:
    def __init__(self, run: RunFolder, name: str) -> None:
        self.run = run
        self.name = name
        self._path = run.pools / name
        self._lists_read: set[str] = set()
        self._unfinished: dict[int, int] = {}

    def add(self, jobs: Sequence[Job]) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        listed = json.dumps([[job.number, job.first_attempt] for job in jobs]).encode()
        files.write_bytes(self._path / f"{hashlib.sha256(listed).hexdigest()[:16]}.jobs", listed)

    def example(self) -> Job:
        """Return one of the jobs. They agree in all that bears on an allocation."""
        name = self._names(r"\w+\.jobs")[0]
        return self.run.submitted(*json.loads(files.read_bytes(self._path / name))[0])

    def unbegun(self) -> dict[int, int]:
        """Return the jobs that have had no attempt yet. This needs only listings, however many jobs there are."""
        for name in set(self._names(r"\w+\.jobs")) - self._lists_read:
            self._lists_read.add(name)
            for number, first_attempt in json.loads(files.read_bytes(self._path / name)):
                self._unfinished[number] = max(first_attempt, self._unfinished.get(number, 0))
        begun = set(self.run.attempt_names())
        return {number: first for number, first in self._unfinished.items() if f"{number}.{first}" not in begun}

    def work(self) -> Work:
        waiting = self.unbegun()
        running = []
        for number, found in status.read_all(self.run, self._unfinished.keys() - waiting.keys()).items():
            if found.verdict or found.job.first_attempt > self._unfinished[number]:
                del self._unfinished[number]
            elif found.is_running:
                running.append(found)
            else:
                waiting[number] = self._unfinished[number]
        return Work(waiting, running)

    def members(self) -> list[Member]:
        """Return the allocations, oldest first."""
        parts = [name.split(".") for name in self._names(r"\d+\.(\d+\.slots|\w+\.end|queue\.serving)")]
        ends = {id: end for id, end, kind in parts if kind == "end"}
        served = {id for id, _, kind in parts if kind == "serving"}
        found = [Member(id, int(slots), ends.get(id, ""), id in served) for id, slots, kind in parts if kind == "slots"]
        return sorted(found, key=lambda member: int(member.id))

    def enrol(self, id: str, slots: int) -> None:
        """Record an allocation as one that will look for jobs, also if it had been about to end."""
        files.write_bytes(self._path / f"{id}.{slots}.slots", b"")
        for name in self._names(rf"{id}\.\w+\.end"):
            (self._path / name).unlink(missing_ok=True)

    def note_serving(self, id: str, is_serving: bool) -> None:
        marker = self._path / f"{id}.queue.serving"
        if is_serving:
            files.write_bytes(marker, b"")
        else:
            marker.unlink(missing_ok=True)

    def note_end(self, id: str, end: str) -> None:
        files.write_bytes(self._path / f"{id}.{end}.end", b"")

    def _names(self, pattern: str) -> list[str]:
        """Jobs are on record before their pool is, and NFS must not remember its folder as missing."""
        exists = self._lists_read or (files.is_listed(self.run.pools) and files.is_listed(self._path))
        return files.listing(self._path, pattern) if exists else []
