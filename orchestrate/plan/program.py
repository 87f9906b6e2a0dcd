"""Works out how a rank can get at the program that is launching, and records that in the run folder."""

import dataclasses
import functools
import inspect
import os
import re
import shutil
import sys
from typing import Any

from hydra.types import HydraContext

from orchestrate.hydra import config_classes, hydra_hooks
from orchestrate.plan import provenance
from orchestrate.plan.snapshot import Again, Snapshot, Wanted
from orchestrate.rank import shadows
from orchestrate.rank.program import task_name
from orchestrate.runs import files, packages
from orchestrate.runs.folder import LaunchFolder, RunFolder
from orchestrate.runs.records import Program, Provenance
from orchestrate.runs.settings import Settings
from orchestrate.util.errors import Refused

_LAUNCHES_COMPARED = 10  # A new snapshot shares its files with so many of the latest.


def _search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def detect(task_function: Any) -> Program:
    """A program that calls its `@hydra.main` function is run again. A test or a notebook must not be."""
    main, callers = sys.modules["__main__"], hydra_hooks.callers_of_main()
    file, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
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


def record(
    run: RunFolder,
    program: Program,
    code: Snapshot | Again | None,
    runs_from_code: bool,
    context: HydraContext,
    task_function: Any,
) -> int:
    """Record the program, its snapshot and Hydra's state. Return the number of this launch."""
    library = os.path.dirname(os.__file__)
    pythons = [
        library,
        *(entry for entry in program.sys_path if re.search(r"(site|dist)-packages|python\d+\.zip$", entry)),
    ]
    if os.path.isabs(program.target):
        program = dataclasses.replace(program, real_target=program.real_target or os.path.realpath(program.target))
    number = _record(
        run, dataclasses.replace(program, python_folders=pythons, is_resumption=False), code, runs_from_code
    )
    if program.kind != "script":
        state = _hydra_state(context, task_function if program.kind == "function" else None)
        files.write_bytes(run.launch(number).state, state)
    return number


def record_again(run: RunFolder, earlier: LaunchFolder, code: Snapshot) -> int:
    """Record an earlier launch's program with today's code, for `resume`. Return the number of this launch."""
    program = earlier.program()
    number = _record(run, dataclasses.replace(program, is_resumption=True), code, bool(program.snapshot))
    if program.kind != "script":
        shutil.copyfile(earlier.state, run.launch(number).state)
    return number


def _record(run: RunFolder, program: Program, code: Snapshot | Again | None, runs_from_code: bool) -> int:
    latest = [run.launch(number) for number in reversed(run.launch_numbers()[-_LAUNCHES_COMPARED:])]
    earlier = [*latest, *(each.kept for each in latest)]
    number, snapshot = run.new_launch(), {}
    launch = run.launch(number)
    if isinstance(code, Snapshot):
        sources = (path for contents in code.roots.values() for path in (*contents.copied, *contents.withheld))
        program = dataclasses.replace(program, namesakes=shadows.namesakes_among(set(sources)))
    try:
        if code and runs_from_code:
            snapshot = code.write(launch, earlier)
        elif code:
            files.write(launch.kept.record, dataclasses.replace(program, snapshot=code.write(launch.kept, earlier)))
    except FileNotFoundError as error:  # An editor may be replacing it, so the code is not whole without it.
        raise Refused(f"{error.filename} was removed while the code was being copied. Launch again.") from None
    files.write(launch.record, dataclasses.replace(program, snapshot=snapshot))
    if code:
        checksums = provenance.checksums(provenance.copies(launch))
    else:
        checksums = provenance.of_todays_code(program, Settings.snapshot_max_mb, Wanted())
    files.write(launch.provenance, Provenance(checksums, packages.installed(program.sys_path)))
    return number


def _hydra_state(context: HydraContext, task_function: Any) -> bytes:
    """Without a task function the program is run again, and registers its own resolvers."""
    dumps = functools.partial(config_classes.dumps, same_program=task_function is None)
    context = dataclasses.replace(context, config_loader=None)  # type: ignore[arg-type]
    try:
        return dumps((hydra_hooks.capture_state(dumps, task_function is not None), context, task_function))
    except Exception as error:  # A __reduce__ may raise anything.
        raise Refused(
            f"the task or a Hydra callback cannot be sent to the ranks ({error}). Create such objects inside the task."
        ) from None


def _arguments(file: str, spec: Any) -> list[str]:
    """Return the arguments as typed. The program may have edited `sys.argv`, and will do so again."""
    names = (spec.name, spec.parent) if spec else ()
    for index, word in enumerate(sys.orig_argv[1:], 1):
        if word in names or os.path.abspath(word) == os.path.abspath(file):
            return sys.orig_argv[index + 1 :]
    return sys.argv[1:]
