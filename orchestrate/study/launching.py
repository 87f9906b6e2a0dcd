"""A launch from the command or the Python API: the program runs under Hydra in this process, with our launcher."""

import dataclasses
import gc
import importlib.util
import os
import re
import shutil
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrate import backends
from orchestrate.backends.protocol import Backend
from orchestrate.plan import lookup
from orchestrate.plan.request import Request
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Program
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean


def launch(request: Request) -> RunFolder | None:
    """Plan, submit and, unless detached, follow. Exit with 1 if a job does not complete."""
    program, backend = _program(request), backends.create(request.backend)
    name = request.run_name()
    if not re.fullmatch(r"[^/\x00-\x1f]{1,200}", name) or name in (".", "..") or "${" in name:
        raise Refused(f"{name!r} cannot name a run's folder. Give a --name without slashes, line breaks or ${{.")
    is_cold = program.runner == "exec" or (
        program.kind == "script" and not program.runner and _is_better_cold(program.target)
    )
    if backend.runs_on_this_machine and not (request.only_shows or request.dry_run or request.debug_job is not None):
        # This comes before our own imports. It is a guess at `warm_start`, which the config decides.
        backend.prepare(warm=not is_cold and "hydra.launcher.warm_start=false" not in request.overrides)

    gc.disable()  # Importing Hydra makes many objects, and no garbage.
    from orchestrate.plan import experiment
    from orchestrate.study import interception  # noqa: F401

    gc.freeze()
    gc.enable()
    lines = experiment.read(Path(request.experiment)) if request.experiment else []
    overrides, origins = experiment.merge(lines, list(map(experiment.checked, request.overrides)))
    switches = {"detach=true": request.detach, "dry_run=true": request.dry_run, "warm_start=false": is_cold}
    arguments = [*_hydra_flags(request), *overrides]
    arguments += [f"++hydra.launcher.{switch}" for switch, is_on in switches.items() if is_on]
    if program.kind != "script":
        program = dataclasses.replace(program, argv=arguments)
    sys.path[:], sys.argv = program.sys_path, [program.target, *arguments]
    return _run_under_hydra(request, backend, program, origins)


def _run_under_hydra(
    request: Request, backend: Backend, program: Program, origins: Mapping[str, str]
) -> RunFolder | None:
    from orchestrate.hydra import hydra_hooks
    from orchestrate.rank.program import execute
    from orchestrate.study import apps, interception
    from orchestrate.study.launcher import SweepLauncher

    launcher: Any
    if request.debug_job is None:
        launcher = SweepLauncher(request, backend, program, origins)
    else:
        from orchestrate.study.debug import DebugLauncher

        launcher = DebugLauncher(request, program, origins)
    hook = interception.Interception(request, launcher, origins)
    try:
        with hydra_hooks.intercepting_main(hook.on_main):
            if request.app:
                sys.modules["__main__"] = types.ModuleType("__main__")
                execute(program, program.target)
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
    rest = path[1:] + path[:1]  # Ours goes last: the program's own folder takes its place.
    if request.runner == "exec":
        if (found := shutil.which(given) or shutil.which(os.path.abspath(given))) is None:
            raise Refused(f"there is no executable {given}, here or on the PATH. A file needs chmod +x.")
        return Program("script", os.path.abspath(found), request.script_arguments, cwd, [cwd, *rest], runner="exec")
    if os.path.isfile(given) and not request.runner:
        target = os.path.abspath(given)
        kind = "file" if request.app else "script"
        return Program(kind, target, request.script_arguments, cwd, [os.path.dirname(os.path.realpath(target)), *rest])
    sys.path[:] = [cwd, *rest]
    if request.runner == "module":
        if problem := lookup.problem_with_module(given):
            raise Refused(f"--module {given}: {problem}")
        return Program("script", given, request.script_arguments, cwd, list(sys.path), runner="module")
    if request.app and re.fullmatch(r"\w+(\.\w+)*", given) and not given.endswith(".py"):
        try:
            spec = importlib.util.find_spec(given)
        except ImportError:
            spec = None
        if spec:
            target = f"{given}.__main__" if spec.submodule_search_locations else given
            return Program("module", target, [], cwd, list(sys.path))
    raise Refused(f"there is no file {given}.{did_you_mean(given, map(str, Path(given).parent.glob('*.py')))}")


def _is_better_cold(script: str) -> bool:
    """A script that imports only Python's own library gains nothing from the warm queue.

    One that sets variables above its import of torch expects torch to read them, which the queue's has done.
    """
    source = Path(script).read_bytes().decode(errors="replace")
    imports = re.findall(r"(?m)(?:^|[;:])\s*(?:from\s+(\S+)\s+import\b|import\s+([^#;\n]+))", source)
    modules = {
        name.split()[0].partition(".")[0] for line in imports for name in "".join(line).split(",") if name.strip()
    }
    if modules <= sys.stdlib_module_names - {"importlib", "runpy"}:
        return True
    before, *after = re.split(r"(?m)^(?:import|from) (?:torch|numpy)", source, maxsplit=1)
    return bool(after and re.search(r"environ(\[[^]]+\]\s*=[^=]|\.setdefault|\.update)|putenv", before))


def _hydra_flags(request: Request) -> list[str]:
    flags = dict(request.hydra_flags)
    if "config-path" in flags and not request.app and "://" not in str(flags["config-path"]):
        flags["config-path"] = os.path.abspath(str(flags["config-path"]))
    if "config-dir" in flags and not os.path.isdir(str(flags["config-dir"])):
        raise Refused(f"-cd {flags['config-dir']}: there is no such folder.")
    if not request.only_shows:
        flags = {"multirun": True, **flags}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items()]
