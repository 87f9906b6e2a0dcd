"""Runs the user's program in this process, as `python FILE` or `python -m MODULE` does.

A Hydra program is run again from its first line, as `__main__`, up to its call of the `@hydra.main`
function, where the job takes over. So all its set-up is in effect, and its classes and lines are real.
"""

import builtins
import importlib
import os
import pickle
import runpy
import signal
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NoReturn

from orchestrate.job.patches import python_hooks
from orchestrate.job.rank import executable
from orchestrate.job.view import starting
from orchestrate.job.warm import shadows
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job, Program
from orchestrate.util import file_descriptors, patching, processes


@dataclass(frozen=True)
class Assignment:
    """What a rank is to do."""

    run: RunFolder
    job: Job
    folder: AttemptFolder
    number: int
    program: Program  # With its final arguments and search path.
    variables: dict[str, str]  # The variables that the guard has given the rank.
    guard: int  # The guard's pid.
    probe: int  # The descriptor through which the guard asks its questions.
    dumps: int  # The descriptor through which the guard reads faulthandler's stacks.
    warnings: list[str]
    own_variables: list[str]  # The names that were set for this job, as by its `env_set`.
    why_cold: str = ""


def exec_cold(assignment: Assignment, env: Mapping[str, str], reason: str) -> NoReturn:
    """Replace this process by a new interpreter, which has imported nothing, and runs the assignment."""
    carrier = file_descriptors.memory_file()
    os.pwrite(carrier, pickle.dumps(replace(assignment, why_cold=reason)), 0)
    os.chdir(assignment.program.cwd)
    for fd in (carrier, assignment.probe, assignment.dumps):
        os.set_inheritable(fd, True)
    command = processes.engine_command("rank", carrier)
    os.execve(command[0], command, env)


def receive(carrier: int) -> Assignment:
    """Runs in the new interpreter, as the reverse of `exec_cold`."""
    with open(carrier, "rb") as file:
        assignment: Assignment = pickle.load(file)
    for fd in (assignment.probe, assignment.dumps):
        file_descriptors.keep_as_ours(fd)
    starting.install([assignment.program.target, *assignment.program.argv])  # The view has not survived the exec.
    return assignment


def task_name(task_function: Any) -> str:
    return f"{task_function.__module__}:{getattr(task_function, '__qualname__', '')}"


def prepare(program: Program) -> None:
    """Give the interpreter the path, the arguments and the empty `__main__` with which the program expects to begin."""
    sys.path[:] = program.sys_path
    shadows.forget(sys.path)
    shadows.hide(program.namesakes)
    starting.pass_on()
    sys.argv = ["-m" if program.is_module else program.target, *program.argv]
    main = types.ModuleType("__main__")
    sys.modules["__main__"] = main
    vars(main).update(__annotations__={}, __builtins__=builtins)
    if "__mp_main__" in sys.modules:  # multiprocessing has taken note of the earlier one.
        sys.modules["__mp_main__"] = main


def command_line(program: Program) -> list[str]:
    """Return the command with which plain Python would run the program."""
    return [sys.executable, *(["-m"] if program.is_module else []), program.target, *program.argv]


def execute(program: Program) -> None:
    """Run the program whole. Unless it is an executable, `prepare` must have been called."""
    if program.runner == "exec":
        for signum in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these for itself.
            signal.signal(signum, signal.SIG_DFL)
        executable.become(program)
    if program.is_module:
        python_hooks.run_module_as_main(program.target)
        return
    file = program.target
    namespace = vars(sys.modules["__main__"])
    namespace.update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
    exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), namespace)


def execute_opening(program: Program, task: str) -> None:
    """Run in a scout what a rank runs first of the user's. `task` is the `_target_` of the built-in app."""
    if task:
        names = task.split(".")
        for count in range(1, len(names)):
            importlib.import_module(".".join(names[:count]))
    elif program.kind == "function":  # The rank imports this file as it unpickles the task.
        runpy.run_path(program.target)
    else:
        execute(program)


def execute_job(assignment: Assignment, before_task: Callable[[], None], note: Callable[..., None]) -> None:
    """Run a Hydra program's task on the job's config. `note` gets its result or its error."""
    program = assignment.program

    def run_task(task_function: Any) -> NoReturn:
        from orchestrate.job.rank import hydra_job

        raise SystemExit(hydra_job.run(assignment.run, assignment.job, task_function, before_task, note))

    def take_over(_: object, arguments: dict[str, Any]) -> None:
        if task_name(arguments["task_function"]) == program.task:
            os.environ.update(assignment.variables)  # The program's first lines may have set the launcher's GPUs again.
            run_task(arguments["task_function"])

    def intercept() -> None:
        from orchestrate.launch.hydra import hydra_hooks

        hydra_hooks.intercept_main(take_over)

    if program.kind == "function":
        run_task(None)
    patching.after_import("hydra", intercept)
    execute(program)
    raise RuntimeError(
        f"{program.target} ended without calling {program.task}. Each rank runs the program again "
        "up to that call, so it must not depend on being the first run."
    )
