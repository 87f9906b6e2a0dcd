"""What a step of the driver is, and the two short ones: feeding Slurm, and ending a sweep for Hydra's callbacks."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from orchestrate import backends
from orchestrate.backends import control
from orchestrate.runs import files, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State
from orchestrate.util.clock import Backoff
from orchestrate.util.errors import Refused
from orchestrate.util.system import ProcessId

LONGEST_LOCAL_PAUSE_S = 3


class Step(ABC):
    def __init__(self, run: RunFolder, backoff: Backoff) -> None:
        self.backoff = backoff
        self.has_work = True
        self.program: Callable[[], None] | None = None  # Set when the step's last act, which runs the program, is due.
        self._run = run
        self._has_begun = False
        self._last_error = ""

    @abstractmethod
    def advance(self) -> bool:
        """Do what can be done now. Return whether anything is left to wait for."""

    def wake(self) -> None:
        """Called when the command has submitted more."""
        self.has_work = True

    def is_due(self) -> bool:
        return not self._has_begun or self.backoff.is_due()

    def advance_safely(self) -> None:
        """The disk may be full, or the file server away. The jobs may well outlast that, and so do the other steps."""
        self._has_begun = True
        try:
            self.has_work = self.advance()
        except (OSError, Refused) as error:
            if str(error) != self._last_error:
                files.append(self._run.driver_log, f"trying again later: {error}")
            self._last_error = str(error)
        self.backoff.note_poll()


class Feeding(Step):
    """Submits the jobs for which the scheduler had no room. Their records name this process as their owner."""

    def __init__(self, run: RunFolder, package: Path) -> None:
        super().__init__(run, Backoff(longest_s=60, shortest_s=2, share=0.5))
        self._package = package
        self._backend = functools.cache(backends.create)
        self._has_fed = False

    def wake(self) -> None:
        super().wake()
        self.backoff.reset()

    def advance(self) -> bool:
        me = ProcessId.own()
        while True:
            # A job that has been cancelled has a verdict, and one that was then resumed has another owner.
            live = [each.job for each in status.read_all(self._run).values() if each.verdict is None]
            waiting = [job for job in live if job.owner == me]
            if not waiting:
                break
            self._has_fed = True
            if not self._backend(waiting[0].backend).submit_more(self._run, waiting, self._package):
                return True
            self.backoff.reset()
        if self._has_fed:
            self._run.waiting.unlink(missing_ok=True)
        return False


class SweepEnd(Step):
    """Fires Hydra's `on_multirun_end` for a sweep whose command has not stayed, once all its jobs have completed."""

    def __init__(self, run: RunFolder) -> None:
        super().__init__(run, Backoff(LONGEST_LOCAL_PAUSE_S, shortest_s=0.2))

    def advance(self) -> bool:
        live_backends = set()
        is_left_to_command = False
        for launch, due in self._run.due_sweep_ends().items():
            if due.command and due.command.alive():
                is_left_to_command = True
                continue
            statuses = control.survey(self._run, due.jobs)
            if all(each.state is State.COMPLETED for each in statuses):
                self.program = functools.partial(self._fire, launch)
                return False
            live_backends |= {each.job.backend for each in statuses if each.verdict is None}
        self.backoff.longest_s = max(LONGEST_LOCAL_PAUSE_S, control.longest_pause_s(live_backends))
        return is_left_to_command or bool(live_backends)

    def _fire(self, launch: int) -> None:
        from orchestrate.launch import sweep_callbacks

        sweep_callbacks.fire(self._run.launch(launch))
