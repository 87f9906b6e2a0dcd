"""Pickles a dataset, with the variables that the program has changed since the worker server was forked.

A changed variable that the worker's code names is sent. One that it does not name is sent if it is
plain and small, and otherwise replaced by something that raises: the worker never sees a stale value.
"""

import dis
import importlib
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any, NoReturn

import cloudpickle

from orchestrate.job.patches import python_hooks
from orchestrate.util import stacks
from orchestrate.util.pickling import importable
from orchestrate.workers import client, installed, payload, variables
from orchestrate.workers.payload import Payload, Unsendable
from orchestrate.workers.variables import DEFINITIONS, LOCKS, Variable, is_plain

_MOST_PARTS_TRIED = 20
_NAMES_ANYTHING = {"globals", "eval", "exec", "getattr", "hasattr", "vars", "__dict__"}


class DatasetPickler:
    def __init__(self, renews_locks: bool) -> None:
        """Whatever might differ from fork raises Unsendable. With `renews_locks`, any lock or pool is made anew."""
        self._renews_locks = renews_locks
        self._opaque: dict[variables.Key, Variable] = {}
        self._global_locks: set[int] = set()
        self.names: set[str] = set()  # The worker's code mentions these.
        self.modules: set[str] = set()  # The worker must import these.
        self._scanned: dict[int, Any] = {}  # The definitions are kept by their address.
        self._own = {module.__name__ for module in stacks.users_modules()}
        self.variables = variables.find()
        self._unnamed = dict(self.variables)  # No code that has been scanned so far mentions these.
        self._changed: set[variables.Key] = set()
        self._definitions: dict[variables.Key, list[Any]] = {}  # Each unchanged value holds these.
        self._unchanged: dict[int, variables.Key] = {}  # The unchanged variables, by their value's address.
        for key, variable in self._unnamed.items():
            self._compare(key, variable)
        self.payload = Payload(self._by_name)

    def _compare(self, key: variables.Key, variable: Variable) -> None:
        if isinstance(variable.value, LOCKS):
            self._global_locks.add(id(variable.value))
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
                if now.is_opaque:
                    self._opaque[key] = variable
                self._definitions[key] = now.definitions
                self._unchanged[id(variable.value)] = key

    def add(self, obj: Any, label: str | None = None) -> None:
        try:
            self.payload.add(obj)
        except Unsendable:
            raise
        except Exception as error:  # A __reduce__ may raise anything.
            if label is None:
                obj = obj[0] if type(obj) is list and len(obj) == 1 else obj  # torch 2.14 wraps the dataset.
                label = getattr(obj, "__qualname__", type(obj).__name__)
            raise Unsendable(f"{self._culprit(obj, label, set())} cannot be sent to them ({error})") from None
        if self.payload.pickler.reorders_a_set:
            raise Unsendable("the copy of a set would have its items in another order")

    def _take_from_server(self, key: variables.Key) -> None:
        """Note that the worker will use the server's own value of a variable."""
        if key in self._opaque:
            raise Unsendable(f"there is no telling whether {self._opaque[key]} has changed since the imports")
        for definition in self._definitions.get(key, ()):
            self._scan(definition)

    def late_modules(self) -> list[types.ModuleType]:
        """Return the user's modules that the worker needs and the server lacks."""
        names = [name for name in sys.modules if name in self.modules and name in self._own and name != "__main__"]
        return [sys.modules[name] for name in names if client.module_in_server(name) is not sys.modules[name]]

    def assignments(self) -> Iterator[tuple[Variable, Any]]:
        """Yield each variable to assign in the worker, with its value. Adding one may name further ones."""
        while named := [variable for variable in self._unnamed.values() if self._is_named(variable)]:
            for variable in named:
                del self._unnamed[variable.key]
                if variable.key in self._changed:
                    yield variable, variable.value
                else:
                    self._take_from_server(variable.key)
        for key, variable in self._unnamed.items():
            if key in self._changed and client.has_loaded(variable.owner, self.modules):
                if is_plain(variable.value):
                    yield variable, variable.value
                elif isinstance(variable.name, str) and not self._comes_with_import(variable):
                    yield variable, NotSent(str(variable))

    def _comes_with_import(self, variable: Variable) -> bool:
        """Return whether it is a definition or a lock in a module that the worker imports for itself."""
        imported = variable.owner is not sys.modules["__main__"] and variable.key not in client.baseline()
        return variable.name in variables.DEFAULTS or (
            imported and issubclass(type(variable.value), (*DEFINITIONS, *LOCKS, *variables.METHODS))
        )

    def _is_named(self, variable: Variable) -> bool:
        if not client.has_loaded(variable.owner, self.modules):
            return False
        if isinstance(variable.owner, types.FunctionType):
            return id(variable.owner) in self._scanned
        return variable.name in self.names or bool(self.names & _NAMES_ANYTHING)

    def _by_name(self, obj: Any) -> Any:
        """Return a reduction for what the worker has already, or can import. None leaves `obj` to the payload."""
        is_definition = isinstance(obj, DEFINITIONS)
        if is_definition:
            self._scan(obj)
        if key := self._unchanged.get(id(obj)):
            self._take_from_server(key)
            return client.baseline_value, key
        if isinstance(obj, set | frozenset) and len(obj) > 1 and not client.hashes_alike():
            raise Unsendable("a set would have its items in another order in a new Python")
        if type(obj) in (list, dict, set, frozenset, bytearray):
            return None
        if is_definition:
            return self._reduce_definition(obj)
        if reduction := installed.reduce_by_reference(obj):
            return reduction
        if id(obj) in self._global_locks or self._renews_locks:
            reduction = reduce_as_new(obj)
            if reduction:
                return reduction
        if lack := self._what_a_copy_lacks(obj):
            raise Unsendable(lack)
        return None

    def _what_a_copy_lacks(self, obj: Any) -> str | None:
        if isinstance(obj, variables.CACHED_FUNCTION):
            self._scan(obj.__wrapped__)
            if obj.cache_info().currsize and obj.__module__ in self._own:
                return f"the results that {obj.__wrapped__.__qualname__} has cached cannot be sent to them"
        if isinstance(obj, sys.modules["torch"].Tensor) and (obj.grad_fn is not None or obj.grad is not None):
            return "the copy of a tensor would lack its gradient"
        if isinstance(obj, sys.modules["numpy"].ndarray) and obj.size and not obj.dtype.hasobject:
            return None  # The payload copies its attributes too.
        return variables.pickling_flaw(obj)

    def _reduce_definition(self, definition: Any) -> Any:
        if isinstance(definition, types.ModuleType):
            name = definition.__name__
            if sys.modules.get(name) is not definition or client.module_in_server(name) not in (None, definition):
                raise TypeError(f"importing {name} would not give this module")
            return _import_from_file, (name, vars(definition).get("__file__"))
        # What the user's module in the server has under this name is another definition, or else it were unchanged.
        is_redefined = definition.__module__ in self._own and client.module_in_server(definition.__module__)
        if importable(definition) and definition.__module__ != "__main__" and not is_redefined:
            return NotImplemented
        if isinstance(definition, types.FunctionType):
            module = sys.modules.get(definition.__globals__.get("__name__", ""))
            if module and vars(module) is definition.__globals__:
                return payload.reduce_function(definition)
        elif importable(definition) and definition.__module__ != "__main__":
            raise TypeError(f"{definition.__qualname__} has been redefined since the imports")
        return cloudpickle.Pickler.reducer_override(self.payload.pickler, definition)  # By value.

    def _scan(self, definition: Any) -> None:
        """Note the names that a definition of the user's mentions."""
        if id(definition) in self._scanned:
            return
        self._scanned[id(definition)] = definition
        module = definition.__name__ if isinstance(definition, types.ModuleType) else definition.__module__
        self.modules.add(module)
        if isinstance(definition, types.FunctionType) and definition.__globals__.get("__name__") in self._own:
            self.modules.add(definition.__globals__["__name__"])
            for code in variables.nested_code(definition.__code__):
                self.names.update(code.co_names)
                if _uses_global(code, "id"):
                    raise Unsendable(f"{definition.__qualname__} calls id(), which is another number for a copy")
                if not client.hashes_alike() and _depends_on_hashes(code):
                    raise Unsendable(
                        f"{definition.__qualname__} uses hash() or a set, which a new Python orders differently"
                    )
                # A module that the function imports for itself is loaded under fork, with all its changes.
                self.modules.update(name for name in code.co_names if name in sys.modules)
            self.modules.update(name for name in self._own if name.rpartition(".")[2] in self.names)
        if module in self._own and not isinstance(definition, types.ModuleType):
            for part in _parts(definition):
                self._scan(part)

    def _culprit(self, obj: Any, label: str, seen: set[int]) -> str:
        """Return the path to the innermost part of `obj` that cannot be sent."""
        seen.add(id(obj))
        if len(seen) >= _MOST_PARTS_TRIED:
            return label
        for name, part in _members(obj):
            if id(part) not in seen and not is_plain(part, 10):
                try:
                    self.payload = Payload(self._by_name)
                    self.payload.add(part)
                except Exception:
                    return self._culprit(part, f"{label}{name}", seen)
        return label


def _import_from_file(name: str, file: str | None) -> types.ModuleType:
    """Runs in the worker."""
    module = importlib.import_module(name)
    # A warm rank has loaded our own package from where it is installed, and a new interpreter from the run's copy.
    may_differ = name == "__main__" or installed.is_ours(name)
    if not may_differ and vars(module).get("__file__") != file:  # A server may be older than the program.
        raise Unsendable(f"the module {name} was loaded from {file}, and importing it gives another")
    return module


def _uses_global(code: types.CodeType, *names: str) -> bool:
    if not set(names).intersection(code.co_names):
        return False
    return any(each.opname == "LOAD_GLOBAL" and each.argval in names for each in dis.get_instructions(code))


def _depends_on_hashes(code: types.CodeType) -> bool:
    builds_a_set = any(each.opname == "BUILD_SET" for each in dis.get_instructions(code))
    return builds_a_set or _uses_global(code, "hash", "set", "frozenset")


def _parts(definition: Any) -> Iterator[Any]:
    """Yield the functions and classes that using a definition may run, other than through a global name."""
    if isinstance(definition, type):
        members = [*definition.__bases__, *vars(definition).values()]
    else:
        members = [value for _, value in _members(definition)]
    for member in members:
        for attribute in ("__func__", "fget", "func", "__wrapped__"):  # Unwrap static, class and cached methods.
            if hasattr(type(member), "__get__"):
                member = getattr(member, attribute, member)
        if issubclass(type(member), type | types.FunctionType):
            yield member
    yield from (m for m in members if isinstance(m, types.FunctionType))


def _members(obj: Any) -> list[tuple[str, Any]]:
    if isinstance(obj, types.FunctionType):
        cells = payload.reduce_function(obj)[2][0]
        return [(f".{obj.__code__.co_freevars[index]}", value) for index, value in cells.items()]
    if isinstance(obj, dict):
        return [(f"[{key!r}]", value) for key, value in obj.items()]
    if isinstance(obj, list | tuple):
        return [(f"[{index}]", value) for index, value in enumerate(obj)]
    return [(f".{name}", value) for name, value in getattr(obj, "__dict__", {}).items()]


def reduce_as_new(obj: Any) -> Any:
    """Return a reduction to an open lock or a new thread pool, or None if `obj` is neither.

    The threads that hold the rank's locks and serve its pools do not exist in a worker.
    """
    if isinstance(obj, LOCKS):
        return _new_lock, (isinstance(obj, LOCKS[1]),)
    if isinstance(obj, threading.Thread):
        return NotSent, (f"the thread {obj.name}",)
    return python_hooks.reduce_thread_pool(obj)


def _new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


class NotSent:
    """What a worker gets in place of a variable that is not sent to it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> Any:
        return NotSent, (self._name,)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            f"{self._name} was not sent to this loader worker, whose code does not name it. "
            "Make it an attribute of the dataset, or set hydra.launcher.start_method=fork."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    __call__ = __getitem__ = __iter__ = __len__ = __bool__ = __eq__ = __str__ = __contains__ = _refuse
