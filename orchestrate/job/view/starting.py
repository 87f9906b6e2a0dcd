"""Sets the view up in a process, and passes it on to the Pythons which that starts."""

from __future__ import annotations

import atexit
import os
import sys
from _frozen_importlib import ModuleSpec
from _frozen_importlib_external import PathFinder, SourceFileLoader

from . import patches
from .choices import END, START, Choices
from .snapshot import Snapshot

# The name of the guard's socket, our package's installed folder and its copy, and each root folder with its copy.
VARIABLE = "ORCHESTRATE_SNAPSHOT"
_SEPARATOR = "\x1f"


def describe(guard: str, installed: str, package: str, copies: dict[str, str]) -> str:
    """Return the value of `VARIABLE`."""
    return _SEPARATOR.join([guard, installed, package, *(path for pair in copies.items() for path in pair)])


def from_environment() -> Choices | None:
    if not os.environ.get(VARIABLE):
        return None
    guard, installed, package, *paths = os.environ[VARIABLE].split(_SEPARATOR)
    copies = {paths[index]: paths[index + 1] for index in range(0, len(paths), 2)}
    return Choices(Snapshot(copies, left_out=installed), guard, package)


def site_folder() -> str:
    """Return the folder of our `sitecustomize`. In a warm rank, `__file__` would lead to the installed package."""
    return os.path.join(sys.modules[__name__.rpartition(".")[0]].__path__[0], "site")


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
    if os.environ.get(VARIABLE) and not os.environ.get("PYTHONPATH", "").startswith(site_folder()):
        others = [entry for entry in [os.environ.get("PYTHONPATH")] if entry]
        os.environ["PYTHONPATH"] = os.pathsep.join([site_folder(), *others])


def in_child() -> None:
    """Runs at the start of a Python that the job has started."""
    choices = install(sys.argv)
    if choices is None:
        return
    sys.meta_path.insert(0, _OwnPackage(choices.snapshot.left_out, choices.package))
    script = choices.entry(sys.argv[0])
    if script and not script.seems_unchanged() and not os.path.isdir(script.copy) and choices.to_read(script.path):
        run_through_view(sys.argv[0])


TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType


class _OwnPackage:
    """Where this Python would import the Orchestrate that launched the job, gives it the rank's copy of that."""

    def __init__(self, installed: str, copy: str) -> None:
        self._installed = installed
        self._copy = copy

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "orchestrate":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, None)
            if spec is None:
                continue
            if spec.origin and os.path.dirname(os.path.realpath(spec.origin)) == self._installed:
                return PathFinder.find_spec(name, [os.path.dirname(self._copy)])
            return None
        return None


def run_through_view(script: str) -> None:
    """Have `python FILE` run the snapshot's copy of a file that has changed since the launch.

    Python opens that file in C, where no patch reaches. But it first asks for an importer of the path, as it would run
    the `__main__` of a folder or an archive.
    """
    # Since 3.9 Python has made the path absolute, in just this way.
    path = os.path.join(os.getcwd(), script) if sys.version_info >= (3, 9) else script
    sys.path_importer_cache[path] = _Importer(path)


class _Importer:
    def __init__(self, path: str) -> None:
        self._path = path

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, origin=self._path) if name == "__main__" else None  # type: ignore[arg-type]

    def get_code(self, name: str) -> CodeType:
        return compile("__loader__.run(globals())", "<snapshot>", "exec")

    def run(self, namespace: dict[str, object]) -> None:
        """Give the script the path and the globals that it has under plain Python."""
        del sys.path_importer_cache[self._path]
        sys.path[0] = os.path.dirname(os.path.realpath(self._path))
        if getattr(sys.flags, "safe_path", False):
            del sys.path[0]
        loader = SourceFileLoader("__main__", self._path)
        namespace.update(__spec__=None, __package__=None, __cached__=None, __loader__=loader)
        exec(loader.source_to_code(loader.get_data(self._path), self._path), namespace)
