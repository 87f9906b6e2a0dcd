"""`resume`: plans the jobs that did not complete again, each into its own folder."""

import os
import re
from dataclasses import asdict, replace
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrate import backends
from orchestrate.backends import control, sizes, stage_status
from orchestrate.backends.protocol import Backend, Sizing
from orchestrate.console.screen import Screen
from orchestrate.launch import claim, drivers, experiment, own_copy, record, snapshot, stage, submit
from orchestrate.launch.hydra import schema
from orchestrate.launch.request import LaunchRequest, ResumeRequest, SearchRequest
from orchestrate.runs import find, heartbeats, holds, service_settings, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.locks import Lock
from orchestrate.runs.records import Job, State
from orchestrate.runs.settings import Settings
from orchestrate.util import gpus
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean

_ENV_SET = "hydra.job.env_set"


def resume(request: ResumeRequest) -> RunFolder:
    """Plan, submit and, unless detached, follow. Exit with 1 if a job does not complete."""
    run = find.find(request.run)
    request = _checked(request)
    if found := stage_status.of(run):
        _wait_again(run, found, request)
        return run
    run.require_jobs()
    if holds.is_hold(run) and control.survey(run)[0].state.live:
        raise Refused(f"{run} is a hold that has not ended. Launch into it with --in.")
    has_lost_driver = _replace_dead_driver(run)
    with _lock(run, may_be_live=has_lost_driver or _has_unsubmitted_jobs(run)) as lock:
        batch, is_complete = _plan(run, request)
        submission = batch and submit.submit(batch, lock)
    if batch and submission and request.detach:
        submit.detach(batch, submission)
    elif batch and submission:
        is_complete &= submit.all_completed(submit.follow(batch, submission))
    if not is_complete:
        raise SystemExit(1)
    return run


def _replace_dead_driver(run: RunFolder) -> bool:
    """Return whether there was one. What it has not sent goes out first, while the jobs are as it left them."""
    run.require_ours()
    if not heartbeats.dead_drivers(run):
        return False
    Screen().say(f"the process that watched {run} has died, so another takes its place")
    drivers.start(run, own_copy.make(run)).catch_up()
    return True


def _has_unsubmitted_jobs(run: RunFolder) -> bool:
    return any(each.verdict and each.verdict.note == status.NEVER_SUBMITTED.note for each in control.survey(run))


def _lock(run: RunFolder, may_be_live: bool) -> Lock:
    """The jobs that a dead driver has not submitted need not wait for those that it has."""
    if not may_be_live:
        return claim.take(run, run.read().name)
    lock = claim.join(run)
    with claim.released_on_error(lock):
        control.reconcile(run)
    return lock


def _wait_again(run: RunFolder, found: stage_status.StageStatus, request: ResumeRequest) -> None:
    """Give a stage that has not started a new driver."""
    if found.state.live:
        raise Refused(f"{run} is live, and will start by itself: {found.note}.")
    if request.jobs is not None:
        raise Refused(f"{run} has not started, so it can only be resumed as a whole. Leave out --job.")
    with claim.take(run, run.read().name) as lock:
        lock.write(run.stage_record, stage.changed(found.stage, request))
        run.allow_more_jobs()
        find.remember(run)
        stage.hand_over(lock, request.detach, os.environ)


def _plan(run: RunFolder, request: ResumeRequest) -> tuple[submit.Batch | None, bool]:
    """Return the batch, if there is anything to run, and whether it has all the jobs that are wanted."""
    screen = Screen()
    unfinished = [
        each for each in control.survey(run, request.jobs) if each.verdict and _is_wanted(each.state, request)
    ]
    if not unfinished:
        still = "" if status.is_finished(run) else ", or are live"
        screen.say(f"nothing to resume: {'those' if request.jobs else 'the'} jobs of {run} have completed{still}")
    for each in unfinished:
        if each.is_damaged:
            screen.say(f"job {each.job.number} cannot be resumed: {each.reason} Or launch it again.", alarm=True)
    jobs = [each.job for each in unfinished if not each.is_damaged]
    if not jobs:
        return None, not unfinished
    backend = backends.choose_again(jobs[0], request.backend, request.inside)
    batch = submit.Batch(run, backend, prepared(run, jobs, request, backend), is_sweep=len(run.job_numbers()) > 1)
    return batch, len(jobs) == len(unfinished)


def _is_wanted(state: State, request: ResumeRequest) -> bool:
    """A pruned job resumes only if it is named."""
    return not state.is_done or (state is State.PRUNED and request.jobs is not None)


def as_search(request: ResumeRequest) -> LaunchRequest | None:
    """Return the launch that resumes the run's search, if the run has one and no job is named."""
    run = find.find(request.run)
    if request.jobs is not None or not run.search() or run.waiting_stage():
        return None
    run.require_jobs()
    request = _checked(request)
    _replace_dead_driver(run)
    backend, inside = backends.choose_again(run.job(run.job_numbers()[-1]), request.backend, request.inside).as_typed()
    search = SearchRequest(trials=0, resume=request)
    return LaunchRequest(
        backend, request.overrides, detach=request.detach, inside=inside, into=str(run.path), search=search
    )


def prepared(run: RunFolder, jobs: list[Job], request: ResumeRequest, backend: Backend) -> list[Job]:
    """Return the jobs, checked and ready to be submitted again."""
    changes = _changes(request.overrides)
    before = jobs
    variables = _variables(request.overrides)
    jobs = [_with_variables(_changed(job, changes, backend, len(jobs)), variables) for job in jobs]
    for old, new in dict.fromkeys((str(old.size), str(new.size)) for old, new in zip(before, jobs, strict=True)):
        if old != new:
            Screen().say(f"what ran as {old} resumes as {new}")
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
    return record.write_again(run, launch, code)


def _from_launch(job: Job, launch: int | None) -> Job:
    if launch is None:
        return replace(job, use_snapshot=False)
    return replace(job, launch=launch, use_snapshot=True)


def _checked(request: ResumeRequest) -> ResumeRequest:
    """Refuse what cannot change. A variable needs no `+`, also where Hydra composes a search's or a stage's jobs."""
    _changes(request.overrides)
    _variables(request.overrides)
    overrides = [re.sub(rf"^\+*(?={re.escape(_ENV_SET)})", "++", override) for override in request.overrides]
    return replace(request, overrides=overrides)


def _parsed(overrides: list[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(list(map(experiment.checked, overrides)))


def _variables(overrides: list[str]) -> dict[str, str | None]:
    """Return the changes to `hydra.job.env_set`. None removes a variable."""
    found: dict[str, str | None] = {}
    for override in _parsed(overrides):
        if not override.key_or_group.startswith(_ENV_SET):
            continue
        name = override.key_or_group.removeprefix(f"{_ENV_SET}.")
        if not name.isidentifier() or override.is_sweep_override() or isinstance(override.value(), list | dict):
            fix = f"Write {_ENV_SET}.NAME=VALUE, with quotes around a value that has commas or brackets"
            raise Refused(f"'{override.input_line}' does not give one variable one value. {fix}.")
        if "${" in str(override.value()):
            raise Refused(f"resume takes only a plain value for {name}. Or export it: the jobs get this shell's.")
        found[name] = None if override.is_delete() else str(override.value())
    return found


def _with_variables(job: Job, variables: dict[str, str | None]) -> Job:
    job = job.with_variables(variables)
    if gpus.named(job.env) and job.size.most_gpus > job.size.gpus_per_node:
        raise Refused(f"{_ENV_SET} names GPUs, which may be those of the job's services. Leave it out.")
    return job


def _changes(overrides: list[str]) -> dict[str, Any]:
    """Return the launcher keys to change, with values of the right types."""
    known = OmegaConf.structured(schema.of("any"))
    keys = []
    for override in _parsed(overrides):
        if override.key_or_group.startswith(_ENV_SET):
            continue
        key = override.key_or_group.removeprefix("hydra.launcher.")
        if key == override.key_or_group or override.is_sweep_override():
            raise Refused(
                f"resume can change only hydra.launcher settings (and {_ENV_SET}), not '{override.input_line}'. "
                "For the same job with another value, launch with --from JOB_DIR; add --continue to keep its progress."
            )
        keys.append(key.partition(".")[0])
        if keys[-1] not in known:
            raise Refused(f"hydra.launcher has no setting '{keys[-1]}'.{did_you_mean(keys[-1], known)}")
        try:
            OmegaConf.update(known, key, override.value())
        except OmegaConfBaseException as error:
            raise Refused(f"{override.input_line}: {str(error).splitlines()[0]}") from None
    values: Any = OmegaConf.to_container(known)
    return {key: values[key] for key in keys}


def _changed(job: Job, changes: dict[str, Any], backend: Backend, count: int) -> Job:
    """A job keeps its size and its threads unless told otherwise, as its results depend on both."""
    extra = job.settings.additional_parameters | changes.get("additional_parameters", {})
    services = service_settings.merged(job.settings.services, changes.get("services", {}))
    settings = Settings.checked(asdict(job.settings) | changes | {"additional_parameters": extra, "services": services})
    was_here = backends.create(job.backend).runs_on_this_machine
    keeps_size = backend.runs_on_this_machine == was_here and not changes.keys() & {*sizes.SIZE_KEYS, "cpus_per_task"}
    sizing = Sizing(count, changes, set(sizes.SIZE_KEYS) - changes.keys(), job.size if keeps_size else None)
    size = backend.size(settings, sizing)[0]
    if job.size.ranks == 1 < size.ranks and changes.keys().isdisjoint(
        sizes.SIZE_KEYS
    ):  # The program may not be distributed.
        alone = Sizing(count, {*changes, "tasks_per_node"}, set(sizes.SIZE_KEYS) - {"tasks_per_node"})
        size = backend.size(replace(settings, tasks_per_node=1), alone)[0]
    return replace(job, backend=backend.name, settings=settings, size=size, typed=[*job.typed, *changes])
