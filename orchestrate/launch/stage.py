"""How a launch with `--after` or `--each` becomes a stage. `driver/stage_start.py` starts it later."""

import shlex
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import NoReturn

from orchestrate.backends import stage_status
from orchestrate.console.screen import Screen
from orchestrate.launch import drivers, own_copy
from orchestrate.launch.request import LaunchRequest, ResumeRequest
from orchestrate.runs import files, find, locks, upgrade
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.locks import Lock, Role
from orchestrate.runs.records import Job, Stage
from orchestrate.util import processes, system
from orchestrate.util.configs import key_of, quoted
from orchestrate.util.errors import Refused
from orchestrate.util.words import command_name


class Deferred(BaseException):
    """Carries a launch that has become a stage, with its lock, out of Hydra and the user's program."""

    def __init__(self, lock: Lock, detach: bool) -> None:
        self.lock = lock
        self.detach = detach


def with_awaited(request: LaunchRequest) -> LaunchRequest:
    """Return the request with the folders of the runs that it names, and with those that it has to wait for."""
    asked = request.stage
    if "" in asked.runs:
        raise Refused("--after and --each need a run's name or folder, and one of them is empty.")
    after = find.find(asked.after) if asked.after else None
    each = find.find(asked.each) if asked.each else None
    runs = [run for run in (after, each) if run]
    for run in runs:
        if not run.waiting_stage():
            run.require_jobs()
    if each:  # The parents' configs get into ours.
        each.require_ours()
    must_wait = (after and stage_status.obstacle([str(after.path)])) or (each and not stage_status.has_ended(each))
    if must_wait and request.into:
        raise Refused("--into cannot wait for another run. `wait` for that first, or leave out --into.")
    found = replace(
        asked,
        after=str(after.path) if after else None,
        each=str(each.path) if each else None,
        awaited=[str(run.path) for run in runs] if must_wait else [],
    )
    return replace(request, stage=found)


def defer(lock: Lock, request: LaunchRequest, jobs: list[Job], launch: int, detach: bool) -> NoReturn:
    """Record the stage, with a request that means the same later, whatever is edited meanwhile."""
    run = lock.run
    awaited = request.stage.awaited
    overrides = [override for override in request.overrides if key_of(override) != "hydra.sweep.dir"]
    overrides.append(f"hydra.sweep.dir={quoted(str(run.path))}")
    due = replace(request.stage, awaited=[], folder=str(run.path))
    later = replace(request, overrides=overrides, name=run.read().name, stage=due, origin=None)
    if request.experiment:
        lock.write(run.stage_experiment, Path(request.experiment).read_bytes())
        later = replace(later, experiment=str(run.stage_experiment))
    known = [] if request.stage.each or request.search else jobs
    stage = Stage(
        awaited,
        launch,
        points=[job.overrides for job in known],
        dirs=[job.dir for job in known],
        example=jobs[0].overrides,
        notify=jobs[0].settings.notify,
        request=asdict(later),
        created={path: RunFolder(path).read().created for path in awaited},
    )
    run.allow_more_jobs()
    lock.write(run.stage_record, stage)
    raise Deferred(lock, detach)


def request_of(stage: Stage) -> LaunchRequest:
    return files.decode(LaunchRequest, upgrade.stage_request(stage.request))


def changed(stage: Stage, resume: ResumeRequest) -> Stage:
    """Return the stage as `resume` is to take it up again."""
    request = request_of(stage)
    keys = set(map(key_of, resume.overrides))
    overrides = [*(override for override in request.overrides if key_of(override) not in keys), *resume.overrides]
    request = replace(request, backend=resume.backend or request.backend, overrides=overrides)
    if resume.backend or resume.inside:
        request = replace(request, inside=resume.inside)
    return replace(stage, request=asdict(request), error="", has_current_code=resume.current_code)


def hand_over(lock: Lock, detach: bool, env: Mapping[str, str]) -> None:
    """Have a driver wait, or wait in this process. Either needs a new interpreter, without the user's program.

    The lock is kept until that has the sweep lock, so that the run is never without a sign of life.
    """
    run = lock.run
    stage = run.waiting_stage()
    assert stage
    locks.release_own(run, Role.SWEEP)  # Taken to check a search, or to wait until now.
    package = own_copy.make(run)
    if not detach:
        system.flush_output()
        processes.become(processes.engine_command("wait", run.path, package=package), env)
    with lock:
        driver = drivers.Started(run, package, drivers.STAGE, env)
        driver.wait_until_ready()
    driver.let_go()
    Screen().advise(
        f"{run} pending: {stage_status.obstacle(stage.awaited) or 'it is starting'}\n"
        f"  follow it: {command_name()} logs -f {shlex.quote(str(run))}\n"
        f"  cancel it: {command_name()} cancel {shlex.quote(str(run))}"
    )


def why_not_due(run: RunFolder) -> str | None:
    """Say so if the stage has been cancelled, or if another process has started it while this one seemed dead."""
    if run.job_numbers():
        return f"{run} was started by another command while it waited"
    if run.takes_no_more_jobs():
        return f"{run} was cancelled while it waited"
    return None
