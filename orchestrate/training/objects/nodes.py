"""The description of one value, and the plain data that stand for names, paths and generators within it."""

import contextlib
import enum
import functools
import gc
import io
import os
import pickle
import random
import sys
import types
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from orchestrate.training import group
from orchestrate.training.objects import service_addresses

# The kinds of node. Both these and the scopes are plain text, so that `weights_only` can load them.
VALUE = "value"  # A number, bytes or None.
TEXT = "text"  # A string or a path.
NAME = "name"  # A class, a function, an enum's member or a dtype.
METHOD = "method"  # A method that is bound to an object which has a node.
TENSOR = "tensor"  # A tensor or an array.
GENERATOR = "generator"  # A generator of random numbers.
SEQUENCE = "sequence"
MAPPING = "mapping"
OBJECT = "object"
BULK = "bulk"  # A set or a long collection, which is saved whole.
ITERATOR = "iterator"
PICKLED = "pickled"  # A small object that cannot be walked, which is saved whole.
TABLE = "table"  # One of pandas' or Arrow's.
PID = "pid"  # The process's own id, by which an object knows whether it has been forked.
SAME = "same"  # An object that has a node already.
VIEW = "view"  # A tensor whose memory is that of an earlier one.
OPAQUE = "opaque"  # A file, a logger, an object of a compiled library. Each attempt keeps its own.

TRAINING = "training"  # The model, the optimizers and the callbacks.
DATA = "data"  # Datasets and samplers, which each attempt builds again.
VARIABLE = "variable"  # Globals and closures that the program's methods name.

_JOB_DIR = "\0job"


@dataclass
class Node:
    kind: str
    scope: str
    token: str  # Equal values have equal tokens. A tensor's comes from a sample.
    content: Any = None  # What it takes to build the value.
    children: list[tuple[Any, str]] = field(default_factory=list)  # Each one's key, and its path.
    removed: list[str] = field(default_factory=list)  # The attributes that the training has deleted.
    checksum: str | None = None  # Of all of a tensor's values.
    is_changed: bool = False  # The training has changed it.


def name_of(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return f"{name_of(type(value))}.{value.name}"
    if isinstance(value, torch.dtype):
        return str(value).replace(".", ":")
    name = f"{value.__module__}:{value.__qualname__}"
    if isinstance(value, types.FunctionType) and value.__name__ == "<lambda>":
        return f"{name}@{value.__code__.co_firstlineno}"
    return name


def named(name: str) -> Any:
    """Return what `name_of` has named, or raise LookupError. It imports nothing."""
    module, _, path = name.partition(":")
    with contextlib.suppress(KeyError, AttributeError):
        return functools.reduce(getattr, path.split("."), sys.modules[module])
    defined = (each for each in gc.get_objects() if issubclass(type(each), type | types.FunctionType))
    found = [each for each in defined if name_of(each) == name]
    if len(found) != 1:
        raise LookupError(name)
    return found[0]


def portable(text: str) -> str:
    """Replace the job's folder, which differs after a run was moved, and in a job that continues another."""
    text = service_addresses.portable(text)
    if os.sep in text:
        for folder in _spellings(group.job_dir()):
            if f"{text}{os.sep}".startswith(f"{folder}{os.sep}"):
                return _JOB_DIR + text.removeprefix(folder)
    return text


def in_this_job(text: str) -> str:
    text = service_addresses.in_this_attempt(text)
    if text.startswith(_JOB_DIR):
        return _spellings(group.job_dir())[0] + text.removeprefix(_JOB_DIR)
    return text


@functools.cache
def _spellings(folder: os.PathLike[str]) -> tuple[str, str]:
    return os.path.realpath(folder), os.fspath(folder)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, numpy.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    return _without_arrays(generator.get_state(legacy=False))


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    if isinstance(state, numpy.ndarray):
        return state.tolist()
    return state


def pickled(value: Any, most_bytes: float, paths: Mapping[Any, str]) -> bytes | None:
    """Return None for a value that is larger, or that cannot be pickled. Objects whose ids have `paths` are named."""

    class Limited(io.BytesIO):
        def write(self, data: Any) -> int:
            if self.tell() + memoryview(data).nbytes > most_bytes:
                raise OverflowError
            return super().write(data)

    class Pickler(pickle.Pickler):
        def persistent_id(self, each: Any) -> str | None:
            path = None if each is value else paths.get(id(each))
            if path is None and issubclass(type(each), torch.nn.Module | torch.nn.Parameter):
                raise pickle.PicklingError  # A copy would no longer be the one that is trained.
            return path

    buffer = Limited()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 says so of itertools.
            Pickler(buffer).dump(value)
    except Exception:  # An object's own `__reduce__` may raise anything.
        return None
    return buffer.getvalue()


def unpickled(data: bytes, placed: Mapping[str, Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, path: str) -> Any:
            return placed[path]

    return Unpickler(io.BytesIO(data)).load()
