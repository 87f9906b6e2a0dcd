"""The variables of the user's modules, and which have changed since the worker server was forked."""

import contextlib
import copyreg
import enum
import functools
import mmap
import pickle
import struct
import sys
import threading
import types
import zlib
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from orchestrate.job.patches import torch_hooks
from orchestrate.util import stacks
from orchestrate.workers import payload

Key = tuple[int, str | int]  # The address of a variable's owner, and the variable's name.
DEFINITIONS = (type, types.FunctionType, types.ModuleType)
_ATOMS = (type(None), bool, int, float, complex, str, bytes, *DEFINITIONS, staticmethod, classmethod, property)
DEFAULTS = ("__defaults__", "__kwdefaults__")
LOCKS = (type(threading.Lock()), type(threading.RLock()))
CACHED_FUNCTION = type(functools.cache(int))
METHODS = (staticmethod, classmethod, property, CACHED_FUNCTION)
# Types that cannot be pickled, yet hold nothing that a worker could miss.
_STATELESS = (*LOCKS, types.CodeType, types.MemberDescriptorType, types.GetSetDescriptorType, struct.Struct)


class Variable(NamedTuple):
    """A module's global, a class's attribute, or a function's attribute, defaults or closure cell."""

    owner: Any
    name: str | int  # A cell has its index.
    value: Any

    @property
    def key(self) -> Key:
        """Holds in the server too: a fork keeps addresses."""
        return id(self.owner), self.name

    def __str__(self) -> str:
        name = self.owner.__code__.co_freevars[self.name] if isinstance(self.name, int) else self.name
        return f"{self.owner.__name__}.{name}"


def assign(owner: Any, name: str | int, value: Any) -> None:
    if isinstance(name, int):
        owner.__closure__[name].cell_contents = value
    else:
        setattr(owner, name, value)


def find() -> dict[Key, Variable]:
    modules = stacks.users_modules()
    names = {module.__name__ for module in modules}
    found = {}
    owners = list[Any](modules)
    seen = set(map(id, modules))
    for owner in owners:
        for variable in _variables_of(owner):
            found[variable.key] = variable
            value = variable.value
            defined = issubclass(type(value), type | types.FunctionType) and value.__module__ in names
            if defined and id(value) not in seen and not isinstance(value, enum.EnumMeta):
                seen.add(id(value))
                owners.append(value)
    return found


def _variables_of(owner: Any) -> Iterator[Variable]:
    for name, value in list(vars(owner).items()):
        internal = (name.startswith("__") and name != "__file__") or name == "_abc_impl"
        if isinstance(value, types.FunctionType) or not (internal or _is_descriptor(owner, value)):
            yield Variable(owner, name, value)
    if isinstance(owner, types.FunctionType):
        yield from (Variable(owner, name, getattr(owner, name)) for name in DEFAULTS if getattr(owner, name))
        for index, cell in enumerate(owner.__closure__ or ()):
            with contextlib.suppress(ValueError):  # The cell is not bound yet.
                yield Variable(owner, index, cell.cell_contents)


def _is_descriptor(owner: Any, value: Any) -> bool:
    return isinstance(owner, type) and hasattr(type(value), "__get__") and not issubclass(type(value), METHODS)


def is_atom(value: Any) -> bool:
    return issubclass(type(value), _ATOMS)


def is_plain(value: Any, most_items: int = 1000) -> bool:
    """Return whether a value is small, and sure to load without side effects."""
    values = [value]
    for each in values:
        if type(each) in (list, tuple, dict):
            if len(values) + len(each) > most_items:
                return False
            values.extend(each.items() if type(each) is dict else each)
        elif type(each) in (str, bytes):
            if len(each) >= 100_000:
                return False
        elif type(each) not in (type(None), bool, int, float) and not issubclass(type(each), PurePath):
            return False
    return True


def nested_code(code: types.CodeType) -> list[types.CodeType]:
    """Return a function's code, and that of the functions and classes that it defines."""
    codes = [code]
    for each in codes:
        codes.extend(constant for constant in each.co_consts if isinstance(constant, types.CodeType))
    return codes


def pickling_flaw(obj: Any) -> str | None:
    """Return why a pickled copy of this object may differ from it, if it is of one of the user's classes."""
    kind: Any = type(obj)
    if hook := _own_pickling_hook(kind):
        return f"{kind.__qualname__} has its own {hook}, which a copy goes through and a forked worker does not"
    if _inherits_a_reducer(kind) and getattr(obj, "__dict__", None):
        return f"a copy of a {kind.__qualname__} may lose its attributes"
    return None


def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return stacks.is_users(file) if file else kind.__module__ == "__main__"


@functools.cache
def _own_pickling_hook(kind: type) -> str | None:
    hooks = ["__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"]
    if issubclass(kind, dict | list):
        hooks += ["__setitem__", "__iter__", "items", "append", "extend"]
    classes = [each for each in kind.__mro__ if _is_users_class(each) and not issubclass(each, enum.Enum)]
    return next((hook for each in classes for hook in hooks if hook in vars(each)), None)


@functools.cache
def _inherits_a_reducer(kind: Any) -> bool:
    is_default = (kind.__reduce__, kind.__reduce_ex__) == (object.__reduce__, object.__reduce_ex__)
    return _is_users_class(kind) and not is_default and not issubclass(kind, enum.Enum)


class Fingerprint(pickle.Pickler):
    """A checksum of a value's state. What cannot be pickled counts by its address."""

    def __init__(self, value: Any) -> None:
        self.checksum: int | None = 0
        self.definitions: list[Any] = []  # The classes and functions that were met on the way.
        self.is_opaque = False  # A part of it may have changed without a change in the checksum.
        super().__init__(self, protocol=5, buffer_callback=lambda buffer: self.write(buffer.raw()))
        try:
            self.dump(value)
        except Exception:  # A value that is too deep, or is changing under us, counts as changed.
            self.checksum = None

    def write(self, data: Any) -> None:
        self.checksum = zlib.crc32(data, self.checksum or 0)

    def reducer_override(self, obj: Any) -> Any:
        torch = sys.modules["torch"]
        numpy = sys.modules["numpy"]
        if obj is int:
            return NotImplemented
        if isinstance(obj, DEFINITIONS):
            self.definitions.append(obj)
            return int, (id(obj),)
        if isinstance(obj, CACHED_FUNCTION):
            self.definitions.append(obj.__wrapped__)
            return int, (id(obj), obj.cache_info().misses)
        if isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
            storage = torch_hooks.untyped(obj)
            if storage.device.type != "cpu" or not storage.nbytes() or storage.is_shared():
                return int, (storage.data_ptr(),)
            return int, (zlib.crc32(payload.memory_at(storage.data_ptr(), storage.nbytes())),)
        if isinstance(obj, numpy.ndarray) and _is_on_shared_file(obj, numpy):
            return int, (id(obj),)
        try:
            reduce = copyreg.dispatch_table.get(type(obj))
            reduction = reduce(obj) if reduce else obj.__reduce_ex__(5)
        except Exception:  # A __reduce__ may raise anything.
            reduction = None
            self.is_opaque |= not _is_the_same_in_any_fork(obj)
        if isinstance(reduction, tuple):
            self.is_opaque |= bool(pickling_flaw(obj))
            return _loosely(reduction)
        self.definitions.append(type(obj))
        return int, (id(obj),)


def _is_on_shared_file(array: Any, numpy: Any) -> bool:
    """Such an array is the same in the server, and may be far too large to read."""
    while isinstance(array.base, numpy.ndarray):
        array = array.base
    return isinstance(array.base, mmap.mmap) and getattr(array, "mode", None) != "c"


def _is_the_same_in_any_fork(obj: Any) -> bool:
    is_shared = type(obj).__module__.startswith("multiprocessing.")
    return is_shared or isinstance(obj, _STATELESS) or obj is sys.stdout or obj is sys.stderr


def _loosely(reduction: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the same content, without the checks that matter only for loading."""
    constructor, arguments, *rest = reduction
    return int, (getattr(constructor, "__name__", ""), arguments), *rest[:3]


def checksums(variables: dict[Key, Variable]) -> dict[Key, int | None]:
    return {key: Fingerprint(v.value).checksum for key, v in variables.items() if not is_atom(v.value)}
