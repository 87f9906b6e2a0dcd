"""Runs in a keeper: tells whether the imports that it has made for one launch are those that the next would make."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from orchestrate.backends import preload
from orchestrate.backends.held.messages import Setting
from orchestrate.backends.protocol import WarmStart
from orchestrate.runs import packages
from orchestrate.util import environment, procfs

_Stamp = tuple[int, int, int] | None


class Imports:
    def __init__(self, setting: Setting) -> None:
        """Make this once the imports are done."""
        self._setting = setting
        modules = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
        libraries = map(os.fsdecode, procfs.libraries())
        self._stamps = _stamps({*libraries, *(file for file in modules if isinstance(file, str))})
        self._packages = packages.installed(sys.path)

    def serve(self, new: Setting, wanted: WarmStart | None) -> bool:
        old = self._setting
        if wanted is None or _interpreter(new) != _interpreter(old):
            return False
        if packages.installed(sys.path) != self._packages or _stamps(self._stamps) != self._stamps:
            return False
        return preload.would_import_the_same(wanted, new.env)


def _interpreter(setting: Setting) -> tuple[object, ...]:
    """Return all that Python takes in as it starts. A copy of our package lies in a folder named for its version."""
    variables = {name: value for name, value in setting.env.items() if environment.is_read_at_start(name)}
    version = Path(setting.package).parent.name
    return setting.python, setting.search_path, setting.cwd, setting.limits, version, variables


def _stamps(paths: Iterable[str]) -> dict[str, _Stamp]:
    return {path: _stamp(path) for path in paths}


def _stamp(path: str) -> _Stamp:
    """On NFS, only opening a file makes sure that another host's change to it shows."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    found = os.fstat(fd)
    os.close(fd)
    return found.st_ino, found.st_size, found.st_mtime_ns
