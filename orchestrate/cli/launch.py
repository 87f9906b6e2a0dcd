"""A launch: runs the program under Hydra in this process, with our launcher in place of its own."""

import argparse
import dataclasses
import gc
import importlib.util
import os
import re
import sys
import types
from pathlib import Path

from orchestrate.backends.local.template import Template
from orchestrate.cli import flags
from orchestrate.errors import Refusal
from orchestrate.plan.invocation import Invocation
from orchestrate.runs.records import Program
from orchestrate.words import did_you_mean


def launch(options: argparse.Namespace) -> int:
    program = _program(options)
    name = options.name or Path(options.experiment or options.app or options.script or "train").stem
    if not re.fullmatch(r"[^/\x00-\x1f]{1,200}", name) or name in (".", "..") or "${" in name:
        raise Refusal(f"{name!r} cannot name a run's folder. Give a --name without slashes, line breaks or ${{.")
    starts = options.backend == "local" and not (options.shows or options.dry_run or options.debug)
    cold = program.kind == "script" and _is_better_cold(program.target)
    warm = not cold and "hydra.launcher.warm_start=false" not in options.overrides  # a guess; the config decides
    template = Template(warm) if starts else None  # first of all: it has torch to import

    gc.disable()  # importing Hydra makes many objects, and no garbage
    from orchestrate.cli import apps, experiment, takeover

    gc.freeze()
    gc.enable()
    typed = [*map(experiment.checked, options.overrides), *flags.launcher_overrides(options)]
    lines = experiment.read(Path(options.experiment)) if options.experiment else []
    overrides, origins = experiment.merge(lines, typed)
    switches = {"detach=true": options.detach, "dry_run=true": options.dry_run, "warm_start=false": cold}
    overrides += [f"++hydra.launcher.{switch}" for switch, on in switches.items() if on]
    hydra_flags = _hydra_flags(options)
    if program.kind != "script":
        program = dataclasses.replace(program, argv=[*hydra_flags, *overrides])
    invocation = Invocation(
        name, program, not (options.app or options.script), origins, bool(options.name or options.experiment), template
    )
    (hooks := takeover.Takeover(options, invocation)).install()

    sys.path[:] = program.sys_path
    sys.argv = [program.target, *hydra_flags, *overrides]
    if options.app:
        from orchestrate.task.program import execute

        sys.modules["__main__"] = types.ModuleType("__main__")
        try:
            execute(program, program.target)
        except SystemExit as ended:
            if hooks.hydra_was_called or ended.code != 2:  # else its own parser has refused Hydra's flags
                raise
    elif options.script:
        apps.run_empty()
    else:
        apps.run_built_in()
    if not hooks.hydra_was_called:
        raise Refusal(f"{options.app} ended without calling a @hydra.main function. Use --script for other programs.")
    return 0


def _program(options: argparse.Namespace) -> Program:
    cwd, given = os.getcwd(), options.app or options.script
    path = [os.path.abspath(entry) for entry in sys.path]
    if given is None:  # the user's modules are found in the working directory
        return Program("function", cwd, [], cwd, list(dict.fromkeys([cwd, *path])))
    rest = path[1:] + path[:1]  # ours goes last: the program's own folder takes its place
    if os.path.isfile(given):
        target = os.path.abspath(given)
        kind = "file" if options.app else "script"
        return Program(kind, target, options.script_args, cwd, [os.path.dirname(os.path.realpath(target)), *rest])
    sys.path[:] = [cwd, *rest]
    if options.app and re.fullmatch(r"\w+(\.\w+)*", given) and not given.endswith(".py"):
        try:
            spec = importlib.util.find_spec(given)
        except ImportError:
            spec = None
        if spec:
            target = f"{given}.__main__" if spec.submodule_search_locations else given
            return Program("module", target, [], cwd, list(sys.path))
    raise Refusal(f"there is no file {given}.{did_you_mean(given, map(str, Path(given).parent.glob('*.py')))}")


def _is_better_cold(script: str) -> bool:
    """A script that imports only Python's own library gains nothing from the warm template.

    One that sets variables above its import of torch expects torch to read them, which the template's has done.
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


def _hydra_flags(options: argparse.Namespace) -> list[str]:
    if options.config_path and not options.app and "://" not in options.config_path:
        options.config_path = os.path.abspath(options.config_path)
    if options.config_dir and not os.path.isdir(options.config_dir):
        raise Refusal(f"-cd {options.config_dir}: there is no such folder.")
    words = [] if options.shows else ["--multirun"]
    for name in ("config_name", "config_path", "config_dir", "cfg", "package", "info", "resolve", "help", "hydra_help"):
        if value := getattr(options, name):
            words.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    return words
