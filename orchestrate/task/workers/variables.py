"""The variables of the user's modules, and which have changed since the worker server was forked."""

import contextlib
import enum
import pickle
import sys
import types
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from orchestrate.task import stacks
from orchestrate.task.workers import parcel

Key = tuple[int, str | int]  # the address of a variable's owner, and its name
DEFINITIONS = (type, types.FunctionType, types.ModuleType)
_ATOMS = (type(None), bool, int, float, complex, str, bytes, *DEFINITIONS, staticmethod, classmethod, property)
DEFAULTS = ("__defaults__", "__kwdefaults__")


class Variable(NamedTuple):
    """A module's global, a class's attribute, or a function's attribute, defaults or closure cell."""

    owner: Any
    name: str | int  # a cell has its index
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
    found, owners, seen = {}, list[Any](modules), set(map(id, modules))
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
            with contextlib.suppress(ValueError):  # not bound yet
                yield Variable(owner, index, cell.cell_contents)


def _is_descriptor(owner: Any, value: Any) -> bool:
    return isinstance(owner, type) and hasattr(type(value), "__get__")


def is_atom(value: Any) -> bool:
    return issubclass(type(value), _ATOMS)


class Fingerprint(pickle.Pickler):
    """A checksum of a value's state. What cannot be pickled counts by its address."""

    def __init__(self, value: Any) -> None:
        self.checksum: int | None = 0
        self.definitions: list[Any] = []  # the classes and functions met on the way
        super().__init__(self, protocol=5, buffer_callback=lambda buffer: self.write(buffer.raw()))
        try:
            self.dump(value)
        except Exception:  # too deep, or changing under us: it counts as changed
            self.checksum = None

    def write(self, data: Any) -> None:
        self.checksum = zlib.crc32(data, self.checksum or 0)

    def reducer_override(self, obj: Any) -> Any:
        torch, numpy = sys.modules["torch"], sys.modules["numpy"]
        if obj is int:
            return NotImplemented
        if isinstance(obj, DEFINITIONS):
            self.definitions.append(obj)
            return int, (id(obj),)
        if isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
            storage = getattr(obj, "_untyped_storage", obj)
            private = storage.device.type == "cpu" and storage.nbytes() and not storage.is_shared()
            return int, (zlib.crc32(parcel.storage_bytes(storage)) if private else storage.data_ptr(),)
        if not (isinstance(obj, numpy.ndarray) and isinstance(parcel.memory_owner(obj), numpy.memmap)):
            with contextlib.suppress(Exception):  # whatever a __reduce__ raises
                if isinstance(reduction := obj.__reduce_ex__(5), tuple):
                    return _loosely(reduction)
        self.definitions.append(type(obj))
        return int, (id(obj),)


def _loosely(reduction: tuple[Any, ...]) -> tuple[Any, ...]:
    """The same content, without the checks that matter only for loading."""
    constructor, arguments, *rest = reduction
    return int, (getattr(constructor, "__name__", ""), arguments), *rest[:3]


def checksums(variables: dict[Key, Variable]) -> dict[Key, int | None]:
    return {key: Fingerprint(v.value).checksum for key, v in variables.items() if not is_atom(v.value)}
