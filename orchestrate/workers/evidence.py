"""Evidence on whether a new worker gives the very batches that were due from the one that it replaces."""

import contextlib
import fcntl
import gc
import io
import multiprocessing.connection
import os
import socket
import stat
import types
import zlib
from collections.abc import Mapping
from typing import Any

import numpy
import torch

from orchestrate.util import file_descriptors

_SAMPLED_ELEMENTS = 512  # A checksum takes this many from each array, evenly spaced, and as many items of each list.
_MOST_OBJECTS = 20_000
Offsets = dict[tuple[int, int], int]  # The key is a descriptor with its file's inode.


def checksum(batch: Any, before: int = 0) -> int:
    """Return a checksum of a batch's shapes and a sample of its values, which continues that of earlier batches."""
    total = before
    parts = [batch]
    for part in parts:
        data = type(part).__name__.encode()
        if isinstance(part, torch.Tensor | numpy.ndarray):
            data += _sample(part)
        elif type(part) in (bool, int, float, str, bytes):
            data += ascii(part[:_SAMPLED_ELEMENTS] if isinstance(part, str | bytes) else part).encode()
        elif len(parts) < _MOST_OBJECTS:
            inner = _members(part)
            data += str(len(inner)).encode()
            parts += inner[:: len(inner) // _SAMPLED_ELEMENTS + 1]
        total = zlib.crc32(data, total)
    return total


def _members(part: Any) -> list[Any]:
    if isinstance(part, dict | list | tuple):
        return list(part.values() if isinstance(part, Mapping) else part)
    if isinstance(part, numpy.generic):
        return [part.item()]
    return list(getattr(part, "__dict__", {}).values())


def _sample(array: Any) -> bytes:
    shape = b""
    # A sparse, nested or quantized tensor counts by its shape at most.
    with contextlib.suppress(RuntimeError, TypeError, NotImplementedError):
        shape = str(tuple(array.shape)).encode()
        if isinstance(array, torch.Tensor):
            array = array.detach().float() if array.dtype is torch.bfloat16 else array.detach()
            array = array.numpy()
        if not array.dtype.hasobject:
            step = array.size // _SAMPLED_ELEMENTS | 1  # An odd step does not stay in one column.
            return shape + bytes(array.flat[::step].tobytes())
    return shape


def read_offsets() -> Offsets:
    """Return how far each readable file of this process has been read. A forked worker shares these positions."""
    offsets = {}
    for fd, status in file_descriptors.open_files().items():
        with contextlib.suppress(OSError):  # The file has been closed meanwhile.
            if stat.S_ISREG(status.st_mode) and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY:
                offsets[fd, status.st_ino] = os.lseek(fd, 0, os.SEEK_CUR)
    return offsets


def moved_file(before: Offsets) -> str | None:
    """Return a file whose position has changed since. What a dead worker had read from it, no new one will get."""
    now = read_offsets()
    return next((file_descriptors.path_of(key[0]) for key in before if now.get(key, before[key]) != before[key]), None)


def holds_a_stream(dataset: Any) -> bool:
    """Return whether a dataset has a pipe or a socket among its attributes. What was read from those is gone."""
    objects = [dataset]
    seen = {id(dataset)}
    for each in objects:
        kind = type(each)
        if issubclass(kind, socket.socket | multiprocessing.connection.Connection):
            return True
        if kind is io.FileIO and not each.closed and each.readable() and not each.seekable():
            return True
        if len(objects) < _MOST_OBJECTS and not issubclass(kind, type | types.ModuleType | types.FunctionType):
            new = [part for part in gc.get_referents(each)[:_SAMPLED_ELEMENTS] if id(part) not in seen]
            seen.update(map(id, new))
            objects += new
    return False
