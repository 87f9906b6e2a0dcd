"""Works out which program a launch runs, and how a rank can get at it. Light to import."""

import importlib.util
import inspect
import os
import re
import shutil
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrate.job.rank.program import task_name
from orchestrate.job.view import patches
from orchestrate.job.view.choices import COPY, PROJECT, READ, STAT, Choices
from orchestrate.job.view.snapshot import Snapshot
from orchestrate.launch import lookup
from orchestrate.launch.request import EXEC, MODULE, Target
from orchestrate.runs.folder import LaunchFolder, shown
from orchestrate.runs.outputs import Outputs
from orchestrate.runs.records import Program
from orchestrate.util import system
from orchestrate.util.errors import Refused
from orchestrate.util.patching import patched
from orchestrate.util.words import did_you_mean


def find(target: Target) -> Program:
    """Return the program that a request names."""
    if target.snapshot:
        return replace(LaunchFolder(Path(target.snapshot)).program(), argv=target.arguments, snapshot={}, task="")
    cwd = os.getcwd()
    given = target.name
    if target.is_built_in:  # The user's modules are found in the working directory.
        return Program("function", cwd, [], cwd, list(dict.fromkeys([cwd, *_search_path()])))
    ours, *rest = _search_path()  # The program's own folder takes the place of ours.
    if os.path.realpath(ours) != os.path.realpath(sysconfig.get_path("scripts")):
        rest.append(ours)
    if target.kind == EXEC:
        found = shutil.which(given) or shutil.which(os.path.abspath(given))
        if found is None:
            raise Refused(f"there is no executable {given}, here or on the PATH. A file needs chmod +x.")
        return Program("script", os.path.abspath(found), target.arguments, cwd, [cwd, *rest], runner="exec")
    if target.kind == MODULE:
        with patched(sys, "path", [cwd, *rest]):
            if problem := lookup.problem_with_module(given):
                raise Refused(f"--module {given}: {problem}")
        return Program("script", given, target.arguments, cwd, [cwd, *rest], runner="module")
    if os.path.isfile(given):
        kind = "file" if target.is_app else "script"
        folder = os.path.dirname(os.path.realpath(given))
        return Program(kind, os.path.abspath(given), target.arguments, cwd, [folder, *rest])
    if target.is_app and (module := _main_module(given, [cwd, *rest])):
        return Program("module", module, [], cwd, [cwd, *rest])
    if os.path.islink(given) or (os.path.exists(given) and not os.path.isdir(given)):
        raise Refused(f"{given} is not a regular file or a link to one. Name the program's own file.")
    raise Refused(f"there is no file {given}.{did_you_mean(given, map(str, Path(given).parent.glob('*.py')))}")


def _main_module(name: str, search_path: list[str]) -> str | None:
    """Return the module that `python -m NAME` would run."""
    if not re.fullmatch(r"\w+(\.\w+)*", name) or name.endswith(".py"):
        return None
    try:
        with patched(sys, "path", search_path):
            spec = importlib.util.find_spec(name)
    except ImportError:
        return None
    if spec is None:
        return None
    return f"{name}.__main__" if spec.submodule_search_locations else name


def _search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def detect(task_function: Any) -> Program:
    """Return the program that has called the plugin.

    A program that calls its `@hydra.main` function is run again. A test or a notebook must not be.
    """
    from orchestrate.launch.hydra import hydra_hooks

    main = sys.modules["__main__"]
    callers = hydra_hooks.callers_of_main()
    file = getattr(main, "__file__", None)
    spec = getattr(main, "__spec__", None)
    package = inspect.unwrap(task_function).__module__.partition(".")[0]
    plain = {"__main__", "runpy", package}
    if file and os.path.isfile(file) and callers:
        modules = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in callers}
        if package == "__main__" or modules <= plain:
            target = spec.name if spec else os.path.abspath(file)
            kind = "module" if spec else "file"
            return Program(kind, target, _arguments(file, spec), os.getcwd(), _search_path(), task_name(task_function))
    source = getattr(inspect.getmodule(inspect.unwrap(task_function)), "__file__", None)
    return Program("function", os.path.abspath(source or "."), sys.argv[1:], os.getcwd(), _search_path())


def _arguments(file: str, spec: Any) -> list[str]:
    """Return the arguments as typed. The program may have edited `sys.argv`, and will do so again."""
    names = (spec.name, spec.parent) if spec else ()
    for index, word in enumerate(sys.orig_argv[1:], 1):
        if word in names or os.path.abspath(word) == os.path.abspath(file):
            return sys.orig_argv[index + 1 :]
    return sys.argv[1:]


def show_snapshot(launch: LaunchFolder) -> None:
    """Let this process import the program and read its configs as that snapshot has them."""
    owner = launch.path.parent if launch.path.name == "kept" else launch.path
    # A snapshot may hold another version of our own package, which must not be mixed with the one that is running.
    snapshot = Snapshot(launch.copies(), left_out=str(system.installed_package()))
    patches.install(_WithoutGuard(snapshot, Outputs(LaunchFolder(owner).run)))


class _WithoutGuard(Choices):
    def __init__(self, snapshot: Snapshot, outputs: Outputs) -> None:
        super().__init__(snapshot, guard="")
        self._outputs = outputs

    def ask(self, *words: str) -> str:
        if words[0] not in (STAT, READ):
            return COPY
        entry = self.snapshot.entry(words[1])
        if entry is None or entry.path in self._outputs:
            return PROJECT
        if words[0] == READ and entry.is_withheld:
            raise Refused(
                f"{shown(Path(entry.path))} has changed since its snapshot was taken, which has no copy, as the file "
                "is ignored by git, private or compiled. Launch with today's code."
            )
        return COPY
