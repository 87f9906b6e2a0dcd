"""Follows some objects through a training, and saves, restores and checks the values that must come back.

The next attempt makes its own settings, temporary folders, run ids and datasets. So those come back only if the
training has changed them. A model's tensors and all random generators always do.
"""

import marshal
import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from orchestrate.training import fingerprints
from orchestrate.training.objects import nodes
from orchestrate.training.objects.nodes import Node
from orchestrate.training.objects.restore import Checksums, Restorer
from orchestrate.training.objects.walk import MOST_DATA_BYTES, Root, Rules, Walk, attributes_of, size_of

# The program makes its frozen weights again. The smallest are saved too, in case it makes them without a seed.
_MOST_UNCHANGED_BYTES = 256 << 20
_MOST_PICKLED_BYTES = 16 << 20  # Of one object of a compiled library, such as an image or a table.
FindTensor = Callable[[Node], Any]


@dataclass(frozen=True)
class Saved:
    nodes: dict[str, Node]
    tensors: dict[str, torch.Tensor]  # By their checksums. An array is held as its bytes.

    def plain(self) -> dict[str, Any]:
        """Return it in types that `weights_only` can load. torch would be slow to pickle thousands of nodes."""
        described = marshal.dumps({path: vars(node) for path, node in self.nodes.items()}, 2)
        return {"nodes": torch.frombuffer(bytearray(described), dtype=torch.uint8), "tensors": self.tensors}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Saved":
        described = marshal.loads(plain["nodes"].numpy().tobytes())
        return cls({path: Node(**fields) for path, fields in described.items()}, plain["tensors"])

    def copied(self) -> "Saved":
        return Saved(self.nodes, {checksum: each.to("cpu", copy=True) for checksum, each in self.tensors.items()})


class Tracker:
    def __init__(
        self, find_roots: Callable[[], Mapping[str, Root]], rules: Rules | None = None, is_trusted: bool = True
    ) -> None:
        """Make it before any hook of the program has run.

        Unless the saved values will be trusted, none is pickled, and a restore builds no object of the program's.
        """
        self._is_trusted = is_trusted
        self._find_roots = find_roots
        self._rules = rules or Rules()
        at_entry = self._walk().nodes
        self._at_entry = {path: node.token for path, node in at_entry.items()}
        self._texts = {node.token: node.content for node in at_entry.values() if node.kind == nodes.TEXT}
        self._attributes = {
            path: [key[1] for key, _ in node.children] for path, node in at_entry.items() if node.kind == nodes.OBJECT
        }
        tensors = [node.token for node in at_entry.values() if node.kind in (nodes.TENSOR, nodes.TABLE)]
        self.tensors_at_entry = fingerprints.of_bytes(" ".join(tensors).encode())
        self._at_first_step = self._at_entry
        self._changed_earlier: set[str] = set()  # The training has changed these in earlier attempts.

    def note_first_step(self) -> None:
        self._at_first_step = {path: node.token for path, node in self._walk().nodes.items()}

    def save(self, is_held: Callable[[str], bool] = lambda _: False, is_all_changed: bool = False) -> Saved:
        """Return the values, with the live tensors. `is_held` says of a tensor's sample that a checkpoint has it."""
        walk = self._walk()
        room = {nodes.TRAINING: math.inf, nodes.VARIABLE: math.inf, nodes.DATA: MOST_DATA_BYTES}
        changed: dict[str, Any] = {}
        unchanged: dict[str, Any] = {}
        to_check = []
        for path, node in walk.nodes.items():
            node.is_changed = is_all_changed or self._is_changed(path, node)
            value = walk.values[path]
            if node.kind == nodes.OPAQUE and node.content and self._is_trusted and self._is_new(path, node):
                node.content = {"pickle": walk.pickled(value, _MOST_PICKLED_BYTES)}
            elif node.kind == nodes.TABLE and node.is_changed and self._is_trusted:
                node.content = walk.pickled(value, room[node.scope])
            elif node.kind == nodes.OBJECT:
                node.removed = [name for name in self._attributes.get(path, ()) if name not in attributes_of(value)]
            elif (
                node.kind == nodes.TEXT
                and not node.is_changed
                and (node.scope == nodes.DATA or self._is_as_made(path, node))
            ):
                node.content = None  # The next attempt has it too, and it may be a secret.
            if not _is_wanted(path, node, is_same_code=True):
                continue
            if node.kind == nodes.BULK:
                whole = _whole(walk, value, room[node.scope] if self._is_trusted and node.is_changed else 0)
                node.content |= whole
                if not whole and (node.scope == nodes.DATA or not node.is_changed):
                    node.kind = nodes.OPAQUE
            elif node.kind == nodes.TENSOR and size_of(value) > room[node.scope]:
                node.kind = nodes.OPAQUE
            elif node.kind == nodes.TENSOR:
                room[node.scope] -= size_of(value)
                to_check.append((node, value))
        with fingerprints.checksums_of([value for _, value in to_check]) as checksums:
            is_needed = [  # Reading the checkpoint takes about as long as the threads do meanwhile.
                isinstance(value, numpy.ndarray) or not (fingerprints.is_sharded(value) or is_held(node.token))
                for node, value in to_check
            ]
            for (node, value), checksum, must_store in zip(to_check, checksums, is_needed, strict=True):
                node.checksum = checksum
                if must_store:
                    (changed if node.is_changed else unchanged)[checksum] = value
        tensors = changed | _smallest(unchanged, _MOST_UNCHANGED_BYTES)
        return Saved(walk.nodes, {checksum: _storable(value) for checksum, value in tensors.items()})

    def restore(
        self,
        saved: Saved,
        is_same_code: bool = True,
        find_tensor: FindTensor | None = None,
        only: Container[str] | None = None,
    ) -> list[str]:
        """Put the values back, look at the objects anew, and return the paths that still differ.

        `only` names some of the roots.
        """
        wanted = {path for path, node in saved.nodes.items() if _is_wanted(path, node, is_same_code)}
        wanted |= {path for path, node in saved.nodes.items() if self._was_so_at_entry(path, node)}
        self._changed_earlier |= {path for path, node in saved.nodes.items() if node.is_changed}

        for node in saved.nodes.values():
            if node.kind == nodes.TEXT and node.content is None:
                node.content = self._texts.get(node.token)

        def tensor_of(node: Node) -> Any:
            if node.checksum in saved.tensors:
                return saved.tensors[node.checksum]
            return find_tensor(node) if find_tensor else None

        checksums = Checksums()
        restorer = Restorer(saved.nodes, wanted, tensor_of, checksums, self._is_trusted)
        before = self._walk()
        live = before.roots
        if only is None:
            self._remove_added_attributes(before, saved)
        children = {child for node in saved.nodes.values() for _, child in node.children}
        roots = [path for path in saved.nodes if path not in children and (only is None or path in only)]
        for path in roots:
            if path in live:
                restorer.restore_root(path, live[path])
        now = self._walk()
        differing = []
        for path in roots:
            if path in live:
                differing += _differences(path, saved, wanted, now, checksums)
            elif is_same_code and saved.nodes[path].scope == nodes.TRAINING:
                differing.append(path)
        return differing

    def restore_generators(self, saved: Saved) -> None:
        walk = self._walk()
        for path, node in saved.nodes.items():
            if node.kind == nodes.GENERATOR and path in walk.nodes and walk.nodes[path].kind == nodes.GENERATOR:
                nodes.set_generator_state(walk.values[path], node.content[1])

    def _walk(self) -> Walk:
        return Walk(self._find_roots(), self._rules)

    def _remove_added_attributes(self, walk: Walk, saved: Saved) -> None:
        """A stream's counter may start as an attribute of its class, and become its own as it is read."""
        for path, node in walk.nodes.items():
            if not (node.kind == nodes.OBJECT and node.scope == nodes.DATA and path in self._at_entry):
                continue
            if path not in saved.nodes or saved.nodes[path].token != node.token:
                continue
            for (_, name), child in node.children:
                if not (child in saved.nodes or child in self._at_entry or walk.nodes[child].kind == nodes.OPAQUE):
                    del attributes_of(walk.values[path])[name]

    def _was_so_at_entry(self, path: str, node: Node) -> bool:
        """Putting such a value back only undoes what loading, or a hook that has run again, has done to it.

        A None is left alone: a callback may keep its loaded state there until it needs it.
        """
        if node.kind in (nodes.OPAQUE, nodes.TENSOR, nodes.BULK, nodes.ITERATOR, nodes.PICKLED, nodes.TABLE):
            return False
        return self._is_as_made(path, node) and not (node.kind == nodes.VALUE and node.content[0] is None)

    def _is_as_made(self, path: str, node: Node) -> bool:
        return self._at_entry.get(path) == node.token

    def _is_new(self, path: str, node: Node) -> bool:
        return path in self._changed_earlier or self._at_first_step.get(path) != node.token

    def _is_changed(self, path: str, node: Node) -> bool:
        is_of_the_attempt = node.kind == nodes.TEXT or node.scope == nodes.DATA
        before = self._at_first_step if is_of_the_attempt else self._at_entry
        return path in self._changed_earlier or before.get(path) != node.token


def _is_wanted(path: str, node: Node, is_same_code: bool) -> bool:
    if node.kind == nodes.OPAQUE:
        return False
    if node.is_changed or node.kind == nodes.GENERATOR:
        return True
    if node.scope != nodes.TRAINING:  # An unseeded `random_split` would let validation data into the training.
        return is_same_code and node.scope == nodes.DATA and ".indices" in path
    return node.kind == nodes.TENSOR or (node.kind == nodes.BULK and is_same_code)


def _differences(path: str, saved: Saved, wanted: set[str], now: Walk, checksums: Checksums) -> list[str]:
    then = saved.nodes[path]
    node = now.nodes.get(path)
    if node is not None and node.kind == nodes.OPAQUE and then.kind != nodes.TENSOR:
        return []
    if then.kind == nodes.PICKLED and node is not None and node.kind == nodes.PICKLED:
        return []  # Equal objects may have different pickles.
    if path in wanted:
        if node is None or (node.kind, node.token) != (then.kind, then.token):
            return [path]
        if then.kind == nodes.TENSOR and checksums.of(now.values[path]) != then.checksum:
            return [path]
    return [each for _, child in then.children for each in _differences(child, saved, wanted, now, checksums)]


def _whole(walk: Walk, items: Any, most_bytes: float) -> dict[str, bytes]:
    """Return the items of a collection in one piece, or nothing if they cannot be saved."""
    values = list(items.items() if isinstance(items, dict) else items)
    if fingerprints.of_plain_values(items) or isinstance(items, set | frozenset):
        try:
            return {"marshal": marshal.dumps(values)}
        except ValueError:
            pass
    data = walk.pickled(values, most_bytes) if most_bytes else None
    return {"pickle": data} if data else {}


def _smallest(tensors: dict[str, Any], most_bytes: int) -> dict[str, Any]:
    chosen = {}
    for checksum in sorted(tensors, key=lambda each: size_of(tensors[each])):
        most_bytes -= size_of(tensors[checksum])
        if most_bytes >= 0:
            chosen[checksum] = tensors[checksum]
    return chosen


def _storable(tensor: Any) -> torch.Tensor:
    if isinstance(tensor, numpy.ndarray):
        return torch.from_numpy(tensor.flatten().view(numpy.uint8))
    plain: torch.Tensor = tensor.detach()
    if plain.layout is torch.strided and plain.untyped_storage().size() > size_of(plain):
        return plain.clone()  # torch would save all of the memory beneath a view.
    return plain
