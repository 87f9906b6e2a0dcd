"""What the supervisor needs from the backend on which its job runs."""

import os
import shlex
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job, Stop
from orchestrate.runs.settings import Settings
from orchestrate.util import processes, system

KILL_NOW = signal.SIGQUIT  # A queue sends this to a supervisor that is to wait for no rank.


class Allocation(ABC):
    job_id: str
    handle: str | None = None  # The allocation's name, if other jobs share it.
    keeper_pid: int | None = None  # A child of `start` that outlives its guards, and serves the next attempt too.
    time_limit_s: float | None = None  # A limit that the supervisor has to enforce.
    has_distant_console = True  # The console sees the job's files over a network, and needs news of their growth.
    starts_guards_itself = False  # Each child of `start` is one guard on this host, or that guard's wrapper.
    starts_ranks_cold = True  # No process has torch loaded yet.
    sends_warnings = True  # A scheduler warns of the time limit, and may ask the ranks to stop without telling us.

    @abstractmethod
    def start(
        self, folder: AttemptFolder, in_child: Callable[[], None], variables: Mapping[str, str]
    ) -> dict[int, list[int]]:
        """Start the guards, and return each child process with the ranks that end with it.

        Each child must call `in_child` first. That sets the `variables` by which a guard finds the supervisor.
        """

    def start_service(self, job: Job, own_node: int | None, arguments: list[str], in_child: Callable[[], None]) -> int:
        """Start the guard of one copy of a service, and return the child process that stands for it.

        `own_node` counts the nodes beyond the ranks'. An allocation that has any must start their guards itself.
        """
        from orchestrate.job.guard.service import guard

        assert own_node is None
        settings = job.settings

        def become_guard() -> int:
            in_child()
            os.setsid()
            if settings.wrapper or (settings.python and self.sends_warnings):  # `python` is a key for the cluster only.
                processes.become(guard_command(settings, *arguments, role="service"), {**os.environ, **job.env})
            return guard.main(*arguments)

        return processes.fork(become_guard, system.ORPHANED)

    def signals_every_process(self) -> bool:
        """Return whether the scheduler's signals reach all processes of a job, and not only those that it started."""
        return False

    def warning_delay_s(self) -> float:
        """Return by how much the time-limit warning that has just come is too early."""
        return 0

    def is_being_ended(self) -> bool:
        """Return whether the scheduler is ending the allocation. Its signal may reach the guards before us."""
        return False

    def classify_stop(self, stop: Stop, has_saved: bool) -> tuple[Stop, bool]:
        """Return the true reason for a stop, and whether the job will be started again."""
        return stop, False

    def exclude(self, host: str) -> tuple[bool, str]:
        """Keep the run off a host that has failed. Return whether a restart needs a new allocation, and a note."""
        return False, ""

    def lost_node(self) -> str | None:
        """Return a node without which the job cannot restart here, and which nothing will bring back."""
        return None

    def requeue(self) -> None:
        """Start the job again in a new allocation. The verdict is on record by now."""
        return


def may_time_out_again(run: RunFolder, job: Job) -> bool:
    """Return whether a job that has just reached its time limit has a retry left."""
    verdicts = [each.verdict() for each in run.attempts_of(job) if each.number >= job.first_attempt]
    return sum(1 for verdict in verdicts if verdict and verdict.stop is Stop.TIMEOUT) < job.settings.max_num_timeout


def guard_command(settings: Settings, *arguments: object, role: str = "guard") -> list[str]:
    """The user's `wrapper` and `python` are shell text. Our own arguments stay as they are."""
    command = processes.engine_command(role, *arguments)
    if not (settings.wrapper or settings.python):
        return command
    return [
        "bash",
        "--norc",
        "-c",
        f"exec {settings.wrapper or ''} {settings.python or 'python'} {shlex.join(command[1:])}",
    ]
