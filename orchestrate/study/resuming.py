"""`resume`: plans the jobs that did not complete again, each into its own folder."""

import os
from dataclasses import asdict, replace
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrate import backends
from orchestrate.backends import control, sizes
from orchestrate.backends.protocol import Backend, Sizing
from orchestrate.console.screen import Screen
from orchestrate.hydra import schema
from orchestrate.plan import claim, experiment, program, snapshot, stages
from orchestrate.plan.request import Request, Resumption, SearchRequest
from orchestrate.runs import find
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job, State
from orchestrate.runs.settings import Settings
from orchestrate.study import steps, waiting
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean


def resume(request: Resumption) -> RunFolder:
    """Plan, submit and, unless detached, follow. Exit with 1 if a job does not complete."""
    run = find.find(request.run)
    _changes(request.overrides)
    if found := stages.standing(run):
        _wait_again(run, found, request)
        return run
    run.require_jobs()
    with claim.take(run, run.read().name) as turn:
        plan, is_complete = _plan(run, request)
        submission = plan and steps.submit(plan, turn)
    verdicts = steps.see_through(plan, submission) if plan and submission else {}
    if not (is_complete and steps.all_completed(verdicts)):
        raise SystemExit(1)
    return run


def _wait_again(run: RunFolder, found: stages.Standing, request: Resumption) -> None:
    """Give a stage that has not started a new waiter."""
    if found.state.live:
        raise Refused(f"{run} is live, and will start by itself: {found.note}.")
    if request.jobs is not None:
        raise Refused(f"{run} has not started, so it can only be resumed whole. Name no job.")
    with claim.take(run, run.read().name) as turn:
        turn.write(run.stage_record, waiting.changed(found.stage, request))
        run.stage_cancel_request.unlink(missing_ok=True)
        find.remember(run)
        waiting.hand_over(turn, request.detach, os.environ, request.is_from_api)


def _plan(run: RunFolder, request: Resumption) -> tuple[steps.Plan | None, bool]:
    """Return the plan, if there is anything to run, and whether it has all the jobs that are wanted."""
    screen = Screen()
    unfinished = [each for each in control.survey(run, request.jobs) if _is_wanted(each.state, request)]
    if not unfinished:
        screen.say(f"nothing to resume: {'those' if request.jobs else 'the'} jobs of {run} have completed")
    for each in unfinished:
        if each.is_damaged:
            screen.say(f"job {each.job.number} cannot be resumed: {each.reason} Or launch it anew.", alarm=True)
    jobs = [each.job for each in unfinished if not each.is_damaged]
    if not jobs:
        return None, not unfinished
    backend = backends.create(request.backend or jobs[0].backend)
    plan = steps.Plan(run, backend, prepared(run, jobs, request, backend), len(run.job_numbers()) > 1, request.detach)
    return replace(plan, has_todays_code=False, is_from_api=request.is_from_api), len(jobs) == len(unfinished)


def _is_wanted(state: State, request: Resumption) -> bool:
    """A pruned job goes on only if it is named."""
    return not state.is_done or (state is State.PRUNED and request.jobs is not None)


def as_search(request: Resumption) -> Request | None:
    """Return the launch that goes on with the run's search, if the run has one and no job is named."""
    run = find.find(request.run)
    if request.jobs is not None or not run.search() or stages.unstarted(run):
        return None
    run.require_jobs()
    _changes(request.overrides)
    backend = request.backend or run.job(run.job_numbers()[-1]).backend
    search = SearchRequest(trials=0)
    launch = Request(backend, request.overrides, into=str(run.path), search=search, resumption=request)
    return replace(launch, detach=request.detach, is_from_api=request.is_from_api)


def prepared(run: RunFolder, jobs: list[Job], request: Resumption, backend: Backend) -> list[Job]:
    """Return the jobs, checked and ready to be submitted again."""
    changes = _changes(request.overrides)
    before, jobs = jobs, [_changed(job, changes, backend, len(jobs)) for job in jobs]
    for old, new in dict.fromkeys((str(old.size), str(new.size)) for old, new in zip(before, jobs, strict=True)):
        if old != new:
            Screen().say(f"what ran as {old} goes on as {new}")
    for launch in {job.launch for job in jobs}:
        if not os.path.isdir(cwd := run.launch(launch).program().cwd):
            raise Refused(f"the run was launched from {cwd}, which is gone. Put it back, or link to it.")
    backend.check(run, jobs)
    find.remember(run)
    launches = {job.launch: job for job in jobs}
    chosen = {number: _launch_for(run, job, request.current_code) for number, job in launches.items()}
    return [_from_launch(job.with_handle(None), chosen[job.launch]) for job in jobs]


def _launch_for(run: RunFolder, job: Job, current_code: bool) -> int | None:
    """Return the launch whose snapshot the job is to run. Today's code gets a new one, or else there is none."""
    launch = run.launch(job.launch)
    found = launch.program()
    if found.snapshot and not current_code:
        return job.launch
    if not current_code:
        Screen().say("this run was started at once or without a snapshot, so it resumes with today's code")
    if job.settings.snapshot is False or launch.with_code() is None:
        return None
    try:
        code = snapshot.survey(
            found, job.settings.snapshot_max_mb, snapshot.Wanted(job.overrides), bool(found.snapshot)
        )
    except (Refused, OSError):
        if found.snapshot:
            raise
        return None
    return program.record_again(run, launch, code)


def _from_launch(job: Job, launch: int | None) -> Job:
    if launch is None:
        return replace(job, use_snapshot=False)
    return replace(job, launch=launch, use_snapshot=True)


def _changes(overrides: list[str]) -> dict[str, Any]:
    """Return the launcher keys to change, with values of the right types."""
    known = OmegaConf.structured(schema.of("any"))
    keys = []
    for override in OverridesParser.create().parse_overrides(list(map(experiment.checked, overrides))):
        key = override.key_or_group.removeprefix("hydra.launcher.")
        if key == override.key_or_group or override.is_sweep_override():
            raise Refused(
                f"resume can set hydra.launcher keys only, not '{override.input_line}'. "
                "For the same job with another value, launch with --from JOB_DIR; add --continue to keep its progress."
            )
        keys.append(key.partition(".")[0])
        if keys[-1] not in known:
            raise Refused(f"hydra.launcher has no key '{keys[-1]}'.{did_you_mean(keys[-1], known)}")
        try:
            OmegaConf.update(known, key, override.value())
        except OmegaConfBaseException as error:
            raise Refused(f"{override.input_line}: {str(error).splitlines()[0]}") from None
    values: Any = OmegaConf.to_container(known)
    return {key: values[key] for key in keys}


def _changed(job: Job, changes: dict[str, Any], backend: Backend, count: int) -> Job:
    """A job keeps its size and its threads unless told otherwise, as its results depend on both."""
    extra = job.settings.additional_parameters | changes.get("additional_parameters", {})
    settings = Settings.checked(asdict(job.settings) | changes | {"additional_parameters": extra})
    keeps_size = backend.name == job.backend and not changes.keys() & {*sizes.SIZE_KEYS, "cpus_per_task"}
    sizing = Sizing(count, changes, set(sizes.SIZE_KEYS) - changes.keys(), job.size if keeps_size else None)
    size = backend.size(settings, sizing)[0]
    if job.size.ranks == 1 < size.ranks and changes.keys().isdisjoint(sizes.SIZE_KEYS):  # It may not be distributed.
        alone = Sizing(count, {*changes, "tasks_per_node"}, set(sizes.SIZE_KEYS) - {"tasks_per_node"})
        size = backend.size(replace(settings, tasks_per_node=1), alone)[0]
    return replace(job, backend=backend.name, settings=settings, size=size, typed=[*job.typed, *changes])
