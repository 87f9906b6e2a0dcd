"""Runs the user's program in the rank.

A Hydra program is run again from its first line, as `__main__`, up to its call of the `@hydra.main`
function, where the job takes over. So all its set-up is in effect, and its classes and lines are real.
"""

import __future__

import ast
import builtins
import contextlib
import importlib.util
import os
import signal
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from orchestrate.rank.import_hooks import SnapshotFinder
from orchestrate.runs.folder import RunFolder, relocate
from orchestrate.runs.records import Job, Program
from orchestrate.util import environment
from orchestrate.util.activity import activity
from orchestrate.workers import client

Record = Callable[[Any, BaseException | None], None]
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)


def task_name(task_function: Any) -> str:
    return f"{task_function.__module__}:{getattr(task_function, '__qualname__', '')}"


def run(run: RunFolder, job: Job, env: dict[str, str], record: Record, leave: Callable[[], NoReturn]) -> None:
    launch = run.launch(job.launch)
    program = launch.program()
    copies = launch.copies() if job.use_snapshot else {}
    os.chdir(program.cwd)
    sys.path[:] = [relocate(entry, copies) for entry in _search_path(program, job)]
    if copies:
        sys.meta_path.insert(0, SnapshotFinder(copies))
        if entries := os.environ.get("PYTHONPATH"):  # The programs that it starts must find the snapshot too.
            moved = (relocate(os.path.abspath(entry), copies) for entry in entries.split(os.pathsep))
            os.environ["PYTHONPATH"] = os.pathsep.join(moved)
    sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    vars(sys.modules["__main__"])["__builtins__"] = builtins
    target = program.target if "module" in (program.kind, program.runner) else relocate(program.target, copies)
    sys.argv = [target, *program.argv]
    has_server = job.settings.start_method in ("auto", "forkserver") and program.runner != "exec"
    serve = client.start_if_clean if has_server else lambda: None

    if program.kind == "script":
        os.makedirs(os.environ[environment.JOB_DIR], exist_ok=True)
        if any("${" in argument for argument in program.argv):
            from orchestrate.rank import hydra_job

            sys.argv[1:] = hydra_job.fill(
                program.argv, hydra_job.load_config(run, job)[0], os.environ[environment.JOB_DIR]
            )
        serve()
        with _arguments_in_snapshot(copies):
            execute(program, target, after_imports=serve)
        return

    from orchestrate.hydra import hydra_hooks
    from orchestrate.rank import hydra_job

    def take_over(_: object, arguments: dict[str, Any]) -> None:
        if task_name(arguments["task_function"]) == program.task:
            os.environ.update(env)  # The program's first lines may have set the launcher's GPUs again.
            hydra_job.run(run, job, arguments["task_function"], serve, record)
            leave()

    serve()
    if program.kind == "function":
        hydra_job.run(run, job, None, serve, record)
        return
    with hydra_hooks.intercepting_main(take_over):
        execute(program, target)
    raise RuntimeError(
        f"{program.target} ended without calling {program.task}. Each rank runs the program again "
        "up to that call, so it must not depend on being the first run."
    )


def _search_path(program: Program, job: Job) -> list[str]:
    """Under another Python, only the project's own folders come from the launcher."""
    is_same_python = os.path.dirname(os.__file__) in program.python_folders or not program.python_folders
    if is_same_python and not (job.settings.python or job.settings.wrapper):
        return program.sys_path
    pythons = tuple(folder + os.sep for folder in program.python_folders)
    return [*(entry for entry in program.sys_path if not (entry + os.sep).startswith(pythons)), *sys.path]


@contextlib.contextmanager
def _arguments_in_snapshot(copies: dict[str, str]) -> Iterator[None]:
    """Point each argument that names a copied file, as `FILE`, `--key=FILE` or `@FILE`, to the copy."""
    changed_at = {}
    for index, argument in enumerate(sys.argv[1:], 1):
        for path in (argument, argument.partition("=")[2], argument.removeprefix("@")):
            copy = relocate(os.path.abspath(path), copies)
            if copy != os.path.abspath(path) and os.path.isfile(copy):
                sys.argv[index] = argument.removesuffix(path) + copy
                changed_at[path, copy] = os.path.getmtime(copy)
                break
    try:
        yield
    finally:
        for (path, copy), before in changed_at.items():
            if os.path.exists(copy) and os.path.getmtime(copy) != before:
                activity.warnings.add(f"it wrote to the snapshot's copy of {path}, {copy}. Put outputs in ${{job_dir}}")


def execute(program: Program, target: str, after_imports: Callable[[], None] = lambda: None) -> None:
    """Run a file or a module in `__main__`, pausing once its imports and definitions are done."""
    namespace = vars(sys.modules["__main__"])
    if program.runner == "exec":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execv(target, sys.argv)
    if "module" in (program.kind, program.runner):
        spec = importlib.util.find_spec(target)
        if spec and spec.submodule_search_locations:
            spec = importlib.util.find_spec(f"{target}.__main__")
        assert spec and spec.origin, f"there is no module {target}"
        namespace.update(__spec__=spec, __package__=spec.parent, __loader__=spec.loader)
        sys.argv[0] = target = spec.origin
    namespace["__file__"] = target
    body = ast.parse(Path(target).read_bytes(), target).body
    pause = _end_of_definitions(body)
    flags = 0
    for part in (body[:pause], body[pause:]):
        code = compile(ast.Module(part, []), target, "exec", flags, dont_inherit=True)
        flags = code.co_flags & __future__.annotations.compiler_flag
        exec(code, namespace)
        after_imports()
        after_imports = lambda: None  # noqa: E731


def _end_of_definitions(body: list[ast.stmt]) -> int:
    """Return the index of the main guard or, without one, of the first statement that does some work."""
    for index, statement in enumerate(body):
        if isinstance(statement, ast.If) and "__name__ == '__main__'" in ast.unparse(statement.test):
            return index
    first = 1 if body and isinstance(body[0], ast.Expr) and isinstance(body[0].value, ast.Constant) else 0
    return next((i for i in range(first, len(body)) if not isinstance(body[i], _DEFINITIONS)), len(body))
