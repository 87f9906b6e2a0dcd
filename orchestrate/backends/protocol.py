"""What a backend must do. The methods that have a body are optional."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from orchestrate.util.errors import Refused

if TYPE_CHECKING:  # The command starts a backend before it imports anything else.
    from orchestrate.backends.submitit_job import QueuedJob
    from orchestrate.runs.folder import RunFolder
    from orchestrate.runs.records import Job, Program, Size, Verdict
    from orchestrate.runs.settings import Settings
    from orchestrate.runs.status import JobStatus

_DEFAULT_SLOTS = 4


@dataclass(frozen=True)
class Sizing:
    """What bears on a job's size, beside its settings."""

    jobs: int  # How many jobs are submitted together.
    typed: Collection[str] = ()  # Settings from the command line, which are never changed.
    from_file: Collection[str] = ()  # Settings that may have been meant for a larger machine.
    before: Size | None = None  # The job had this size on this backend, and keeps it if it can.


@dataclass(frozen=True)
class WarmStart:
    """The program for whose ranks a process is to make imports in advance."""

    program: Program
    task: str = ""  # The `_target_` of the built-in app.
    variables: dict[str, str] = field(default_factory=dict)  # The job's own.
    copies: dict[str, str] = field(default_factory=dict)  # The snapshot, where there is one yet.

    @classmethod
    def of(cls, run: RunFolder, job: Job) -> WarmStart | None:
        from orchestrate.runs import starts

        program = run.launch(job.launch).program()
        if starts.ruled_out(job, program):
            return None
        return cls(program, job.task, job.env, run.copies_for(job))

    def has_use_for_config(self) -> bool:
        """Return whether a rank reads the job's config, which takes Hydra."""
        return self.program.kind != "script" or any("${" in argument for argument in self.program.argv)

    def opening(self) -> tuple[object, ...]:
        """Return what decides the program's first imports, as a rule."""
        program = self.program
        return program.target, program.runner, program.cwd, program.sys_path, self.task, self.variables


class Backend(Protocol):
    name: str  # The backend's key in `KINDS`.
    runs_on_this_machine: bool = False
    longest_pause_s: float = 30  # The console asks for `state` at least this often.

    @abstractmethod
    def size(self, settings: Settings, sizing: Sizing) -> tuple[Size, str | None]:
        """Return a job's ranks, GPUs and cores, and a note if those are fewer than it asks for."""

    @abstractmethod
    def check(self, run: RunFolder, jobs: list[Job]) -> None:
        """Raise Refused if the jobs could never run."""

    @abstractmethod
    def own(self, run: RunFolder, jobs: list[Job], package: Path) -> list[Job]:
        """Return the jobs as they are to be recorded, with the process that will start them as their owner."""

    @abstractmethod
    def submit(self, run: RunFolder, jobs: list[Job], package: Path) -> Submission:
        """See that `supervisor.supervise` is called for each recorded job, from that copy of our package."""

    @abstractmethod
    def state(self, run: RunFolder, live: Sequence[JobStatus]) -> list[JobStatus]:
        """Return the true status of jobs whose records say that they are pending or running. Write nothing."""

    @abstractmethod
    def cancel(self, run: RunFolder, live: Sequence[JobStatus]) -> None:
        """Withdraw jobs from the scheduler. A running one also finds the request in its run folder."""

    def submit_more(self, run: RunFolder, waiting: list[Job], package: Path) -> bool:
        """Submit some of the jobs that `submit` has left `unsubmitted`, if there is room. Return whether any went."""
        return False

    def prepare(self, likely: WarmStart | None) -> None:
        """Begin whatever takes long, or refuse, while the launch is still being planned."""
        return

    def as_typed(self) -> tuple[str, str | None]:
        """Return the key of `KINDS`, and the word after `--in`, that lead to this backend."""
        return self.name, None

    def note_opening(self) -> None:
        """The program has come to its `@hydra.main` call in this process, and may have set variables on its way."""
        return

    def why_cold(self, job: Job) -> str | None:
        """Say why nothing would be preloaded for this job, whatever its program."""
        return None

    def learn_from(self, run: RunFolder, job: Job, verdict: Verdict) -> Verdict:
        """Act on a verdict of `state` that is about to be recorded, and return it with a note on what was done."""
        return verdict

    def command_on(self, found: JobStatus, node: str) -> list[str]:
        """Return the start of a command that runs on one of a running job's hosts, or raise Refused."""
        raise Refused(f"job {found.job.number} runs on {node}. Log in there, or give --on {node}.")

    def why_no_gpu(self) -> str:
        """Say why a job that does not ask for the CPU has no GPU."""
        return "it asks for none. Set hydra.launcher.gpus_per_node, to 0 if that is meant"

    def preview(self, run: RunFolder, jobs: list[Job]) -> list[str]:
        """Return what a dry run shows beside its table."""
        return []

    def slots(self, job: Job) -> int:
        """Return how many trials of this size a search runs at once. With too many, none could learn from another."""
        parallelism = job.settings.array_parallelism
        return _DEFAULT_SLOTS if parallelism == type(job.settings).array_parallelism else parallelism

    def time_limit_min(self, job: Job) -> float | None:
        """Return for how long the job may run before it is stopped, or None without a limit."""
        return job.settings.timeout_min or None

    def starts_at_once(self, job: Job) -> bool:
        """A job that may start later needs a snapshot of the code."""
        return False

    def reports_own_end(self, job: Job) -> bool:
        """Return whether the job's end is sure to be recorded, so that no one need ask for its state."""
        return False


class Submission:
    """Jobs that a backend has taken. By default they live on when the command ends."""

    ends_with_command = False

    def __init__(
        self, jobs: list[Job], note: str = "", handles: Sequence[QueuedJob] = (), unsubmitted: Sequence[Job] = ()
    ) -> None:
        self.jobs = jobs
        self.note = note
        self.unsubmitted = unsubmitted  # The jobs for which the scheduler has no room yet.
        self.handles = {int(each.job_id): each for each in handles}  # A sweeper's results are read through these.

    def signal(self, signum: int) -> None:
        """Pass on a signal that the command has received. It is called only if `ends_with_command`."""

    def detach(self) -> None:
        """Let the jobs outlive the command."""

    def tend(self) -> None:
        """The console calls this in each round."""

    def trouble(self) -> str | None:
        """Return what has gone wrong with the backend itself, once the jobs have ended."""
        return None
