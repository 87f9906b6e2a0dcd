"""How a launch with `--after` or `--each` becomes a stage, and how that waits."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

from orchestrate import backends
from orchestrate.console.screen import Screen
from orchestrate.plan import stages
from orchestrate.plan.request import Request, Resumption
from orchestrate.runs import files, find, leads, ledger
from orchestrate.runs.folder import RunFolder, relocate
from orchestrate.runs.leads import Lead, Role
from orchestrate.runs.records import Stage
from orchestrate.util import interrupts, processes, system
from orchestrate.util.errors import Refused
from orchestrate.util.words import command_name, key_of, quoted

FOREGROUND, BACKGROUND = "foreground", "background"
_CANCEL_POLL_S = 1


def with_awaited(request: Request) -> Request:
    """Return the request with the folders of the runs that it names, and with those that it has to wait for."""
    if "" in (request.after, request.each):
        raise Refused("--after and --each need a run's name or folder, and one of them is empty.")
    after, each = (find.find(word) if word is not None else None for word in (request.after, request.each))
    runs = [run for run in (after, each) if run]
    for run in runs:
        if not stages.unstarted(run):
            run.require_jobs()
    if each:  # Its configs get into ours.
        each.require_ours()
    must_wait = (after and stages.obstacle([str(after.path)])) or (each and not stages.has_ended(each))
    if must_wait and request.into:
        raise Refused("--into cannot wait for another run. `wait` for that first, or leave out --into.")
    awaited = [str(run.path) for run in runs if must_wait]
    return replace(
        request, after=str(after.path) if after else None, each=str(each.path) if each else None, awaited=awaited
    )


def record(turn: Lead, request: Request, stage: Stage) -> None:
    """Record the stage with a request that means the same later, whatever is edited meanwhile."""
    run = turn.run
    overrides = [override for override in request.overrides if key_of(override) != "hydra.sweep.dir"]
    overrides.append(f"hydra.sweep.dir={quoted(str(run.path))}")
    later = replace(request, overrides=overrides, name=run.read().name, awaited=[], stage=str(run.path), origin=None)
    if request.experiment:
        turn.write(run.stage_experiment, Path(request.experiment).read_bytes())
        later = replace(later, experiment=str(run.stage_experiment))
    run.stage_cancel_request.unlink(missing_ok=True)
    turn.write(run.stage_record, replace(stage, request=asdict(later)))


def changed(stage: Stage, resumption: Resumption) -> Stage:
    """Return the stage as `resume` is to take it up again."""
    request = files.decode(Request, stage.request)
    keys = set(map(key_of, resumption.overrides))
    overrides = [*(override for override in request.overrides if key_of(override) not in keys), *resumption.overrides]
    request = replace(request, backend=resumption.backend or request.backend, overrides=overrides)
    return replace(stage, request=asdict(request), error="", has_current_code=resumption.current_code)


def hand_over(turn: Lead, detach: bool, env: Mapping[str, str], is_from_api: bool = False) -> None:
    """Start the waiter, or become it. It needs a new interpreter, which has not imported the user's program.

    The turn is kept until the waiter has its own lead, so that the run is never without a sign of life.
    """
    run, stage = turn.run, stages.unstarted(turn.run)
    assert stage
    if sweep := leads.own(run, Role.SWEEP):  # This process has checked a search, or has been the waiter so far.
        sweep.release()
    package = system.PACKAGE
    if not stage.has_current_code:
        package = Path(relocate(str(package), run.launch(stage.launch).copies()))
    command = processes.engine_command("stage", run.path, BACKGROUND if detach else FOREGROUND, package=package)
    if not detach:
        system.flush_output()
        processes.become(command, env)
    with turn, run.stage_log.open("w") as log:
        waiter = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, start_new_session=True
        )
        while not leads.holder(run, Role.SWEEP):
            if waiter.poll() is not None:
                raise Refused(f"nothing waits to start {run}: {files.tail(run.stage_log)}\nTry `resume`.")
            time.sleep(0.02)
    if not is_from_api:
        screen = Screen()
        screen.say(f"{run} pending: {stages.obstacle(stage.awaited) or 'it is starting'}")
        screen.say(f"  follow it: {command_name()} logs -f {run}\n  cancel it: {command_name()} cancel {run}")


def wait(sweep: Lead, stage: Stage, is_attached: bool) -> None:
    """Return once the awaited runs have completed or been replaced. Exit if the stage is cancelled or interrupted."""
    try:
        with interrupts.handled_by(signal.default_int_handler):
            _wait(sweep, stage, is_attached)
    except KeyboardInterrupt:
        if is_attached and not backends.create(stage.request["backend"]).runs_on_this_machine:  # A Slurm run lives on.
            hand_over(ledger.lead(sweep.run), detach=True, env=os.environ)
        elif is_attached:
            sweep.run.stage_cancel_request.touch()
        raise


def _wait(sweep: Lead, stage: Stage, is_attached: bool) -> None:
    run, began, due, said = sweep.run, time.monotonic(), 0.0, ""
    while True:
        if run.is_gone():
            raise Refused(f"the run folder {run} was moved or deleted, so its jobs will not start.")
        exit_unless_due(run)
        if time.monotonic() >= due:
            sweep.renew()
            obstacle = stages.obstacle(stage.awaited)
            if obstacle is None or stages.replaced(run, stage):
                return
            if is_attached and obstacle != said:
                Screen().say(f"{run} pending: {obstacle}")
            said, due = obstacle, time.monotonic() + stages.pause_s(stage, time.monotonic() - began)
        time.sleep(min(_CANCEL_POLL_S, max(0, due - time.monotonic())))


def exit_unless_due(run: RunFolder) -> None:
    """Exit if the stage has been cancelled, or if another process has started it while this one seemed dead."""
    if stages.is_cancelled(run) or run.job_numbers():
        Screen().say(f"{run} was {'started by another command' if run.job_numbers() else 'cancelled'} while it waited")
        raise SystemExit(1)
