"""Every path in a run folder. docs/reference/formats.md shows the tree.

No name is looked up until a listing has shown it, because NFS remembers that a name did not exist.
"""

import contextlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from orchestrate.runs import files, records, upgrade
from orchestrate.runs.records import (
    Attempt,
    Finding,
    Job,
    Outcome,
    Placement,
    Program,
    Run,
    Search,
    Stage,
    State,
    Stop,
    SweepEnd,
    Verdict,
)
from orchestrate.util.errors import Refused

MARKER = ".orchestrate"
JOB_ID = "{job-id}"  # A placeholder in a job's folder name, until the job has an id.
OF_THE_RUN = {MARKER, ".submitit", "multirun.yaml", "optuna-journal.log"}  # Names beside the jobs' folders.
NOTES = "notes.txt"
_CANCEL_REQUEST = "cancel.request"
_MOST_IN_PATTERN = 50
_NUMBER = "(0|[1-9][0-9]*)"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.abspath(path))
        self.meta = self.path / MARKER
        self.record = self.meta / "run.json"
        self.home = self.meta / "remote.json"  # Only a laptop's copy of a run has it.
        self.queue_log = self.meta / "queue.log"
        self.waiting = self.meta / "waiting.txt"
        self.search_record = self.meta / "search.json"
        self.stage_record = self.meta / "stage.json"
        self.stage_experiment = self.meta / "stage-experiment.txt"
        self.cancel_request = self.meta / _CANCEL_REQUEST  # A stage or a search starts no more jobs.
        self.driver_log = self.meta / "driver.log"
        self.heartbeats = self.meta / "heartbeats"
        self.own_copies = self.meta / "orchestrate"
        self.notified = self.meta / "notified"
        self.copying = self.meta / "copying"
        self.outputs = self.meta / "written"
        self.earlier_runs = self.meta / "earlier"
        self.study = self.path / "optuna-journal.log"
        self._jobs = self.meta / "jobs"
        self.locks = self.meta / "leads"
        self.pools = self.meta / "pools"
        self.submissions_folder = self.meta / "submissions"
        self.attempts_folder = self.meta / "attempts"
        self.created: float | None = None  # `is_gone` first found a run here that was made at this time.
        self._stamp: tuple[int, int] | None = None  # The record had this inode and time when it was last read for that.
        self._is_replaced = False

    def __str__(self) -> str:
        return shown(self.path)

    def create(self) -> None:
        launches = self.meta / "launches"
        for folder in (self._jobs, self.submissions_folder, self.attempts_folder, self.heartbeats, launches):
            folder.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Keep two processes on one host from doing the same thing to the run at the same moment."""
        with (self.meta / name).open("w") as file:
            with contextlib.suppress(OSError):  # Lustre may be mounted without flock.
                files.flock(file)
            yield

    def read(self) -> Run:
        run = files.read(Run, self.record)
        if run is None:
            raise Refused(f"{self} is not a run folder: it has no {MARKER}/run.json. `list` shows the runs.")
        if run.format > records.FORMAT:
            raise Refused(
                f"{self} has format {run.format}, and this version reads up to {records.FORMAT}. "
                "Upgrade hydra-orchestrate."
            )
        return run

    def is_copy(self) -> bool:
        """Return whether this is a laptop's copy of a run on another host."""
        return files.is_listed(self.home)

    def require_ours(self) -> None:
        """What is in a run folder gets run, so no other user may have made it, or a link in its place."""
        if files.is_listed(self.meta) and self.is_copy():
            raise Refused(f"{self} is the copy of a run on another host. Add --on HOST, or use another folder.")
        for path in filter(os.path.lexists, (self.path, self.meta)):
            if others := {path.lstat().st_uid, path.stat().st_uid} - {0, os.geteuid()}:
                with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=self.path) as ours:
                    others.discard(os.fstat(ours.fileno()).st_uid)  # Some file systems map our id to another.
            if others:
                raise Refused(f"{path} is another user's. Use a folder of your own (hydra.sweep.dir).")

    def is_gone(self) -> bool:
        """Return whether the run has been moved or deleted. A file system that fails proves nothing.

        A new run may have the same path, and the same names within. So an owner asks once as it begins.
        """
        try:
            found = self.record.stat()
            if (stamp := (found.st_ino, found.st_mtime_ns)) != self._stamp and (run := files.read(Run, self.record)):
                self._stamp = stamp
                if self.created is None:
                    self.created = run.created
                self._is_replaced |= run.created != self.created
        except FileNotFoundError:
            return True
        except (OSError, files.Damaged):
            pass
        return self._is_replaced

    def is_replaced(self) -> bool:
        """Return whether another run has the folder now, so that an owner of the old one must write nothing more."""
        return self.is_gone() and self._is_replaced

    def launch_numbers(self) -> list[int]:
        return sorted(map(int, files.listing(self.meta / "launches", _NUMBER)))

    def new_launch(self) -> int:
        number = max(self.launch_numbers(), default=-1) + 1
        self.launch(number).path.mkdir()
        return number

    def launch(self, number: int) -> "LaunchFolder":
        return LaunchFolder(self.meta / "launches" / str(number))

    def due_sweep_ends(self) -> dict[int, SweepEnd]:
        """Return the launches whose `on_multirun_end` has yet to fire."""
        due = {}
        for number in self.launch_numbers():
            path = self.launch(number).sweep_end
            if files.is_listed(path) and (record := files.read_if_whole(SweepEnd, path)):
                due[number] = record
        return due

    def copies_for(self, job: Job) -> dict[str, str]:
        """Return the copy of each folder whose code the job runs from a snapshot."""
        with_code = self.launch(job.launch).with_code() if job.use_snapshot else None
        return with_code.copies() if with_code else {}

    def job_numbers(self) -> list[int]:
        """A job counts even if its record has been lost."""
        run = files.read(Run, self.record)
        return list(range(run.jobs if run else 0))

    def require_jobs(self) -> None:
        if not self.job_numbers():
            raise Refused(f"{self} has no jobs: its launch has not submitted them. If it has ended, launch again.")

    def search(self) -> Search | None:
        return files.read(Search, self.search_record) if files.is_listed(self.search_record) else None

    def waiting_stage(self) -> Stage | None:
        """Return the run's stage, if it is one and has not started."""
        if not files.is_listed(self.stage_record) or self.job_numbers():
            return None
        return files.read(Stage, self.stage_record)

    def submission(self, number: int, first_attempt: int) -> Path:
        return self.submissions_folder / f"{number}.{first_attempt}.json"

    def submissions(self, numbers: Collection[int] = ()) -> dict[int, int]:
        """Return the first attempt of each job's latest submission."""
        latest: dict[int, int] = {}
        if files.is_listed(self.submissions_folder):
            for name in files.listing(self.submissions_folder, rf"{_any_of(numbers)}\.{_NUMBER}\.json"):
                number, first_attempt, _ = name.split(".")
                latest[int(number)] = max(int(first_attempt), latest.get(int(number), 0))
        return latest

    def job(self, number: int, submissions: Mapping[int, int] | None = None) -> Job:
        """Return the job as its latest submission has it. `submissions` spares a listing, where the caller has one."""
        if submissions is None:
            submissions = self.submissions([number])
        if number in submissions:
            path = self.submission(number, submissions[number])
        else:
            path = upgrade.job_record(self.meta, number) or self.submission(number, 0)
        if (job := files.read(Job, path)) is None:
            if number in self.job_numbers():
                raise files.Damaged(f"{path} is missing. Restore it from a copy.")
            raise Refused(f"{self} has no job {number}. `status` shows its jobs.")
        return job

    def submitted(self, number: int, first_attempt: int) -> Job:
        """Return the job as that submission has it, be it the latest or not."""
        if (job := files.read(Job, path := self.submission(number, first_attempt))) is None:
            raise files.Damaged(f"{path} is missing. Restore it from a copy.")
        return job

    def jobs(self, first: int = 0) -> Iterator[Job]:
        """Yield the jobs from that number on."""
        numbers = self.job_numbers()[first:]
        submissions = self.submissions() if numbers else {}
        return (self.job(number, submissions) for number in numbers)

    def job_config(self, number: int) -> Path:
        return self._jobs / f"{number}.pkl"

    def job_identity(self, number: int) -> Path:
        return self._jobs / f"{number}.identity"

    def bad_nodes(self) -> list[str]:
        """Return the nodes that this run's jobs must stay away from."""
        return sorted(name.removeprefix("bad-node.") for name in files.listing(self.meta, r"bad-node\.[\w.-]+"))

    def bad_node(self, name: str) -> Path:
        return self.meta / f"bad-node.{name}"

    def is_cancelled(self, job: Job) -> bool:
        """Return whether `cancel` has reached any attempt of the job's submission."""
        attempts = [each for each in self.attempts_of(job) if each.number >= job.first_attempt]
        return any(each.requested_stop(each.names()) is Stop.CANCEL for each in attempts)

    def takes_no_more_jobs(self) -> bool:
        """Return whether `cancel` has told the run's stage or search to start nothing more."""
        return files.is_listed(self.cancel_request) or upgrade.has_cancelled_stage(self.meta)

    def forbid_more_jobs(self) -> None:
        self.cancel_request.touch()
        upgrade.forbid_more_jobs(self.meta)

    def allow_more_jobs(self) -> None:
        self.cancel_request.unlink(missing_ok=True)
        upgrade.forget_cancelled_stage(self.meta)

    def why_waiting(self) -> str:
        return files.tail(self.waiting) if files.is_listed(self.waiting) else ""

    def metrics(self, number: int) -> Path:
        return self.meta / "metrics" / str(number)

    def attempt_names(self) -> list[str]:
        return files.listing(self.attempts_folder, rf"{_NUMBER}\.{_NUMBER}")

    def attempt_named(self, name: str) -> "AttemptFolder":
        job, _, attempt = name.partition(".")
        return self.attempt(int(job), int(attempt))

    def attempt(self, job: int, number: int) -> "AttemptFolder":
        return AttemptFolder(self.attempts_folder / f"{job}.{number}", job, number)

    def attempts(self, numbers: Collection[int] = ()) -> dict[int, list["AttemptFolder"]]:
        """Return each job's attempts, oldest first. With `numbers`, those of other jobs may be left out."""
        found = defaultdict(list)
        names = files.listing(self.attempts_folder, rf"{_any_of(numbers)}\.{_NUMBER}")
        for attempt in sorted(map(self.attempt_named, names), key=lambda attempt: attempt.number):
            found[attempt.job].append(attempt)
        return found

    def attempts_of(self, job: Job) -> list["AttemptFolder"]:
        """Return one job's attempts, oldest first."""
        return self.attempts([job.number])[job.number]


@dataclass(frozen=True)
class LaunchFolder:
    """All the jobs of one command share this folder."""

    path: Path

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path.parents[2])

    @property
    def number(self) -> int:
        return int(self.path.name)

    def first(self) -> "LaunchFolder":
        """Return the launch that has composed the jobs. `resume` may have given them a later one, with its own code."""
        number = self.program().first_launch
        return self if number is None else self.run.launch(number)

    @property
    def record(self) -> Path:
        return self.path / "program.json"

    @property
    def state(self) -> Path:
        return self.path / "hydra.pkl"

    @property
    def provenance(self) -> Path:
        return self.path / "provenance.json"

    @property
    def code(self) -> Path:
        return self.path / "code"

    @property
    def copied(self) -> Path:
        """The list of the files that were copied into the snapshot."""
        return self.path / "copied.json"

    @property
    def kept(self) -> "LaunchFolder":
        """A lone job that starts at once has its snapshot here. `resume` does not use that, but takes a new one."""
        return LaunchFolder(self.path / "kept")

    @property
    def callback_state(self) -> Path:
        """What Hydra's callbacks have kept from the launch's jobs."""
        return self.path / "callbacks.pkl"

    @property
    def sweep_end(self) -> Path:
        """Exists until Hydra's `on_multirun_end` has fired, if a callback has that."""
        return self.path / "sweep-end.json"

    @property
    def sweep_config(self) -> Path:
        return self.path / "sweep-config.pkl"

    def with_code(self) -> "LaunchFolder | None":
        """Return this folder or `kept`, whichever has a copy of the code."""
        if self.program().snapshot:
            return self
        return self.kept if files.is_listed(self.kept.path) and files.is_listed(self.kept.record) else None

    def program(self) -> Program:
        if (program := files.read(Program, self.record)) is None:
            raise Refused(f"{self.record} is missing, so these jobs cannot start. Launch them again.")
        return program

    def copies(self) -> dict[str, str]:
        """Return the copy of each folder that is in the snapshot."""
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
    def cancel_request(self) -> Path:
        """The one way to ask a job to stop. The file is empty, or has the reason if that is no plain cancel."""
        return self.path / _CANCEL_REQUEST

    @property
    def stop_record(self) -> Path:
        """The supervisor writes it as it asks the ranks to stop, because it may be killed before its verdict."""
        return self.path / "stopping.txt"

    @property
    def growth(self) -> Path:
        """Each line names logs that have grown, so that the console need not look at them all."""
        return self.path / "growth.txt"

    @property
    def verdict_record(self) -> Path:
        return self.path / "verdict.json"

    @property
    def observed_verdict(self) -> Path:
        """An observer writes it for a job that could not write its own last verdict."""
        return self.path / "obituary.json"

    @property
    def packages(self) -> Path:
        return self.path / "packages.json"

    @property
    def result(self) -> Path:
        return self.path / "result.pkl"

    @property
    def notes(self) -> Path:
        """The supervisor writes here what the console must say."""
        return self.path / NOTES

    @property
    def starts(self) -> Path:
        return self.path / "starts.jsonl"

    @property
    def services(self) -> Path:
        """Each line is the status of a service's copy, as a JSON object."""
        return self.path / "services.jsonl"

    @property
    def has_paused(self) -> Path:
        """The file is there once a rank has waited in a debugger, so that readers need not list the ranks' records."""
        return self.path / "has-paused"

    @property
    def holding(self) -> Path:
        """A hold's queue says here what its allocation has, and what runs in it."""
        return self.path / "holding.json"

    @property
    def stalls(self) -> Path:
        """Each line is a stall report, as a JSON string."""
        return self.path / "stalls.jsonl"

    @property
    def stall(self) -> Path:
        """The file is there for as long as the stall lasts that was last reported."""
        return self.path / "stall.json"

    @property
    def progress(self) -> Path:
        return self.path / "progress.json"

    @property
    def findings_record(self) -> Path:
        """Each line is a finding of the training checks, as a JSON object."""
        return self.path / "findings.jsonl"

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
    def profile(self) -> Path:
        return self.path / "profile.json"

    @property
    def profile_request(self) -> Path:
        """The file holds the number of seconds."""
        return self.path / "profile.request"

    @property
    def ranks(self) -> Path:
        return self.path / "ranks"

    def log(self, rank: int, stream: str) -> Path:
        """`stream` is out, err, traceback or times."""
        return self.path / f"rank{rank}.{stream}"

    def service_log(self, label: str, stream: str = "out") -> Path:
        """`stream` is out, which has stderr too, or times."""
        return self.path / f"service-{label}.{stream}"

    def of_rank(self, rank: int, record: str) -> Path:
        return self.ranks / f"{rank}.{record}"

    def rank_records(self) -> dict[str, set[int]]:
        """Return, for each kind of record, the ranks that have one."""
        found = defaultdict(set)
        for name in files.listing(self.ranks, rf"{_NUMBER}\..+"):
            rank, _, record = name.partition(".")
            found[record].add(int(rank))
        return found

    def names(self) -> list[str]:
        return files.listing(self.path)

    def requested_stop(self, names: Collection[str]) -> Stop | None:
        """`names` is the folder's listing."""
        if self.cancel_request.name not in names:
            return None
        is_pruned = files.read_bytes(self.cancel_request) == Stop.PRUNE.value.encode()
        return Stop.PRUNE if is_pruned else Stop.CANCEL

    def has_started(self) -> bool:
        return self.record.name in self.names()

    def read(self, names: Collection[str] | None = None) -> Attempt | None:
        """`names` spares a listing, where the caller has one."""
        names = self.names() if names is None else names
        return files.read_if_whole(Attempt, self.record) if self.record.name in names else None

    def placements(self) -> dict[int, Placement]:
        found = {
            r: files.read_if_whole(Placement, self.of_rank(r, "placement")) for r in self.rank_records()["placement"]
        }
        return {rank: found_one for rank, found_one in sorted(found.items()) if found_one}

    def outcome(self, rank: int, job_key: str) -> Outcome | None:
        """A rank of a run that once had this folder may have woken up and written here."""
        found = files.read_if_whole(Outcome, self.of_rank(rank, "outcome"))
        return found if found and found.job_key in ("", job_key) else None

    def findings(self, names: Collection[str] | None = None) -> list[Finding]:
        """`names` spares a listing, where the caller has one."""
        names = self.names() if names is None else names
        if self.findings_record.name not in names:
            return []
        return files.decode_lines(Finding, files.read_bytes(self.findings_record))

    def own_verdict(self) -> Verdict | None:
        return self.verdict({self.verdict_record.name}.intersection(self.names()))

    def verdict(self, names: Collection[str] | None = None) -> Verdict | None:
        names = self.names() if names is None else names
        try:
            own = files.read(Verdict, self.verdict_record) if self.verdict_record.name in names else None
            if (own is None or own.again) and self.observed_verdict.name in names:
                return files.read(Verdict, self.observed_verdict)
            return own
        except files.Damaged as damage:
            return Verdict(State.UNKNOWN, note=f"{damage} Or `resume` runs the job again.")


def _any_of(numbers: Collection[int]) -> str:
    """Return a pattern for at least these numbers. A narrow one spares a job the parsing of a whole sweep's names."""
    return f"({'|'.join(map(str, numbers))})" if 0 < len(numbers) <= _MOST_IN_PATTERN else _NUMBER


def real(path: str | os.PathLike[str]) -> Path:
    """Return the path with its links followed. `Path.resolve` raises RuntimeError for a loop of links."""
    return Path(os.path.realpath(path))


def shown(path: Path) -> str:
    """Return a path as the user would type it."""
    with contextlib.suppress(ValueError, FileNotFoundError):
        return str(path.relative_to(Path.cwd()))
    return str(path)
