"""Puts saved values back into live objects.

Objects, lists and tensors are changed in place where they can be, because the program, the optimizer and DDP refer to
them too. What cannot be put back is left as it is, and the check that follows names it.
"""

import collections
import marshal
import os
import pathlib
import random
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy
import torch

from orchestrate.training import fingerprints
from orchestrate.training.objects import libraries, nodes
from orchestrate.training.objects.nodes import Node
from orchestrate.training.objects.walk import Root, attributes_of, memory_of
from orchestrate.util import randomness

_ABSENT: Any = object()
_COLLECTIONS = (list, tuple, dict, set, frozenset, collections.deque, collections.OrderedDict, collections.defaultdict)


class Checksums:
    """Reads each tensor once, unless its memory is written."""

    def __init__(self) -> None:
        self._by_storage: dict[int, dict[Any, tuple[Any, str]]] = collections.defaultdict(dict)

    def of(self, tensor: Any) -> str:
        place = memory_of(tensor) if isinstance(tensor, torch.Tensor) else None
        if place is None:
            return fingerprints.of_tensor(tensor)
        known = self._by_storage[place[0]]
        if place not in known:  # The reference keeps another tensor from taking the address.
            known[place] = tensor.detach(), fingerprints.of_tensor(tensor)
        return known[place][1]

    def forget(self, storage: int) -> None:
        self._by_storage.pop(storage, None)


class Restorer:
    """Each method takes a path and the live value there, and returns the value that belongs there."""

    def __init__(
        self,
        saved: Mapping[str, Node],
        wanted: Container[str],
        tensor_of: Callable[[Node], Any],
        checksums: Checksums,
        is_trusted: bool,
    ) -> None:
        self._nodes = saved
        self._wanted = wanted
        self._tensor_of = tensor_of
        self._checksums = checksums
        self._is_trusted = is_trusted
        self._placed: dict[str, Any] = {}
        self._taken: set[Any] = set()  # The live objects and the memory that stand for a node already.

    def restore_root(self, path: str, root: Root) -> None:
        value = self._restore(path, root.value)
        if root.assign and value is not root.value and value is not _ABSENT:
            root.assign(value)

    def _restore(self, path: str, live: Any) -> Any:
        node = self._nodes[path]
        try:
            if node.kind == nodes.OBJECT:
                value = self._object(path, live)
            elif node.kind in (nodes.MAPPING, nodes.SEQUENCE):
                value = self._collection(path, live)
            elif self._may_change(path, live) or (node.kind in (nodes.TEXT, nodes.OPAQUE) and live is None):
                value = self._leaf(node, live)
            else:
                value = live
        except Exception:  # What it refers to is not there in this attempt, or cannot be built. The check names it.
            value = live
        if value is not _ABSENT:
            self._placed[path] = value
            if node.kind not in (nodes.SAME, nodes.VIEW):
                self._take(value)
        return value

    def _may_change(self, path: str, live: Any) -> bool:
        return live is _ABSENT or path in self._wanted

    def _take(self, value: Any) -> None:
        self._taken.add(id(value))
        if isinstance(value, torch.Tensor) and fingerprints.is_readable(value):
            self._taken.add(memory_of(value))

    def _leaf(self, node: Node, live: Any) -> Any:
        content = node.content
        if node.kind == nodes.VALUE:
            if content[1]:
                return numpy.dtype(content[1]).type(content[0])
            return content[0]
        if node.kind == nodes.PID:
            return os.getpid()
        if node.kind == nodes.TEXT and content:
            text = nodes.in_this_job(content[0])
            return pathlib.Path(text) if content[1] else text
        if node.kind == nodes.NAME:
            is_named = hasattr(live, "__qualname__") and nodes.name_of(live) == content
            return live if is_named else self._named(content)
        if node.kind == nodes.METHOD:
            return _method(self._placed[content[0]], content[1], live)
        if node.kind == nodes.SAME:
            return self._placed[content]
        if node.kind == nodes.VIEW:
            return _view(self._placed[content[0]], content[1], live)
        if node.kind == nodes.TENSOR:
            return self._tensor(node, live)
        if node.kind == nodes.GENERATOR:
            return _generator(content[0], content[1], live)
        if node.kind == nodes.BULK:
            return self._bulk(node, live)
        if node.kind == nodes.ITERATOR and content[1] and self._is_trusted:
            return nodes.unpickled(content[1], self._placed)
        if node.kind in (nodes.PICKLED, nodes.TABLE) and content and self._is_trusted:
            return nodes.unpickled(content, self._placed)
        if node.kind == nodes.OPAQUE and content and content["pickle"] and self._is_trusted:
            return nodes.unpickled(content["pickle"], self._placed)
        return live

    def _named(self, name: str) -> Any:
        for kind in _COLLECTIONS:
            if nodes.name_of(kind) == name:
                return kind
        if not self._is_trusted:
            raise LookupError(name)
        return nodes.named(name)

    def _fits(self, live: Any, class_name: str) -> bool:
        is_free = isinstance(live, tuple) or id(live) not in self._taken
        return is_free and nodes.name_of(type(live)) == class_name

    def _object(self, path: str, live: Any) -> Any:
        node = self._nodes[path]
        if not self._fits(live, node.content):
            if not self._may_change(path, live):
                return live
            live = _blank(self._named(node.content))
        self._placed[path] = live
        self._take(live)
        attributes = attributes_of(live)
        for (_, name), child in node.children:
            value = self._restore(child, attributes.get(name, _ABSENT))
            if value is not _ABSENT:
                attributes[name] = value
        for name in node.removed:
            attributes.pop(name, None)
        return live

    def _collection(self, path: str, live: Any) -> Any:
        node = self._nodes[path]
        may_change = self._may_change(path, live)
        if not self._fits(live, node.content["class"]):
            if not may_change:
                return live
            live = self._empty(node)
        self._placed[path] = live
        self._take(live)
        before = dict(live) if isinstance(live, dict) else dict(enumerate(live))
        after = {} if may_change else dict(before)
        for saved_key, child in node.children:
            key = self._key(saved_key)
            if may_change or key in before:
                value = self._restore(child, before.get(key, _ABSENT))
                if value is not _ABSENT:
                    after[key] = value
                elif isinstance(live, tuple):
                    after[key] = None
        if _are_the_same(before, after):
            return live
        return _refilled(live, list(after.items() if isinstance(live, dict) else after.values()))

    def _bulk(self, node: Node, live: Any) -> Any:
        if "marshal" in node.content:
            items = marshal.loads(node.content["marshal"])
        elif self._is_trusted:
            items = nodes.unpickled(node.content["pickle"], self._placed)
        else:
            return live
        return _refilled(live if self._fits(live, node.content["class"]) else self._empty(node), items)

    def _empty(self, node: Node) -> Any:
        kind = self._named(node.content["class"])
        if issubclass(kind, tuple):
            return _tuple(kind, [])
        if issubclass(kind, collections.deque):
            return kind(maxlen=node.content["maxlen"])
        made = kind.__new__(kind)
        if "factory" in node.content:
            made.default_factory = self._named(node.content["factory"])
        return made

    def _key(self, saved: tuple[str, Any]) -> Any:
        kind, content = saved
        if kind == nodes.TEXT:
            return nodes.in_this_job(content)
        if kind == nodes.NAME:
            return self._named(content)
        if kind == nodes.SAME:
            return self._placed[content]
        if kind == "id":
            return id(self._placed[content])
        return content

    def _tensor(self, node: Node, live: Any) -> Any:
        if "dtype" in node.content:
            return self._array(node, live)
        is_parameter = node.content["is_parameter"]
        fits = isinstance(live, torch.Tensor) and isinstance(live, torch.nn.Parameter) == is_parameter
        fits = fits and id(live) not in self._taken and fingerprints.is_readable(live) and live.is_leaf
        if fits and not is_parameter:  # Writing to a view of the weights would change those.
            fits = memory_of(live) is None or memory_of(live) not in self._taken
        if not (fits and self._checksums.of(live) == node.checksum):
            saved = self._tensor_of(node)
            if saved is None:
                return live
            live = self._written(live, saved) if fits else _new_tensor(node, saved)
        if live.requires_grad != node.content["requires_grad"]:
            live.requires_grad_(node.content["requires_grad"])
        return live

    def _written(self, live: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
        target = fingerprints.local(live).detach()
        place = memory_of(live)
        if place:
            self._checksums.forget(place[0])
        is_alike = (target.shape, target.dtype, target.layout) == (saved.shape, saved.dtype, saved.layout)
        if place and is_alike and 0 not in target.stride() and not target.is_inference():
            target.copy_(saved)
        elif not isinstance(live, torch.nn.Parameter):
            return saved.to(live.device, copy=True)
        elif not fingerprints.is_sharded(live):
            live.data = saved.to(live.device, copy=True)
        return live

    def _array(self, node: Node, live: Any) -> Any:
        is_array = isinstance(live, numpy.ndarray) and id(live) not in self._taken
        if is_array and fingerprints.is_readable(live) and fingerprints.of_tensor(live) == node.checksum:
            return live
        saved = self._tensor_of(node)
        if saved is None:
            return live
        array = saved.numpy().view(node.content["dtype"]).reshape(node.content["shape"])
        if is_array and live.flags.writeable and (live.shape, live.dtype) == (array.shape, array.dtype):
            live[...] = array
            return live
        return array.copy()


def _new_tensor(node: Node, saved: torch.Tensor) -> torch.Tensor:
    """A device without a number is the rank's own."""
    device = node.content["device"]
    if device == "cuda" and not torch.cuda.is_available():
        device = "cpu"
    tensor = saved.to(device, copy=True)
    if node.content["is_parameter"]:
        return torch.nn.Parameter(tensor, requires_grad=False)
    return tensor


def _view(base: torch.Tensor, is_parameter: bool, live: Any) -> torch.Tensor:
    if isinstance(live, torch.Tensor) and memory_of(live) == memory_of(base):
        return live
    if isinstance(live, torch.nn.Parameter) and is_parameter:
        live.data = base.detach()
        return live
    if is_parameter:
        return torch.nn.Parameter(base.detach(), base.requires_grad)
    return base.detach()


def _blank(kind: Any) -> Any:
    if libraries.state_attributes(kind):
        raise LookupError(kind)  # The class's bookkeeping is not saved.
    made = kind.__new__(kind)
    if isinstance(made, torch.nn.Module):  # A module's tables of hooks are not saved.
        torch.nn.Module.__init__(made)
    elif isinstance(made, torch.optim.Optimizer):
        made.__setstate__({"defaults": {}, "state": collections.defaultdict(dict), "param_groups": []})
    return made


def _method(owner: Any, name: str, live: Any) -> Any:
    if getattr(live, "__self__", None) is owner and live.__name__ == name:
        return live
    return getattr(owner, name, live)


def _generator(class_name: str, state: Any, live: Any) -> Any:
    if nodes.name_of(type(live)) != class_name:
        kind: Any = {nodes.name_of(each): each for each in randomness.GENERATORS}[class_name]
        if kind is numpy.random.Generator:
            live = kind(getattr(numpy.random, state["bit_generator"])())
        elif kind is random.Random or kind is numpy.random.RandomState or len(state) > 16:
            live = kind()
        else:  # CUDA's state is a seed and an offset.
            live = torch.Generator("cuda")
    nodes.set_generator_state(live, state)
    return live


def _are_the_same(before: dict[Any, Any], after: dict[Any, Any]) -> bool:
    return len(before) == len(after) and all(before.get(key, _ABSENT) is value for key, value in after.items())


def _tuple(kind: Any, items: list[Any]) -> Any:
    if kind is torch.Size:
        return torch.Size(items)
    return tuple.__new__(kind, items)


def _refilled(collection: Any, items: list[Any]) -> Any:
    if isinstance(collection, tuple):
        return _tuple(type(collection), items)
    if isinstance(collection, frozenset):
        return frozenset(items)
    collection.clear()
    if isinstance(collection, dict):
        for key, value in items:
            collection[key] = value
    elif isinstance(collection, set):
        collection.update(items)
    else:
        collection.extend(items)
    return collection
