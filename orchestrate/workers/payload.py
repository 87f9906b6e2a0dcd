"""Pickles for a worker. Arrays go into one file in memory, which all the workers map instead of copying."""

import bisect
import contextlib
import ctypes
import functools
import importlib
import io
import mmap
import multiprocessing.context
import operator
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from orchestrate.job.patches import python_hooks, torch_hooks
from orchestrate.util import file_descriptors, procfs
from orchestrate.util.pickling import SameProgramPickler

_ALIGNMENT = 64
_CONTAINERS = {list, dict, set, frozenset, bytearray}

# In the worker, these describe the payload that is being loaded.
_inherited: list[int] = []
_segments: list[tuple[int, memoryview]] = []  # Each piece of the rank's memory, by the address that it had there.


class Unsendable(Exception):
    """The message completes "workers start by fork, because ..."."""


class _Inherited:
    """multiprocessing's stand-in for a descriptor, within a pickle."""

    def __init__(self, index: int) -> None:
        self._index = index

    def detach(self) -> int:
        return _inherited[self._index]


class Payload:
    """A series of pickles with one memo, and the descriptors and the memory that they refer to."""

    DupFd = _Inherited

    def __init__(self, by_name: Callable[[Any], Any] = lambda obj: None) -> None:
        """`by_name` gives a reduction, or NotImplemented, for objects that the worker already has. Else None."""
        self.fds = [file_descriptors.memory_file()]
        self._stream = io.BytesIO()
        self.pickler = _Pickler(self._stream, by_name)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.fds[0])

    @classmethod
    def of(cls, obj: object) -> "Payload":
        payload = cls()
        payload.add(obj)
        return payload.seal()

    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(fd)
        return len(self.fds) - 1

    def add(self, obj: object) -> None:
        multiprocessing.context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            self.pickler.dump(obj)
        finally:
            multiprocessing.context.set_spawning_popen(None)

    def seal(self) -> "Payload":
        """Write the file: the pickles, the pieces of memory, a table of those, and where the table begins.

        Ranges that overlap in the rank are written once, so arrays that share memory there do so in the worker.
        """
        with open(self.fds[0], "wb", closefd=False) as file:
            stream_size = file.write(self._stream.getbuffer())
            table = []
            for start, end in _merged(self.pickler.ranges):
                file.write(bytes((start - file.tell()) % _ALIGNMENT))
                table.append((start, file.tell(), file.write(memory_at(start, end - start))))
            file.write(pickle.dumps((stream_size, table)) + file.tell().to_bytes(8, "little"))
        del self.pickler, self._stream  # The pickler's memo kept that memory alive until now.
        return self


def _merged(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def load_all(fds: list[int]) -> Iterator[Any]:
    """Yield each object in turn. The mapping is private, so a worker that writes to an array changes its own."""
    memory = memoryview(mmap.mmap(fds[0], 0, access=mmap.ACCESS_COPY))
    stream_size, table = pickle.loads(memory[int.from_bytes(memory[-8:], "little") : -8])
    _inherited[:] = fds
    _segments[:] = [(address, memory[offset : offset + size]) for address, offset, size in table]
    unpickler = _Unpickler(io.BytesIO(memory[:stream_size]))
    with contextlib.suppress(EOFError):
        while True:
            yield unpickler.load()


def memory_at(address: int, size: int) -> Any:
    """Return a view of this process's memory. Going through numpy would leave the user's tensor unresizable."""
    return (ctypes.c_ubyte * size).from_address(address)


class _Call:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> Any:
        return self._reduction


class _Pickler(SameProgramPickler):
    def __init__(self, file: io.BytesIO, by_name: Callable[[Any], Any]) -> None:
        super().__init__(file, protocol=5)
        self.ranges: list[tuple[int, int]] = []
        self.reorders_a_set = False
        self._by_name = by_name
        self._numpy = sys.modules["numpy"]
        self._torch = sys.modules["torch"]

    def persistent_id(self, obj: Any) -> Any:
        """The only hook that the pickler calls for Python's own containers."""
        if type(obj) not in _CONTAINERS:
            return None
        if reduction := self._by_name(obj):
            return _Call(reduction[0], *reduction[1])
        if type(obj) in (set, frozenset) and len(obj) > 1 and not self.reorders_a_set:
            hashes_by_address = any(hash(item) == object.__hash__(item) for item in obj)
            self.reorders_a_set = hashes_by_address or not all(map(operator.is_, obj, set(list(obj))))  # noqa: C414
        return None

    def reducer_override(self, obj: Any) -> Any:
        reduction = self._by_name(obj)
        if reduction is not None:
            return reduction
        if isinstance(obj, self._numpy.ndarray) and obj.size and not obj.dtype.hasobject:
            return self._reduce_array(obj)
        if isinstance(obj, self._torch.TypedStorage):
            return torch_hooks.typed, (torch_hooks.untyped(obj), obj.dtype)
        if isinstance(obj, self._torch.UntypedStorage) and not (obj.is_shared() and obj.device.type == "cpu"):
            if obj.device.type != "cpu":
                raise TypeError(f"a tensor on {obj.device}")
            if not obj.nbytes():
                return self._torch.UntypedStorage, ()
            return _storage, (self._memory(obj.data_ptr(), obj.nbytes()),)
        if isinstance(obj, io.IOBase) and not any(obj is s for s in (sys.stdout, sys.stderr)):
            return obj.__reduce_ex__(5)  # cloudpickle would send a copy of an open file's text.
        reducer = python_hooks.reducer_for(type(obj))
        if reducer and not isinstance(obj, self._torch.Tensor) and not callable(obj):
            return reducer(obj)
        return super().reducer_override(obj)

    def _reduce_array(self, array: Any) -> Any:
        """Keep its class, its layout and its attributes, which numpy's own pickles do not."""
        plain = self._numpy.asarray(array)
        reaches = [(length - 1) * stride for length, stride in zip(plain.shape, plain.strides, strict=True)]
        offset = -sum(reach for reach in reaches if reach < 0)
        memory = self._memory(plain.ctypes.data - offset, sum(map(abs, reaches)) + plain.itemsize)
        layout = (type(array), plain.shape, plain.dtype, memory, offset, plain.strides)
        attributes = {name: value for name, value in getattr(array, "__dict__", {}).items() if name != "_mmap"}
        return _array, (layout, plain.flags.writeable), attributes or None, None, None, _set_attributes

    def _memory(self, address: int, size: int) -> _Call:
        for mapping in self._shared_mappings:
            if mapping.start <= address < mapping.end:
                if mapping.file is None:  # A copy would not see the writes of others.
                    raise TypeError("an array in shared memory, or on a file that has been replaced")
                offset = mapping.offset + address - mapping.start
                return _Call(_memory_of_file, mapping.file, mapping.is_writable, offset, size)
        self.ranges.append((address, address + size))
        return _Call(_memory_of_rank, address, size)

    @functools.cached_property
    def _shared_mappings(self) -> list[procfs.SharedMapping]:
        return procfs.shared_mappings()


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, loaded: Any) -> Any:
        """The persistent id was a call, whose result is the object itself."""
        return loaded


def _memory_of_rank(address: int, size: int) -> memoryview:
    start, segment = _segments[bisect.bisect_right(_segments, address, key=operator.itemgetter(0)) - 1]
    return segment[address - start :][:size]


def _memory_of_file(path: str, is_writable: bool, offset: int, size: int) -> memoryview:
    return _mapped_file(path, is_writable)[offset : offset + size]


@functools.cache
def _mapped_file(path: str, is_writable: bool) -> memoryview:
    with open(path, "r+b" if is_writable else "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_READ))


def _array(layout: tuple[Any, ...], is_writable: bool) -> Any:
    import numpy

    array = numpy.ndarray.__new__(*layout)
    array.flags.writeable = is_writable
    return array


def _set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)


def _storage(memory: memoryview) -> Any:
    import torch

    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def reduce_function(function: types.FunctionType) -> Any:
    """By value, but with its module's own globals. cloudpickle would give it a private copy of them."""
    cells = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The cell is not bound yet.
            cells[index] = cell.cell_contents
    names = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__")
    state = (cells, {name: getattr(function, name) for name in names})
    return _function, (function.__code__, function.__globals__["__name__"]), state, None, None, _fill_function


def _function(code: types.CodeType, module: str) -> types.FunctionType:
    closure = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=closure)


def _fill_function(function: Any, state: tuple[dict[int, Any], dict[str, Any]]) -> None:
    for index, value in state[0].items():
        function.__closure__[index].cell_contents = value
    for name, value in state[1].items():
        setattr(function, name, value)
