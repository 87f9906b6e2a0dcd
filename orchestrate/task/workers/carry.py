"""Packs a dataset, with the variables that the program has changed since the worker server was forked.

A changed variable that the worker's code names is sent. One that it does not name is sent if it is
plain and small, and otherwise replaced by something that raises: the worker never sees a stale value.
"""

import importlib
import sys
import threading
import types
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import cloudpickle

from orchestrate.pickling import importable
from orchestrate.task import stacks
from orchestrate.task.workers import client, parcel, variables
from orchestrate.task.workers.parcel import Parcel, Unsendable
from orchestrate.task.workers.placeholders import FreshLock, NotSent
from orchestrate.task.workers.variables import DEFINITIONS, Variable

_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
_NAMES_ANYTHING = {"globals", "eval", "exec"}


class Packer:
    def __init__(self) -> None:
        self.names: set[str] = set()  # that the worker's code mentions
        self.modules: set[str] = set()  # that the worker must import
        self._scanned: dict[int, Any] = {}  # definitions, by their address
        self._own = {module.__name__ for module in stacks.users_modules()}
        self._unnamed = variables.find()  # that no code scanned so far mentions
        self._changed: set[variables.Key] = set()
        self._definitions: dict[variables.Key, list[Any]] = {}  # within each unchanged value
        self._unchanged: dict[int, variables.Key] = {}  # by the value's address
        for key, variable in self._unnamed.items():
            self._compare(key, variable)
        self.parcel = Parcel(self._by_name)

    def _compare(self, key: variables.Key, variable: Variable) -> None:
        before = client.baseline().get(key)
        if before is None or before.value is not variable.value:
            self._changed.add(key)
        elif variables.is_atom(variable.value):
            self._definitions[key] = [variable.value] if isinstance(variable.value, DEFINITIONS) else []
            self._unchanged[id(variable.value)] = key
        else:
            now = variables.Fingerprint(variable.value)
            if now.checksum is None or now.checksum != client.baseline_checksums()[key]:
                self._changed.add(key)
            else:
                self._definitions[key] = now.definitions
                self._unchanged[id(variable.value)] = key

    def add(self, obj: Any, label: str | None = None) -> None:
        try:
            self.parcel.add(obj)
        except Exception as error:  # whatever a __reduce__ raises
            if label is None:
                obj = obj[0] if type(obj) is list and len(obj) == 1 else obj  # torch 2.14 wraps the dataset
                label = getattr(obj, "__qualname__", type(obj).__name__)
            raise Unsendable(f"{self._culprit(obj, label, set())} cannot be sent to them ({error})") from None

    def assignments(self) -> Iterator[tuple[Variable, Any]]:
        """Each variable to assign in the worker, with its value. Adding one may name further ones."""
        while named := [variable for variable in self._unnamed.values() if self._is_named(variable)]:
            for variable in named:
                del self._unnamed[variable.key]
                for definition in self._definitions.get(variable.key, ()):
                    self._scan(definition)
                if variable.key in self._changed:
                    lock = _LOCKS.get(type(variable.value))
                    yield variable, FreshLock(lock) if lock else variable.value
        for key, variable in self._unnamed.items():
            if key in self._changed and client.has_loaded(variable.owner, self.modules):
                if _is_plain(variable.value, [1000]):
                    yield variable, variable.value
                elif isinstance(variable.name, str) and not self._comes_with_import(variable):
                    yield variable, NotSent(str(variable))

    def _comes_with_import(self, variable: Variable) -> bool:
        """True of a definition or a lock in a module that the worker imports for itself."""
        imported = variable.owner is not sys.modules["__main__"] and variable.key not in client.baseline()
        return variable.name in variables.DEFAULTS or (
            imported and issubclass(type(variable.value), (*DEFINITIONS, *_LOCKS))
        )

    def _is_named(self, variable: Variable) -> bool:
        if not client.has_loaded(variable.owner, self.modules):
            return False
        if isinstance(variable.owner, types.FunctionType):
            return id(variable.owner) in self._scanned
        return variable.name in self.names or bool(self.names & _NAMES_ANYTHING)

    def _by_name(self, obj: Any) -> Any:
        """A reduction for what the worker has already, or can import. None leaves `obj` to the parcel."""
        is_definition = isinstance(obj, DEFINITIONS)
        if is_definition:
            self._scan(obj)
        if key := self._unchanged.get(id(obj)):
            return client.baseline_value, key
        if not is_definition:
            return None
        if isinstance(obj, types.ModuleType):
            return importlib.import_module, (obj.__name__,)
        if importable(obj) and obj.__module__ != "__main__":
            return NotImplemented
        if isinstance(obj, types.FunctionType) and obj.__globals__.get("__name__") in sys.modules:
            return parcel.reduce_function(obj)
        return cloudpickle.Pickler.reducer_override(self.parcel.pickler, obj)  # by value

    def _scan(self, definition: Any) -> None:
        """Note the names that a definition of the user's mentions."""
        if id(definition) in self._scanned:
            return
        self._scanned[id(definition)] = definition
        module = definition.__name__ if isinstance(definition, types.ModuleType) else definition.__module__
        self.modules.add(module)
        if isinstance(definition, types.FunctionType) and definition.__globals__.get("__name__") in self._own:
            self.modules.add(definition.__globals__["__name__"])
            codes = [definition.__code__]
            for code in codes:
                self.names.update(code.co_names)
                codes.extend(constant for constant in code.co_consts if isinstance(constant, types.CodeType))
            # A module that the function imports for itself is loaded under fork, with all its changes.
            self.modules.update(
                name for name in self._own if name.rpartition(".")[2] in self.names or name in self.names
            )
        if module in self._own and not isinstance(definition, types.ModuleType):
            for part in _parts(definition):
                self._scan(part)

    def _culprit(self, obj: Any, label: str, seen: set[int]) -> str:
        """The path to the innermost part of `obj` that cannot be sent."""
        seen.add(id(obj))
        for name, part in _members(obj) if len(seen) < 20 else ():
            if id(part) not in seen and not _is_plain(part, [10]):
                try:
                    self.parcel = Parcel(self._by_name)
                    self.parcel.add(part)
                except Exception:
                    return self._culprit(part, f"{label}{name}", seen)
        return label


def _parts(definition: Any) -> Iterator[Any]:
    """The functions and classes that using a definition may run, other than through a global name."""
    if isinstance(definition, type):
        members = [*definition.__bases__, *vars(definition).values()]
    else:
        members = [value for _, value in _members(definition)]
    for member in members:
        for attribute in ("__func__", "fget", "func", "__wrapped__"):  # static, class and cached methods
            member = getattr(member, attribute, member) if hasattr(type(member), "__get__") else member
        if issubclass(type(member), type | types.FunctionType):
            yield member
    yield from (m for m in members if isinstance(m, types.FunctionType))


def _members(obj: Any) -> list[tuple[str, Any]]:
    if isinstance(obj, types.FunctionType):
        cells = parcel.reduce_function(obj)[2][0]
        return [(f".{obj.__code__.co_freevars[index]}", value) for index, value in cells.items()]
    if isinstance(obj, dict):
        return [(f"[{key!r}]", value) for key, value in obj.items()]
    if isinstance(obj, list | tuple):
        return [(f"[{index}]", value) for index, value in enumerate(obj)]
    return [(f".{name}", value) for name, value in getattr(obj, "__dict__", {}).items()]


def _is_plain(value: Any, budget: list[int]) -> bool:
    """Small, and sure to load without side effects."""
    budget[0] -= 1
    if budget[0] < 0:
        return False
    if type(value) in (list, tuple, set, frozenset):
        return all(_is_plain(item, budget) for item in value)
    if type(value) is dict:
        return all(_is_plain(item, budget) for item in value.items())
    if type(value) in (str, bytes):
        return len(value) < 100_000
    return type(value) in (type(None), bool, int, float) or isinstance(value, PurePath)
