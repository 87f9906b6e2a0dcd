"""`resume`: submits the jobs that did not complete again, each into its own folder."""

import argparse
import os
from dataclasses import replace
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrate.backends import status
from orchestrate.cli import experiment, flags
from orchestrate.driver import Driver
from orchestrate.errors import Refusal, refusal_of
from orchestrate.plan import claim, machine, resources
from orchestrate.runs import find
from orchestrate.runs.records import Job, State
from orchestrate.settings import SETTINGS
from orchestrate.words import did_you_mean


def resume(options: argparse.Namespace) -> int:
    if options.run and "=" in options.run and not os.path.exists(options.run):
        options.run, options.overrides = None, [options.run, *options.overrides]
    run = find.find(options.run)
    run.require_jobs()
    changes = _changes([*options.overrides, *flags.launcher_overrides(options)])
    try:
        claim.take(run, run.read().name)
    except OSError as error:
        raise refusal_of(error) from None
    unfinished = [each for each in status.survey(run, options.job) if each.state is not State.COMPLETED]
    jobs, driver = [each.job for each in unfinished if not each.is_damaged], Driver(run)
    for each in unfinished:
        if each.is_damaged:
            driver.screen.say(f"job {each.job.number} cannot be resumed: {each.reason} Or launch it anew.", alarm=True)
    if unfinished and not jobs:
        return 1
    if not jobs:
        driver.screen.say(f"nothing to resume: the jobs of {run} have completed")
        return 0
    backend = options.backend or jobs[0].backend
    here = machine.look() if backend == "local" else None
    jobs = claim.number_attempts(run, [_changed(job, changes, backend, here, len(jobs)) for job in jobs])
    jobs = [replace(job, owner=None, slurm_id=None, use_snapshot=not options.current_code) for job in jobs]
    for launch in {job.launch for job in jobs}:
        program = run.launch(launch).program()
        if not os.path.isdir(program.cwd):
            raise Refusal(f"the run was launched from {program.cwd}, which is gone. Put it back, or link to it.")
        if not (program.snapshot or options.current_code):
            driver.screen.say("this run has no snapshot, so it resumes with today's code")
    driver.check(jobs)
    jobs = driver.submit(jobs, own_code=False)
    if options.detach:
        driver.detach()
        return int(len(jobs) < len(unfinished))
    found = driver.attend(jobs, is_sweep=len(run.job_numbers()) > 1, table=True)
    return int(len(jobs) < len(unfinished) or any(verdict.state is not State.COMPLETED for verdict in found.values()))


def _changes(overrides: list[str]) -> dict[str, Any]:
    """The launcher keys to change, with values of the right types."""
    schema = OmegaConf.structured(SETTINGS["slurm"])
    keys = []
    for override in OverridesParser.create().parse_overrides(list(map(experiment.checked, overrides))):
        key = override.key_or_group.removeprefix("hydra.launcher.")
        if key == override.key_or_group or override.is_sweep_override():
            raise Refusal(
                f"resume can set hydra.launcher keys only, not '{override.input_line}'. "
                "Other overrides make other jobs: launch those anew."
            )
        keys.append(key.partition(".")[0])
        if keys[-1] not in schema:
            raise Refusal(f"hydra.launcher has no key '{keys[-1]}'.{did_you_mean(keys[-1], schema)}")
        try:
            OmegaConf.update(schema, key, override.value())
        except OmegaConfBaseException as error:
            raise Refusal(f"{override.input_line}: {str(error).splitlines()[0]}") from None
    values: Any = OmegaConf.to_container(schema)
    return {key: values[key] for key in keys}


def _changed(job: Job, changes: dict[str, Any], backend: str, here: resources.Machine | None, count: int) -> Job:
    """A job keeps its size and its threads unless told otherwise: its results depend on both."""
    extra = job.settings["additional_parameters"] | changes.get("additional_parameters", {})
    settings = resources.checked(job.settings | changes | {"additional_parameters": extra}, backend)
    same = backend == job.backend and not changes.keys() & {*resources.SIZE_KEYS, "cpus_per_task"}
    if same and (here is None or job.size.gpus_per_node <= here.gpus):
        return replace(job, settings=settings)
    if here is None:
        size = resources.cluster_size(settings)
    else:
        size, _ = resources.local_size(settings, here, count, changes, set(resources.SIZE_KEYS) - changes.keys())
    return replace(job, backend=backend, settings=settings, size=size)
