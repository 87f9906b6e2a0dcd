"""Lists the values that can be reached from some objects, each under a path such as `callbacks.Average.weights.0`.

A walk only reads `vars()` of objects and the items of collections. No property or `state_dict` of the program runs.
"""

import collections
import contextlib
import datetime
import enum
import functools
import io
import itertools
import math
import os
import pathlib
import random
import re
import time
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import psutil
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from orchestrate.training import fingerprints
from orchestrate.training.objects import libraries, nodes, service_addresses, variables
from orchestrate.training.objects.nodes import Node
from orchestrate.training.objects.variables import Root as Root
from orchestrate.util import randomness

MOST_DATA_BYTES = 64 << 20  # What a dataset gathers beyond this is a cache.
_LONGEST_WALKED = {nodes.TRAINING: 5000, nodes.DATA: 100, nodes.VARIABLE: 100}
_MOST_PICKLED_BYTES = 1 << 20
_SAMPLED_ITEMS = 16
_DEEPEST = 100
_LARGEST_OF_A_LIBRARY = 2000  # Nodes. A larger object is a service or a cache.
_UNWALKED = re.compile(r"__.*|_.*hooks.*|_is_full_backward_hook")
_OF_THE_PROCESS = re.compile(r".*[._](pid|port|fd)")
_OF_A_CLOCK = re.compile(
    r"(?i)time(?!_?step)|start|beg[aiu]n|deadline|clock|(^|_)(t\d|tic|toc|tick|now)($|_)|last_(save|log|check|print)$"
)
_DAY_S = 86_400
_LEAVES = (int, float, complex, bytes, type(None))
_INERT = (types.ModuleType, weakref.ReferenceType, torch.device, re.Pattern, range, slice, datetime.date)
_TRAINED = (torch.nn.Module, torch.nn.Parameter)
_HANDLES = (DataLoader, torch.utils.hooks.RemovableHandle)


class _NotData(Exception):
    """A library's object holds a lock, a file or the like. So it is a client or a service, and no training state."""


@dataclass(frozen=True)
class Rules:
    """What a framework knows about its objects."""

    is_outside: Callable[[Any], bool] = lambda _: False
    hidden: Callable[[Any], Container[str]] = lambda _: ()  # An object's attributes that do not count.
    is_data: Callable[[Any], bool] = lambda _: False


class Walk:
    def __init__(self, roots: Mapping[str, Root], rules: Rules) -> None:
        self.roots = dict(roots)
        self.nodes: dict[str, Node] = {}
        self.values: dict[str, Any] = {}
        self._rules = rules
        self._paths: dict[Any, str] = {}  # By the id of an object, or the place of a tensor's memory.
        self._searched: set[int] = set()  # The ids of the classes and functions whose variables are roots.
        self._waiting = collections.deque(roots)
        self._depth = 0
        self._library_limit: int | None = None  # The most nodes, while a library's object is being walked.
        while self._waiting:
            path = self._waiting.popleft()
            self._visit(path, self.roots[path].value, self.roots[path].scope)

    def pickled(self, value: Any, most_bytes: float) -> bytes | None:
        """Only the model's own objects are named, as they are the first to be restored."""
        of_models = {key: path for key, path in self._paths.items() if isinstance(self.values[path], _TRAINED)}
        return nodes.pickled(value, most_bytes, of_models)

    def _visit(self, path: str, value: Any, scope: str) -> None:
        if self._library_limit is not None and len(self.nodes) > self._library_limit:
            raise _NotData
        if issubclass(type(value), Dataset | Sampler) or self._rules.is_data(value):
            scope = nodes.DATA
        node = self.nodes[path] = Node(nodes.OPAQUE, scope, "")
        self.values[path] = value
        known_nodes = len(self.nodes)
        known_paths = len(self._paths)
        self._depth += 1
        try:
            if self._depth < _DEEPEST:
                self._describe(path, value, node)
        except _NotData:
            raise
        except Exception:  # Looking must not fail a training, whatever it meets or another thread does meanwhile.
            self._forget_since(known_nodes, known_paths)
            self.nodes[path] = Node(nodes.OPAQUE, scope, "")
        finally:
            self._depth -= 1

    def _describe(self, path: str, value: Any, node: Node) -> None:
        kind = type(value)  # `isinstance` would ask a proxy, and run its code.
        if issubclass(kind, enum.Enum | type | types.FunctionType | torch.dtype):
            self._add_variables(value, node.scope)
            if kind is not types.FunctionType or not hasattr(value, "__wrapped__"):  # A wrapper has another's name.
                _set(node, nodes.NAME, nodes.name_of(value))
        elif issubclass(kind, numpy.number | numpy.bool_) and type(value.item()) in (int, float, complex, bool):
            _set(node, nodes.VALUE, (value.item(), value.dtype.str))
        elif service_addresses.is_port(path, value):
            pass  # This attempt has a port of its own.
        elif kind is int and _OF_THE_PROCESS.fullmatch(path):
            if value == os.getpid():
                _set(node, nodes.PID, None)
        elif kind is bool or kind in _LEAVES:
            if not is_clock_reading(path, value):
                _set(node, nodes.VALUE, (value, None))
        elif issubclass(kind, str | pathlib.PurePath):
            _set(node, nodes.TEXT, (nodes.portable(str(value)), not issubclass(kind, str)))
            node.token = fingerprints.of_bytes(node.token.encode())  # The text may be a secret.
        elif kind is types.MethodType:
            if id(value.__self__) in self._paths:
                _set(node, nodes.METHOD, (self._paths[id(value.__self__)], value.__name__))
        elif id(value) in self._paths:
            _set(node, nodes.SAME, self._paths[id(value)])
        elif not (issubclass(kind, _INERT + _HANDLES) or libraries.is_service(kind) or self._rules.is_outside(value)):
            self._describe_mutable(path, value, node)

    def _describe_mutable(self, path: str, value: Any, node: Node) -> None:
        kind = type(value)
        if not issubclass(kind, tuple | frozenset):  # Whether equal constants are one object is up to Python.
            self._paths[id(value)] = path
        if issubclass(kind, torch.Tensor | numpy.ndarray):
            self._describe_tensor(path, value, node)
        elif issubclass(kind, randomness.GENERATORS):
            if not (issubclass(kind, random.SystemRandom) or randomness.is_global(value)):
                _set(node, nodes.GENERATOR, (nodes.name_of(kind), nodes.generator_state(value)))
        elif issubclass(kind, list | tuple | dict | set | frozenset | collections.deque):
            self._describe_collection(path, value, node)
        elif token := libraries.token_of_table(value):
            node.kind = nodes.TABLE
            node.token = token
        elif kind is functools.partial:
            self._add_variables(value.func, node.scope)
            self._describe_whole(value, node)
        elif _is_trusted(kind) and kind.__dictoffset__:
            with self._limited(None):
                self._describe_object(path, value, node)
        elif issubclass(kind, Iterator) and not issubclass(kind, io.IOBase) and self._library_limit is None:
            _set(node, nodes.ITERATOR, _position(value))
        elif kind.__dictoffset__ and kind.__basicsize__ <= Rules.__basicsize__:  # All that it holds is in `__dict__`.
            self._describe_library_object(path, value, node)
        elif self._library_limit is not None:
            raise _NotData
        else:
            self._describe_whole(value, node)

    def _describe_whole(self, value: Any, node: Node) -> None:
        if node.scope == nodes.DATA:
            return
        data = nodes.pickled(value, _MOST_PICKLED_BYTES, self._paths)
        if data:
            node.kind = nodes.PICKLED
            node.token = fingerprints.of_bytes(data)
            node.content = data

    def _describe_tensor(self, path: str, tensor: Any, node: Node) -> None:
        if isinstance(tensor, numpy.memmap):
            return
        if not fingerprints.is_readable(tensor):
            if isinstance(tensor, numpy.ndarray):
                self._describe_whole(tensor, node)
            return
        if isinstance(tensor, numpy.ndarray):
            form = {"dtype": tensor.dtype.str, "shape": tensor.shape}
        else:
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            first = self._paths.setdefault(memory_of(tensor) or path, path)
            if first != path:
                _set(node, nodes.VIEW, (first, is_parameter))
                return
            learns = tensor.requires_grad and tensor.is_leaf
            form = {"is_parameter": is_parameter, "requires_grad": learns, "device": tensor.device.type}
        node.kind = nodes.TENSOR
        # The model's tensors come back in any case. Others do only if their tokens show a change.
        is_sampled = node.scope == nodes.TRAINING or size_of(tensor) > MOST_DATA_BYTES
        node.token = fingerprints.of_sample(tensor) if is_sampled else fingerprints.of_tensor(tensor)
        node.content = form

    def _describe_collection(self, path: str, items: Any, node: Node) -> None:
        form = {"class": nodes.name_of(type(items)), "maxlen": getattr(items, "maxlen", None)}
        if isinstance(items, collections.defaultdict) and hasattr(items.default_factory, "__qualname__"):
            form["factory"] = nodes.name_of(items.default_factory)
        node.content = form
        token = self._token_of_bulk(items, node.scope)
        if token:
            node.kind = nodes.BULK
            node.token = token
            return
        keys = [self._key(key) for key in items] if isinstance(items, dict) else []
        if isinstance(items, set | frozenset) or None in keys:
            node.content = None
            self._describe_whole(items, node)
            return
        if isinstance(items, dict):
            node.kind = nodes.MAPPING
            entries = list(zip(keys, dict.values(items), strict=True))
        else:
            node.kind = nodes.SEQUENCE
            entries = [((nodes.VALUE, index), item) for index, item in enumerate(items)]
        self._visit_children(path, node, entries)
        known = [
            child for _, child in node.children if self.nodes[child].kind != nodes.OPAQUE or self.nodes[child].content
        ]
        node.token = repr(sorted(child.removeprefix(path) for child in known))

    def _token_of_bulk(self, items: Any, scope: str) -> str | None:
        if isinstance(items, set | frozenset):
            if all(type(each) in (str, int, float, tuple) for each in items):
                return fingerprints.of_bytes(ascii(sorted(map(ascii, items))).encode())
            return None
        token = fingerprints.of_plain_values(items)
        if token:
            return token
        if len(items) <= _LONGEST_WALKED[scope] or isinstance(next(iter(items)), torch.nn.Parameter):
            return None
        values = dict.values(items) if isinstance(items, dict) else items
        if isinstance(next(iter(values)), torch.nn.Module | torch.nn.Parameter):
            return None
        sample = list(itertools.islice(values, 0, None, len(items) // _SAMPLED_ITEMS))
        walked = Walk({"": Root([*sample, next(reversed(values))], scope)}, self._rules)
        return f"{len(items)} " + fingerprints.of_bytes(ascii([each.token for each in walked.nodes.values()]).encode())

    def _key(self, key: Any) -> tuple[str, Any] | None:
        """Optimizers keep their state under the parameters themselves, and some programs under their ids."""
        if isinstance(key, enum.Enum):
            return nodes.NAME, nodes.name_of(key)
        if isinstance(key, str):
            return nodes.TEXT, nodes.portable(str(key))
        if isinstance(key, numpy.integer | numpy.floating | numpy.bool_):
            key = key.item()  # The Python number is equal, and has the same hash.
        elif id(key) in self._paths:
            return nodes.SAME, self._paths[id(key)]
        if type(key) is int and key in self._paths:
            return "id", self._paths[key]
        if all(type(each) in (*_LEAVES, bool, str) for each in (key if type(key) is tuple else [key])):
            return nodes.VALUE, key
        return None

    def _describe_library_object(self, path: str, value: Any, node: Node) -> None:
        if self._library_limit is not None:
            self._describe_object(path, value, node)
            return
        known_nodes = len(self.nodes)
        known_paths = len(self._paths)
        try:
            with self._limited(known_nodes + _LARGEST_OF_A_LIBRARY):
                self._describe_object(path, value, node)
        except _NotData:
            self._forget_since(known_nodes, known_paths)
            self.nodes[path] = Node(nodes.OPAQUE, node.scope, "", content={"pickle": None})

    def _forget_since(self, known_nodes: int, known_paths: int) -> None:
        while len(self.nodes) > known_nodes:
            self.nodes.popitem()
        while len(self._paths) > known_paths:
            self._paths.popitem()

    def _describe_object(self, path: str, value: Any, node: Node) -> None:
        kind = type(value)
        self._add_variables(kind, node.scope)
        self._add_class_attributes(kind, node.scope)
        hidden = self._rules.hidden(value)
        attributes = attributes_of(value)
        names = [name for name in attributes if name not in hidden and not _is_unwalked(name)]
        only = libraries.state_attributes(kind)
        if only:
            names = [name for name in names if name in only]
        if issubclass(kind, torch.nn.Module):
            # With torch's own attributes first, a parameter's first path is its usual name.
            names.sort(key=lambda name: name not in libraries.OF_A_MODULE)
        _set(node, nodes.OBJECT, nodes.name_of(kind))
        self._visit_children(path, node, [((nodes.TEXT, name), attributes[name]) for name in names])

    def _visit_children(self, path: str, node: Node, entries: Iterable[tuple[Any, Any]]) -> None:
        for key, value in entries:
            child = f"{path}.{key[1]}"
            while child in self.nodes:  # The keys 1 and "1" are two.
                child += "'"
            node.children.append((key, child))
            self._visit(child, value, node.scope)

    def _add_variables(self, code_owner: Any, scope: str) -> None:
        """Make roots of the globals and the closures that a function or a class of the program's names."""
        if id(code_owner) in self._searched:
            return
        self._searched.add(id(code_owner))
        scope = nodes.DATA if scope == nodes.DATA else nodes.VARIABLE
        for function in variables.programs_functions(code_owner):
            for name, root in variables.named_by(function, scope):
                self._add_root(name, root)

    def _add_class_attributes(self, kind: type, scope: str) -> None:
        scope = nodes.DATA if scope == nodes.DATA else nodes.VARIABLE
        for base in variables.programs_bases(kind):
            for name, value in vars(base).items():
                if not (name.startswith(("__", "_abc")) or hasattr(type(value), "__get__")):
                    root = Root(value, scope, functools.partial(setattr, base, name))
                    self._add_root(f"variable {nodes.name_of(base)}:{name}", root)

    def _add_root(self, name: str, root: Root) -> None:
        if name not in self.roots:
            self.roots[name] = root
            self._waiting.append(name)

    @contextlib.contextmanager
    def _limited(self, limit: int | None) -> Iterator[None]:
        outer = self._library_limit
        self._library_limit = limit
        try:
            yield
        finally:
            self._library_limit = outer


def attributes_of(value: Any) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]


def size_of(tensor: Any) -> int:
    return int(math.prod(tensor.shape) * tensor.itemsize)


def memory_of(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """Return the place of a tensor's values, its storage first, or None if it has no plain memory."""
    tensor = fingerprints.local(tensor)
    if tensor.layout is not torch.strided or tensor.numel() == 0:
        return None
    return tensor.untyped_storage().data_ptr(), tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()


def _set(node: Node, kind: str, content: Any) -> None:
    node.kind = kind
    node.content = content
    node.token = ascii(content)


@functools.cache
def _is_unwalked(name: str) -> bool:
    return bool(_UNWALKED.fullmatch(name))


def _is_trusted(kind: type) -> bool:
    """Return whether such an object holds training state, whatever else it holds."""
    if issubclass(kind, torch.nn.Module | torch.optim.Optimizer | Sampler | types.SimpleNamespace):
        return True
    if kind.__module__.startswith(("torch.optim.", "torch.utils.data.dataset")) or libraries.state_attributes(kind):
        return True
    if any(base.__name__ in ("Callback", "TrainerCallback", "Trainer", "LightningDataModule") for base in kind.__mro__):
        return True
    return variables.is_programs(kind) and not any(map(libraries.is_service, kind.__mro__))


def is_clock_reading(path: str, value: Any) -> bool:
    """Return whether it is a reading of a clock, which means nothing in another attempt. A duration does."""
    if type(value) is not float:
        return False
    now = time.time()
    if _began() <= value <= now:
        return True
    is_monotonic = 0 <= time.monotonic() - value <= now - _began()
    is_near = abs(value - now) < 90 * _DAY_S
    return (is_monotonic or is_near) and bool(_OF_A_CLOCK.search(".".join(path.split(".")[-2:])))


@functools.cache
def _began() -> float:
    """Return when this process began. The kernel's figure is good to a second or two."""
    return psutil.Process().create_time() - 2


def _position(iterator: Any) -> tuple[str, bytes | None]:
    """Return where an iterator stands, and its pickle if it has one."""
    if isinstance(iterator, types.GeneratorType):
        frame = iterator.gi_frame
        return ascii(frame and (frame.f_lasti, fingerprints.of(dict(frame.f_locals)))), None
    if hasattr(iterator, "_num_yielded"):  # A DataLoader's.
        return str(iterator._num_yielded), None
    data = nodes.pickled(iterator, _MOST_PICKLED_BYTES, {})
    if data:
        return "", data
    return os.urandom(8).hex(), None  # Nothing shows that it stands where it stood.
