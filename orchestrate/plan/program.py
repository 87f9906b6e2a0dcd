"""Works out how a rank can get at the program that is launching."""

import inspect
import os
import sys
from typing import Any

from orchestrate import hydra_hooks
from orchestrate.runs.records import Program
from orchestrate.task.program import task_name


def search_path() -> list[str]:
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
            return Program(kind, target, _arguments(file, spec), os.getcwd(), search_path(), task_name(task_function))
    source = getattr(inspect.getmodule(inspect.unwrap(task_function)), "__file__", None)
    return Program("function", os.path.abspath(source or "."), sys.argv[1:], os.getcwd(), search_path())


def _arguments(file: str, spec: Any) -> list[str]:
    """As typed: the program may have edited `sys.argv`, and will do so again."""
    names = (spec.name, spec.parent) if spec else ()
    for index, word in enumerate(sys.orig_argv[1:], 1):
        if word in names or os.path.abspath(word) == os.path.abspath(file):
            return sys.orig_argv[index + 1 :]
    return sys.argv[1:]
