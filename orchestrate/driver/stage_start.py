"""The step that waits for a stage's earlier runs, and then makes its launch from the snapshot.

A command that stays attached to its stage takes this step itself, in a new interpreter.
"""

import contextlib
import os
import signal
from dataclasses import replace

from orchestrate import backends
from orchestrate.backends import stage_status
from orchestrate.console.screen import Screen
from orchestrate.driver import notifying
from orchestrate.driver.steps import Step
from orchestrate.launch import stage as stages
from orchestrate.launch import start
from orchestrate.runs import ledger, locks
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Stage
from orchestrate.util import interrupts
from orchestrate.util.clock import Backoff
from orchestrate.util.errors import Refused, exit_on_refusal

_CANCEL_POLL_S = 1


def attached(path: str) -> int:
    """The rest of a command whose launch has to wait."""
    interrupts.note_them()
    run = RunFolder(path)
    with exit_on_refusal(os_errors=False):
        step = StageStart(run, is_attached=True)
        with step.lock:
            locks.release_own(run, locks.Role.SUBMIT)  # The command has kept it, so that the run never seemed dead.
            try:
                with interrupts.handled_by(signal.default_int_handler):
                    while step.advance():
                        step.backoff.sleep()
            except KeyboardInterrupt:
                _leave(run, step.stage)
                raise
            if step.program is None:
                return 1
            step.program()
    return 0


def _leave(run: RunFolder, stage: Stage) -> None:
    """Ctrl-C ends a local run, while one on Slurm lives on."""
    if backends.create(stage.request["backend"]).runs_on_this_machine:
        run.forbid_more_jobs()
    else:
        stages.hand_over(ledger.lock_run(run), detach=True, env=os.environ)


class StageStart(Step):
    def __init__(self, run: RunFolder, is_attached: bool) -> None:
        super().__init__(run, Backoff(_CANCEL_POLL_S, shortest_s=0.2))
        lock = locks.take(run, locks.Role.SWEEP)
        stage = run.waiting_stage()
        if lock is None or stage is None:
            raise Refused(f"another process waits to start {run}, or has started it.")
        self.lock = lock
        self.stage = stage
        self._is_attached = is_attached
        self._readings = stage_status.backoff_for(stage)
        self._obstacle: str | None = None

    def wake(self) -> None:
        """New jobs mean that the wait is over."""

    def advance(self) -> bool:
        run = self._run
        if run.is_gone():
            raise Refused(f"the run folder {run} was moved or deleted, so its jobs will not start.")
        if reason := stages.why_not_due(run):
            Screen().say(reason)
            self.lock.release()
            return False
        if self._obstacle and not self._readings.is_due():
            return True
        try:
            self.lock.renew()
        except locks.Lost as lost:
            Screen().say(str(lost))
            return False
        obstacle = stage_status.obstacle(self.stage.awaited)
        self._readings.note_poll()
        if obstacle is None or stage_status.replaced(run, self.stage):
            self.program = self._launch
            return False
        if self._is_attached and obstacle != self._obstacle:
            Screen().say(f"{run} pending: {obstacle}")
        self._obstacle = obstacle
        return True

    def _launch(self) -> None:
        """If the launch fails before it has any job, the stage's record says why."""
        run = self._run
        stage = self.stage
        launch = run.launch(stage.launch)
        request = stages.request_of(stage)
        target = replace(request.target, snapshot=None if stage.has_current_code else str(launch.path))
        try:
            with exit_on_refusal():
                if problem := stage_status.replaced(run, stage):
                    raise Refused(f"{problem}.")
                os.chdir(launch.program().cwd)
            with exit_on_refusal(os_errors=False):
                start.launch(replace(request, target=target, detach=not self._is_attached))
        except (Exception, SystemExit) as error:
            is_interrupted = getattr(error, "code", None) == 130
            if run.waiting_stage() and not (is_interrupted or run.takes_no_more_jobs()):
                message = getattr(error, "message", None)
                message = message or f"its program ended with {error!r}. `logs` shows what it wrote."
                with contextlib.suppress(OSError, locks.Lost):
                    self.lock.write(run.stage_record, replace(stage, error=message))
                    notifying.of_stage(run, stage.notify, message)
            raise
