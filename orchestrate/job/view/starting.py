"""Sets the view up in a process, and passes it on to the Pythons which that starts."""

from __future__ import annotations

import atexit
import os
import sys

from . import main_script, patches
from .choices import END, START, Choices
from .snapshot import Snapshot

VARIABLE = "ORCHESTRATE_SNAPSHOT"  # It has the name of the guard's socket, and each root folder with its copy.
SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
_SEPARATOR = "\x1f"


def describe(guard: str, copies: dict[str, str]) -> str:
    """Return the value of `VARIABLE`."""
    return _SEPARATOR.join([guard, *(path for pair in copies.items() for path in pair)])


def from_environment() -> Choices | None:
    if not os.environ.get(VARIABLE):
        return None
    guard, *paths = os.environ[VARIABLE].split(_SEPARATOR)
    return Choices(Snapshot({paths[index]: paths[index + 1] for index in range(0, len(paths), 2)}), guard)


def install(arguments: list[str]) -> Choices | None:
    """Set the view up, if the job has a snapshot, and tell the guard that this process reads through it."""
    choices = from_environment()
    if choices:
        patches.install(choices)
        version = ".".join(map(str, sys.version_info[:3]))
        choices.ask(START, version, os.pathsep.join(sys.path), *arguments)
        atexit.register(choices.ask, END, "")  # The guard reads this process's counts while there still are any.
    return choices


def pass_on() -> None:
    if os.environ.get(VARIABLE) and not os.environ.get("PYTHONPATH", "").startswith(SITE):
        others = [entry for entry in [os.environ.get("PYTHONPATH")] if entry]
        os.environ["PYTHONPATH"] = os.pathsep.join([SITE, *others])


def in_child() -> None:
    """Runs at the start of a Python that the job has started."""
    choices = install(sys.argv)
    if choices is None:
        return
    script = choices.entry(sys.argv[0])
    if script and not script.seems_unchanged() and not os.path.isdir(script.copy) and choices.to_read(script.path):
        main_script.run_through_view(sys.argv[0])
