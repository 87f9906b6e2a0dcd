"""Pickles of the user's objects, for another process."""

import io
import marshal
import sys
import types
from typing import Any

import cloudpickle


def importable(definition: Any) -> bool:
    """Return whether a class or function can be found again by its name."""
    found: Any = sys.modules.get(getattr(definition, "__module__", ""))
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names that cloudpickle drops from code, so that tracebacks have their source lines."""

    def __init__(self, file: io.BytesIO, protocol: int | None = None) -> None:
        self.dispatch_table = dict(cloudpickle.Pickler.dispatch_table)  # Its own is a ChainMap, and far slower.
        super().__init__(file, protocol)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


class SameProgramPickler(Pickler):
    """Sends what `__main__` defines by name. A copy would be another class, without its source lines."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType) and importable(obj):
            return NotImplemented
        return super().reducer_override(obj)


def dumps(obj: object, same_program: bool) -> bytes:
    buffer = io.BytesIO()
    (SameProgramPickler if same_program else Pickler)(buffer).dump(obj)
    return buffer.getvalue()
