"""The start of a launch: finds the program, gives it its arguments, and runs it under Hydra with our launcher.

Hydra then composes the sweep's config, and hands it to `launcher.py`, which runs `pipeline.py`. Imports come late here,
so that the local queue can import torch meanwhile.
"""

import dataclasses
import gc
import os
import re
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrate import backends, optional
from orchestrate.backends.protocol import Backend, WarmStart
from orchestrate.launch import program as programs
from orchestrate.launch.request import LaunchRequest
from orchestrate.runs.folder import LaunchFolder, RunFolder
from orchestrate.runs.records import Program
from orchestrate.util.configs import key_of, quoted
from orchestrate.util.errors import Refused

_USUAL_TASK = "orchestrate.reference.trainer.train"
_SIZE = r"\+*(hydra\.launcher\.)?(nodes|tasks_per_node)"


def launch(request: LaunchRequest) -> RunFolder | None:
    """Plan, submit and, unless detached, follow. Exit with 1 if a job does not complete."""
    if request.takes_after_a_job and not request.stage.folder and not request.stage.awaited:
        request = optional.studies.with_program(request)
    if not request.stage.awaited:
        return _launch(request)

    from orchestrate.launch import stage

    env, cwd = dict(os.environ), os.getcwd()  # The program's first lines may change both.
    if request.experiment:
        request = dataclasses.replace(request, experiment=os.path.abspath(request.experiment))
    if request.takes_after_a_job:
        request = optional.studies.with_program(request)
    try:
        return _launch(request)
    except stage.Deferred as deferred:
        os.chdir(cwd)
        if request.origin:
            optional.remote.note_jobs()
        stage.hand_over(deferred.lock, deferred.detach, env)
        return deferred.lock.run


def _launch(request: LaunchRequest) -> RunFolder | None:
    target = request.target
    program = programs.find(target)
    _require_plain_name(request.run_name())
    backend = backends.choose(request.backend, request.inside, request.holds)
    is_debugged_here = request.debug_job is not None and backend.runs_on_this_machine and not _typed_sizes(request)
    if request.debug_job is not None and not is_debugged_here:
        request = _for_debugging(request)
    if not is_debugged_here:
        _prepare_early(backend, request, program)

    gc.disable()  # Importing Hydra makes many objects, and no garbage.
    from orchestrate.launch import interception, pipeline  # noqa: F401

    gc.freeze()
    gc.enable()

    typed, overrides, origins = _overrides(request)
    arguments = [*_hydra_flags(request), *overrides, *_switches(request)]
    if program.kind != "script":
        arguments = [*target.arguments, *arguments]
        program = dataclasses.replace(program, argv=arguments, arguments=target.arguments)
    launcher = _launcher(dataclasses.replace(request, overrides=typed), backend, program, origins, is_debugged_here)
    if target.snapshot and program.kind != "script":
        programs.show_snapshot(LaunchFolder(Path(target.snapshot)))
    sys.argv = [program.target, *arguments]
    if program.kind == "function":  # A script's folder is none of the launcher's business, and may shadow its imports.
        sys.path[:] = program.sys_path
    return interception.run_program(request, launcher, program, origins, backend.note_opening)


def _typed_sizes(request: LaunchRequest) -> list[str]:
    """Return the overrides on the command line that ask for more than one rank, as -n and --nodes do."""
    return [each for each in request.overrides if re.fullmatch(rf"{_SIZE}=(?!1$).*", each)]


def _for_debugging(request: LaunchRequest) -> LaunchRequest:
    """`--debug` on several ranks, or on Slurm, is a launch of one job, which touches nothing of the real run's."""
    settings = {"post_mortem": "true", "max_restarts": "0", "tracker": "null", "notify": "null", "detach": "false"}
    if not _typed_sizes(request):
        settings |= {"nodes": "1", "tasks_per_node": "1"}
    ours = [f"++hydra.launcher.{key}={value}" for key, value in settings.items()]
    folder = f"outputs/debug/{request.run_name()}-{time.strftime('%Y-%m-%d_%H-%M-%S')}-{os.getpid()}"
    ours += [f"hydra.sweep.dir={quoted(folder)}", "hydra.sweep.subdir=${hydra.job.num}"]
    replaced = set(map(key_of, ours))
    kept = [each for each in request.overrides if key_of(each) not in replaced]
    return dataclasses.replace(request, overrides=[*kept, *ours])


def _require_plain_name(name: str) -> None:
    if not re.fullmatch(r"[^/\x00-\x1f]{1,200}", name) or name in (".", "..") or "${" in name:
        raise Refused(f"{name!r} cannot name a run's folder. Give a --name without slashes, line breaks or ${{.")


def _prepare_early(backend: Backend, request: LaunchRequest, program: Program) -> None:
    """Start the local queue before our own imports. That takes a guess at what the config will decide."""
    starts_no_jobs = request.only_shows or request.dry_run or request.stage.awaited
    if backend.runs_on_this_machine and not starts_no_jobs:
        is_cold = program.runner == "exec" or "hydra.launcher.warm_start=false" in request.overrides
        backend.prepare(None if is_cold else WarmStart(program, _USUAL_TASK if request.target.is_built_in else ""))


def _overrides(request: LaunchRequest) -> tuple[list[str], list[str], Mapping[str, str]]:
    """Return the user's own overrides; those on top of an earlier job's; and where each key was written."""
    from orchestrate.launch import experiment, site

    lines = experiment.read(Path(request.experiment)) if request.experiment else []
    given = list(map(experiment.checked, request.overrides))
    lines, given = site.expanded(lines, given, request.target)
    typed = experiment.merge(lines, given)[0]
    if request.takes_after_a_job:
        inherited = optional.studies.inherited_overrides(request)
        lines = experiment.on_top([experiment.Line(override, "the earlier run") for override in inherited], lines)
    overrides, origins = experiment.merge(lines, given)
    if request.stage.each:
        overrides = optional.studies.with_stand_in_choices(RunFolder(request.stage.each), typed, overrides)
    return typed, overrides, origins


def _hydra_flags(request: LaunchRequest) -> list[str]:
    flags = dict(request.target.hydra_flags)
    if "config-path" in flags and not request.target.is_app and "://" not in str(flags["config-path"]):
        flags["config-path"] = os.path.abspath(str(flags["config-path"]))
    if "config-dir" in flags and not os.path.isdir(str(flags["config-dir"])):
        raise Refused(f"-cd {flags['config-dir']}: there is no such folder.")
    if not request.only_shows:
        flags = {"multirun": True, **flags}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items()]


def _switches(request: LaunchRequest) -> list[str]:
    switches = []
    if request.detach and not request.search:
        switches.append("++hydra.launcher.detach=true")
    if request.dry_run:
        switches.append("++hydra.launcher.dry_run=true")
    return switches


def _launcher(
    request: LaunchRequest, backend: Backend, program: Program, origins: Mapping[str, str], is_debugged_here: bool
) -> Any:
    if is_debugged_here:
        from orchestrate.launch.debug import DebugLauncher

        return DebugLauncher(request, program, origins)
    if request.search:
        return optional.studies.search_sweeper(request, backend, program, origins)
    from orchestrate.launch.launcher import SweepLauncher

    return SweepLauncher(request, backend, program, origins)
