"""Has `python FILE` run the snapshot's copy of a file that has changed since the launch.

Python opens that file in C, where no patch reaches. But it first asks for an importer of the path, as it would run the
`__main__` of a folder or an archive.
"""

from __future__ import annotations

import os
import sys
from _frozen_importlib import ModuleSpec
from _frozen_importlib_external import SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType


def run_through_view(script: str) -> None:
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
