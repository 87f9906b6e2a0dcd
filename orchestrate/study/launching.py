"""A launch from the command or the Python API: the program runs under Hydra in this process, with our launcher."""

import dataclasses
import gc
import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from orchestrate import backends
from orchestrate.backends.protocol import Backend
from orchestrate.plan import lookup
from orchestrate.plan.request import Request
from orchestrate.rank import opening
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Program
from orchestrate.util.errors import Refused
from orchestrate.util.patching import patched
from orchestrate.util.words import did_you_mean, key_of

_OLDEST_OPTUNA = 4
Started = Callable[[RunFolder], None]


def launch(request: Request, on_started: Started = lambda _: None) -> RunFolder | None:
    """Plan, submit and, unless detached, follow. Exit with 1 if a job does not complete.

    A search follows its trials even when detached, and calls `on_started` once the first are submitted.
    """
    if not (request.into or request.from_jobs or request.awaited or request.stage):
        return _launch(request, _program(request), on_started)

    from orchestrate.plan import lineage
    from orchestrate.plan.claim import Deferred
    from orchestrate.study import earlier_code, waiting

    env, cwd = dict(os.environ), os.getcwd()  # The program's first lines may change both.
    if request.experiment and request.awaited:
        request = dataclasses.replace(request, experiment=os.path.abspath(request.experiment))
    if (request.into or request.from_jobs) and not request.stage:
        request = lineage.with_program(request)
    try:
        return _launch(request, earlier_code.program(request) if request.code else _program(request), on_started)
    except Deferred as deferred:
        os.chdir(cwd)
        waiting.hand_over(deferred.turn, deferred.detach, env, request.is_from_api)
        return deferred.turn.run


def _launch(request: Request, program: Program, on_started: Started) -> RunFolder | None:
    backend = backends.create(request.backend)
    name = request.run_name()
    if not re.fullmatch(r"[^/\x00-\x1f]{1,200}", name) or name in (".", "..") or "${" in name:
        raise Refused(f"{name!r} cannot name a run's folder. Give a --name without slashes, line breaks or ${{.")
    starts_jobs = not (request.only_shows or request.dry_run or request.awaited or request.debug_job is not None)
    if backend.runs_on_this_machine and starts_jobs:
        # This comes before our own imports. It is a guess at `warm_start`, which the config decides.
        may_be_warm = "hydra.launcher.warm_start=false" not in request.overrides
        backend.prepare(warm=may_be_warm and opening.gains_from_warm_torch(program))

    gc.disable()  # Importing Hydra makes many objects, and no garbage.
    from orchestrate.plan import experiment, lineage
    from orchestrate.study import each_parent, earlier_code, intake, interception  # noqa: F401

    gc.freeze()
    gc.enable()
    lines = experiment.read(Path(request.experiment)) if request.experiment else []
    typed = experiment.merge(lines, list(map(experiment.checked, request.overrides)))[0]
    if request.into or request.from_jobs:
        inherited = [experiment.Line(override, "the earlier run") for override in lineage.overrides(request)]
        lines = experiment.on_top(inherited, lines)
    overrides, origins = experiment.merge(lines, list(map(experiment.checked, request.overrides)))
    if request.each:  # The sweep's own config needs some choice for a group that the parents will choose.
        choices = each_parent.stand_in(RunFolder(request.each)).choices(typed)
        overrides = [choices.get(key_of(override), override) for override in overrides]
    switches = {"detach=true": request.detach and not request.search, "dry_run=true": request.dry_run}
    arguments = [*_hydra_flags(request), *overrides]
    arguments += [f"++hydra.launcher.{switch}" for switch, is_on in switches.items() if is_on]
    if program.kind != "script":
        arguments = [*request.script_arguments, *arguments]
        program = dataclasses.replace(program, argv=arguments, arguments=request.script_arguments)
    launcher = _launcher(dataclasses.replace(request, overrides=typed), backend, program, origins, on_started)
    if request.code and program.kind != "script":
        earlier_code.show(request)
    sys.argv = [program.target, *arguments]
    if program.kind == "function":  # A script's folder is none of the launcher's business, and may shadow its imports.
        sys.path[:] = program.sys_path
    return _run_under_hydra(request, launcher, program, origins)


def check_combination(request: Request) -> None:
    if request.continues and not request.from_jobs:
        raise Refused("--continue goes with --from JOB. To go on with a run as it was, use `resume`.")
    if request.same_code and (request.app or request.script or not (request.from_jobs or request.into)):
        raise Refused("--same-code takes the program of --from JOB or --into RUN. Give one of these, and no program.")
    is_study = request.into or request.from_jobs or request.search or request.after or request.each
    if request.debug_job is not None and is_study:
        raise Refused("--debug runs one job by itself. Leave out --into, --from, --search, --after and --each.")
    if request.each and request.from_jobs:
        raise Refused("--each and --from both choose the parents. Give only one of them.")
    if request.search and (request.each or len(request.from_jobs) > 1):
        raise Refused("a search has one parent at most. Give it one --from, and no --each.")
    if (request.top is not None or request.by) and not (request.each and request.by and (request.top or 0) > 0):
        raise Refused("to keep the best K jobs of a run, write --each RUN --top K --by METRIC, with K from 1.")
    if request.search and not request.resumption and request.search.trials < 1:
        raise Refused(f"--search is {request.search.trials}. Give it 1 trial or more.")
    if request.search:
        import importlib.metadata

        try:
            version = int(importlib.metadata.version("optuna").partition(".")[0])
        except importlib.metadata.PackageNotFoundError:
            version = 0
        if version < _OLDEST_OPTUNA:
            raise Refused(
                f"a search needs Optuna {_OLDEST_OPTUNA} or later. Install the extra: pip install '.[search]'"
            )


def _launcher(
    request: Request, backend: Backend, program: Program, origins: Mapping[str, str], on_started: Started
) -> Any:
    if request.debug_job is not None:
        from orchestrate.study.debug import DebugLauncher

        return DebugLauncher(request, program, origins)
    if request.search:
        from orchestrate.study.search.sweeper import SearchSweeper

        return SearchSweeper(request, backend, program, origins, on_started)
    from orchestrate.study.launcher import SweepLauncher

    return SweepLauncher(request, backend, program, origins)


def _run_under_hydra(request: Request, launcher: Any, program: Program, origins: Mapping[str, str]) -> RunFolder | None:
    from orchestrate.hydra import hydra_hooks
    from orchestrate.rank.program import execute, prepare
    from orchestrate.study import apps, interception

    hook = interception.Interception(request, launcher, origins)

    def on_main(proceed: Callable[..., None], arguments: dict[str, Any]) -> None:
        # The program has made its imports. Those to come are ours, and a `csv.py` beside it is not meant for them.
        library = os.path.dirname(os.__file__)
        sys.path[:0] = [library, os.path.join(library, "lib-dynload")]
        hook.on_main(proceed, arguments)

    hydra_hooks.intercept_main(on_main)
    try:
        if request.app:
            prepare(program)
            execute(program)
        elif request.script:
            apps.run_empty()
        else:
            apps.run_built_in()
    except SystemExit as ended:
        own_parser_refused = ended.code == 2 and not hook.has_happened
        if not (own_parser_refused or (launcher.run and not ended.code)):
            raise
    if not hook.has_happened:
        raise Refused(f"{request.app} ended without calling a @hydra.main function. Use --script for other programs.")
    run: RunFolder | None = launcher.run
    return run


def _program(request: Request) -> Program:
    cwd, given = os.getcwd(), request.app or request.script
    path = [os.path.abspath(entry) for entry in sys.path]
    if given is None:  # The user's modules are found in the working directory.
        return Program("function", cwd, [], cwd, list(dict.fromkeys([cwd, *path])))
    rest = path[1:]  # The program's own folder takes the place of ours, which goes last unless it only holds commands.
    if os.path.realpath(path[0]) != os.path.realpath(sysconfig.get_path("scripts")):
        rest.append(path[0])
    if request.runner == "exec":
        if (found := shutil.which(given) or shutil.which(os.path.abspath(given))) is None:
            raise Refused(f"there is no executable {given}, here or on the PATH. A file needs chmod +x.")
        return Program("script", os.path.abspath(found), request.script_arguments, cwd, [cwd, *rest], runner="exec")
    if os.path.isfile(given) and not request.runner:
        target = os.path.abspath(given)
        kind = "file" if request.app else "script"
        return Program(kind, target, request.script_arguments, cwd, [os.path.dirname(os.path.realpath(target)), *rest])
    if request.runner == "module":
        with patched(sys, "path", [cwd, *rest]):
            if problem := lookup.problem_with_module(given):
                raise Refused(f"--module {given}: {problem}")
        return Program("script", given, request.script_arguments, cwd, [cwd, *rest], runner="module")
    if request.app and re.fullmatch(r"\w+(\.\w+)*", given) and not given.endswith(".py"):
        try:
            with patched(sys, "path", [cwd, *rest]):
                spec = importlib.util.find_spec(given)
        except ImportError:
            spec = None
        if spec:
            target = f"{given}.__main__" if spec.submodule_search_locations else given
            return Program("module", target, [], cwd, [cwd, *rest])
    if os.path.islink(given) or (os.path.exists(given) and not os.path.isdir(given)):
        raise Refused(f"{given} is no regular file, nor a link to one. Name the program's own file.")
    raise Refused(f"there is no file {given}.{did_you_mean(given, map(str, Path(given).parent.glob('*.py')))}")


def _hydra_flags(request: Request) -> list[str]:
    flags = dict(request.hydra_flags)
    if "config-path" in flags and not request.app and "://" not in str(flags["config-path"]):
        flags["config-path"] = os.path.abspath(str(flags["config-path"]))
    if "config-dir" in flags and not os.path.isdir(str(flags["config-dir"])):
        raise Refused(f"-cd {flags['config-dir']}: there is no such folder.")
    if not request.only_shows:
        flags = {"multirun": True, **flags}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items()]
