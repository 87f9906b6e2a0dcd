"""Runs in the waiter, which waits for a stage's earlier runs, and then makes its launch from the snapshot."""

import contextlib
import os
from dataclasses import replace

from orchestrate.plan import stages
from orchestrate.plan.request import Request
from orchestrate.runs import files, leads
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.leads import Lead, Role
from orchestrate.runs.records import Stage
from orchestrate.study import launching, notifying, waiting
from orchestrate.util import interrupts
from orchestrate.util.errors import Refused, exit_on_refusal


def main(path: str, mode: str) -> int:
    interrupts.note_them()
    run = RunFolder(path)
    with exit_on_refusal(os_errors=False):
        if (sweep := leads.take(run, Role.SWEEP)) is None:
            raise Refused(f"another process waits to start {run}.")
        with sweep:
            if turn := leads.own(run, Role.TURN):  # The command has become this process.
                turn.release()
            if stage := stages.unstarted(run):
                waiting.wait(sweep, stage, is_attached=mode == waiting.FOREGROUND)
                _start(sweep, stage, detach=mode == waiting.BACKGROUND)
    return 0


def _start(sweep: Lead, stage: Stage, detach: bool) -> None:
    """Make the launch. If that fails before it has any job, the stage's record says why."""
    run, launch = sweep.run, sweep.run.launch(stage.launch)
    code = None if stage.has_current_code else str(launch.path)
    request = replace(files.decode(Request, stage.request), code=code, detach=detach, is_from_api=detach)
    try:
        with exit_on_refusal():
            if problem := stages.replaced(run, stage):
                raise Refused(f"{problem}.")
            os.chdir(launch.program().cwd)
        launching.launch(request)
    except (Exception, SystemExit) as error:
        is_interrupted = getattr(error, "code", None) == 130
        if stages.unstarted(run) and not (is_interrupted or stages.is_cancelled(run)):
            message = str(error) if isinstance(error, Refused) else getattr(error, "message", None)
            message = message or f"its program ended with {error!r}. `logs` shows what it wrote."
            with contextlib.suppress(OSError, leads.Lost):
                sweep.write(run.stage_record, replace(stage, error=message))
                notifying.of_stage(run, stage.notify, message)
        raise
