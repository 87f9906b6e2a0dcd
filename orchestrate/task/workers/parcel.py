"""Pickles for a worker. Arrays go into one file in memory, which all the workers map instead of copying."""

import contextlib
import ctypes
import importlib
import io
import mmap
import multiprocessing.context
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

from orchestrate import system
from orchestrate.pickling import SameProgramPickler

_MAX_DESCRIPTORS = 200  # the kernel passes 253 in one message
_inherited: list[int] = []


class Unsendable(Exception):
    """The message completes "workers start by fork, because ..."."""


class _Inherited:
    """multiprocessing's stand-in for a descriptor, within a pickle."""

    def __init__(self, index: int) -> None:
        self._index = index

    def detach(self) -> int:
        return _inherited[self._index]


class Parcel:
    """A series of pickles with one memo, and the descriptors and buffers that they refer to."""

    DupFd = _Inherited

    def __init__(self, by_name: Callable[[Any], Any] = lambda obj: None) -> None:
        """`by_name` gives a reduction, or NotImplemented, for objects that the worker already has."""
        self.fds = [system.memory_file()]
        self._stream = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        self.pickler = _Pickler(self._stream, by_name, self._buffers.append)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.fds[0])

    @classmethod
    def of(cls, obj: object) -> "Parcel":
        parcel = cls()
        parcel.add(obj)
        return parcel.seal()

    def duplicate_for_child(self, fd: int) -> int:
        if len(self.fds) >= _MAX_DESCRIPTORS:
            raise ValueError(f"more than {_MAX_DESCRIPTORS} shared tensors or pipes")
        self.fds.append(fd)
        return len(self.fds) - 1

    def add(self, obj: object) -> None:
        multiprocessing.context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            self.pickler.dump(obj)
        finally:
            multiprocessing.context.set_spawning_popen(None)

    def seal(self) -> "Parcel":
        """The file holds the parts, each aligned, then their extents, then where those begin."""
        extents = []
        with open(self.fds[0], "wb", closefd=False) as file:
            for part in (self._stream.getbuffer(), *(buffer.raw() for buffer in self._buffers)):
                file.write(bytes(-file.tell() % 64))
                extents.append((file.tell(), file.write(part)))
            file.write(pickle.dumps(extents) + file.tell().to_bytes(8, "little"))
        self._buffers.clear()
        return self


def unpack(fds: list[int]) -> Iterator[Any]:
    """Each object in turn. The mapping is private, so a worker that writes to an array changes its own."""
    memory = memoryview(mmap.mmap(fds[0], 0, access=mmap.ACCESS_COPY))
    extents = pickle.loads(memory[int.from_bytes(memory[-8:], "little") : -8])
    stream, *buffers = (memory[start : start + length] for start, length in extents)
    _inherited[:] = fds
    unpickler = pickle.Unpickler(io.BytesIO(stream), buffers=buffers)
    with contextlib.suppress(EOFError):
        while True:
            yield unpickler.load()


def storage_bytes(storage: Any) -> Any:
    """A view of a CPU storage. Going through numpy would leave the user's tensor unresizable."""
    return (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())


def memory_owner(array: Any) -> Any:
    """The object at the bottom of an array's views: a memmap, if one is among them."""
    import numpy

    while isinstance(array, numpy.ndarray) and array.base is not None:
        if isinstance(array, numpy.memmap) and isinstance(array.base, mmap.mmap):
            break
        array = array.base
    return array


class _Pickler(SameProgramPickler):
    def __init__(self, file: io.BytesIO, by_name: Callable[[Any], Any], buffer_callback: Any) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self._by_name = by_name
        self._numpy, self._torch = sys.modules["numpy"], sys.modules["torch"]

    def reducer_override(self, obj: Any) -> Any:
        if (reduction := self._by_name(obj)) is not None:
            return reduction
        if isinstance(obj, self._numpy.ndarray):
            return self._reduce_array(obj)
        if isinstance(obj, self._torch.TypedStorage):
            return _typed_storage, (obj._untyped_storage, obj.dtype)
        if isinstance(obj, self._torch.UntypedStorage) and not (obj.is_shared() and obj.device.type == "cpu"):
            if obj.device.type != "cpu":
                raise TypeError(f"a tensor on {obj.device}")
            return _storage, (pickle.PickleBuffer(storage_bytes(obj) if obj.nbytes() else bytearray()),)
        if isinstance(obj, io.IOBase) and not any(obj is s for s in (sys.stdout, sys.stderr)):
            return obj.__reduce_ex__(5)  # cloudpickle would send a copy of an open file's text
        reducer = ForkingPickler._extra_reducers.get(type(obj))  # type: ignore[attr-defined]
        if reducer and not isinstance(obj, self._torch.Tensor) and not callable(obj):
            return reducer(obj)
        return super().reducer_override(obj)

    def _reduce_array(self, array: Any) -> Any:
        owner = memory_owner(array)
        if isinstance(owner, self._numpy.memmap) and owner.mode != "c" and os.path.exists(owner.filename or ""):
            start = array.ctypes.data - owner.ctypes.data
            place = (owner.filename, owner.mode != "r", owner.offset, owner.nbytes, start)
            return _mapped_array, (*place, type(array), array.shape, array.dtype, array.strides)
        if isinstance(owner, self._numpy.memmap | mmap.mmap | ctypes.Array) or _maps_shared(owner, self._torch):
            raise TypeError("an array in shared memory")  # a copy would not see others' writes
        if type(array) is self._numpy.ndarray and not (array.flags.c_contiguous or array.flags.f_contiguous):
            return self._numpy.ascontiguousarray(array).__reduce_ex__(5)
        return NotImplemented


def _maps_shared(owner: Any, torch: Any) -> bool:
    if isinstance(owner, memoryview):
        return isinstance(owner.obj, mmap.mmap | ctypes.Array) and not owner.readonly
    return isinstance(owner, torch.Tensor) and owner.is_shared()


def _storage(buffer: Any) -> Any:
    import torch

    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage() if len(buffer) else torch.UntypedStorage()


def _typed_storage(untyped: Any, dtype: Any) -> Any:
    import torch

    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def _mapped_array(file: str, writable: bool, offset: int, size: int, start: int, kind: type, *layout: Any) -> Any:
    import numpy

    shape, dtype, strides = layout
    memory = numpy.memmap(file, numpy.uint8, "r+" if writable else "r", offset, (size,))
    return numpy.ndarray(shape, dtype, memory, start, strides).view(kind)


def reduce_function(function: types.FunctionType) -> Any:
    """By value, but with its module's own globals. cloudpickle would give it a private copy of them."""
    cells = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # not bound yet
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
