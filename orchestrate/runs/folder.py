"""Every path in a run folder. docs/formats.md shows the tree.

Changes are noticed by listing folders and opening files, which NFS revalidates; `stat` it may not.
"""

import contextlib
import fcntl
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrate.errors import Refusal
from orchestrate.runs import files, records
from orchestrate.runs.records import Attempt, Job, Program, Run, Verdict

MARKER = ".orchestrate"
JOB_ID = "{job-id}"  # stands in a job's folder name until the job has an id


def _listing(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]
    except FileNotFoundError:
        return []


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.abspath(path))
        self.meta = self.path / MARKER
        self.record = self.meta / "run.json"
        self.queue_log = self.meta / "queue.log"
        self.waiting = self.meta / "waiting.txt"
        self._jobs = self.meta / "jobs"
        self._attempts = self.meta / "attempts"

    def __str__(self) -> str:
        return shown(self.path)

    def create(self) -> None:
        for folder in (self._jobs, self._attempts, self.meta / "launches"):
            folder.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps two commands on one host from taking the run at the same moment."""
        with (self.meta / "lock").open("w") as file:
            with contextlib.suppress(OSError):  # Lustre may be mounted without flock
                fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def read(self) -> Run:
        run = files.read(Run, self.record)
        if run is None:
            raise Refusal(f"{self} is not a run folder: it has no {MARKER}/run.json. `list` shows the runs.")
        if run.format > records.FORMAT:
            raise Refusal(
                f"{self} has format {run.format}, and this version reads up to {records.FORMAT}. "
                "Upgrade hydra-orchestrate."
            )
        return run

    def require_ours(self) -> None:
        """What is in a run folder gets run, so no other user may have made it, or a link in its place."""
        with tempfile.TemporaryFile(dir=self.path) as ours:  # some file systems map our id to another
            trusted = {0, os.geteuid(), os.fstat(ours.fileno()).st_uid}
        for path in (self.path, self.meta):
            if os.path.lexists(path) and {path.lstat().st_uid, path.stat().st_uid} - trusted:
                raise Refusal(f"{path} belongs to another user. Use a folder of your own (hydra.sweep.dir).")

    def new_launch(self) -> int:
        number = len(_listing(self.meta / "launches"))
        self.launch(number).path.mkdir()
        return number

    def launch(self, number: int) -> "LaunchFolder":
        return LaunchFolder(self.meta / "launches" / str(number))

    def job_numbers(self) -> list[int]:
        count = run.jobs if (run := files.read(Run, self.record)) else 0
        numbers = (int(name[:-5]) for name in _listing(self._jobs) if name.endswith(".json"))
        return sorted(number for number in numbers if number < count)

    def require_jobs(self) -> None:
        if not self.job_numbers():
            raise Refusal(f"{self} has no jobs: its launch has not submitted them. If it has ended, launch again.")

    def write_jobs(self, jobs: Sequence[Job]) -> None:
        """New ones count all at once, so that a part of a sweep can never pass for the whole."""
        for job in jobs:
            files.write(self.job_record(job.number), job)
        if (count := max(job.number for job in jobs) + 1) > (run := self.read()).jobs:
            files.write(self.record, replace(run, jobs=count))

    def job_record(self, number: int) -> Path:
        return self._jobs / f"{number}.json"

    def job(self, number: int) -> Job:
        if (job := files.read(Job, self.job_record(number))) is None:
            raise Refusal(f"{self} has no job {number}. `status` shows its jobs.")
        return job

    def job_config(self, number: int) -> Path:
        return self._jobs / f"{number}.pkl"

    def cancel_request(self, job: Job) -> Path:
        return self._jobs / f"{job.number}.cancel-{job.first_attempt}"

    def metrics(self, number: int) -> Path:
        return self.meta / "metrics" / str(number)

    def attempt_names(self) -> list[str]:
        return _listing(self._attempts)

    def attempt_named(self, name: str) -> "AttemptFolder":
        job, _, attempt = name.partition(".")
        return self.attempt(int(job), int(attempt))

    def attempt(self, job: int, number: int) -> "AttemptFolder":
        return AttemptFolder(self._attempts / f"{job}.{number}", job, number)

    def attempts(self) -> dict[int, list["AttemptFolder"]]:
        """Each job's attempts, oldest first."""
        found = defaultdict(list)
        for attempt in sorted(map(self.attempt_named, self.attempt_names()), key=lambda a: a.number):
            found[attempt.job].append(attempt)
        return found

    def attempts_of(self, job: int) -> list["AttemptFolder"]:
        found: list[AttemptFolder] = []
        while (attempt := self.attempt(job, len(found))).path.exists():
            found.append(attempt)
        return found


@dataclass(frozen=True)
class LaunchFolder:
    """What all the jobs of one command share."""

    path: Path

    @property
    def record(self) -> Path:
        return self.path / "program.json"

    @property
    def state(self) -> Path:
        return self.path / "hydra.pkl"

    @property
    def code(self) -> Path:
        return self.path / "code"

    def program(self) -> Program:
        if (program := files.read(Program, self.record)) is None:
            raise Refusal(f"{self.record} is missing, so these jobs cannot start. Launch them anew.")
        return program

    def copies(self) -> dict[str, str]:
        """Each folder in the snapshot, to its copy."""
        return {folder: str(self.code / name) for folder, name in self.program().snapshot.items()}


@dataclass(frozen=True)
class AttemptFolder:
    path: Path
    job: int
    number: int

    @property
    def record(self) -> Path:
        return self.path / "attempt.json"

    @property
    def order(self) -> Path:
        return self.path / "order.json"

    @property
    def verdict_record(self) -> Path:
        return self.path / "verdict.json"

    @property
    def obituary(self) -> Path:
        """An observer's verdict, for a job that could not write its own last one."""
        return self.path / "obituary.json"

    @property
    def result(self) -> Path:
        return self.path / "result.pkl"

    @property
    def notes(self) -> Path:
        """The supervisor's words for the console."""
        return self.path / "notes.txt"

    @property
    def stacks(self) -> Path:
        return self.path / "stacks.txt"

    @property
    def report(self) -> Path:
        return self.path / "report.txt"

    @property
    def report_request(self) -> Path:
        return self.path / "report.request"

    @property
    def ranks(self) -> Path:
        return self.path / "ranks"

    def log(self, rank: int, stream: str) -> Path:
        """`stream` is out, err or traceback."""
        return self.path / f"rank{rank}.{stream}"

    def of_rank(self, rank: int, record: str) -> Path:
        return self.ranks / f"{rank}.{record}"

    def rank_records(self) -> dict[str, set[int]]:
        """For each kind of record, the ranks that have one."""
        found = defaultdict(set)
        for name in _listing(self.ranks):
            rank, _, record = name.partition(".")
            found[record].add(int(rank))
        return found

    def names(self) -> list[str]:
        return _listing(self.path)

    def read(self) -> Attempt | None:
        return files.read(Attempt, self.record)

    def verdict(self) -> Verdict | None:
        own = files.read(Verdict, self.verdict_record)
        return own if own and not own.again else files.read(Verdict, self.obituary) or own


def shown(path: Path) -> str:
    """A path as the user would type it."""
    with contextlib.suppress(ValueError, FileNotFoundError):
        return str(path.relative_to(Path.cwd()))
    return str(path)


def relocate(path: str, copies: dict[str, str]) -> str:
    """Where a path lies in a snapshot; unchanged if it was not copied."""
    if any(Path(path).is_relative_to(copy) for copy in copies.values()):
        return path
    for folder, copy in copies.items():
        if Path(path).is_relative_to(folder):
            moved = os.path.normpath(os.path.join(copy, os.path.relpath(path, folder)))
            if os.path.exists(moved) and Path(os.path.realpath(moved)).is_relative_to(os.path.realpath(copy)):
                return moved
    return path
