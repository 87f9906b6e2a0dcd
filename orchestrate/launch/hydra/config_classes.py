"""Pickles a config so that another process of the same program finds its own enums and dataclasses in it.

A class from a factory, or one defined in a function, cannot be imported by name, and a copy of it is another class:
`cfg.loss == Loss.l2` would be false. Every class in a composed config comes from an entry of Hydra's ConfigStore.
A rank has run the program's set-up and has the same entries, so such a class is sent as its place among those.
"""

import contextlib
import dataclasses
import functools
import io
import pickle
import types
import typing
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from hydra.core.config_store import ConfigStore

from orchestrate.util import pickling

# The path of an entry, the name of a class in it, and how many classes of that name come first in the entry.
Address = tuple[tuple[str, ...], str, int]


def dumps(obj: object, same_program: bool) -> bytes:
    """Without `same_program`, the reader runs none of the program's set-up, and gets copies of its classes."""
    if not same_program:
        return pickling.dumps(obj, same_program=False)
    buffer = io.BytesIO()
    _Pickler(buffer).dump(obj)
    return buffer.getvalue()


@functools.cache
def programs_entries() -> Mapping[str, Any]:
    """Return the entries that this process has stored itself. A rank must ask before it takes the launcher's."""
    return ConfigStore.instance().repo


def own_class(address: Address, copy: bytes) -> Any:
    """Return this process's class at the address, or the copy if it has none there."""
    return _classes().get(address) or pickle.loads(copy)


class _Pickler(pickling.SameProgramPickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and not pickling.importable(obj) and obj is not types.NoneType and obj in _addresses():
            return own_class, (_addresses()[obj], pickling.dumps(obj, same_program=True))
        return super().reducer_override(obj)


@functools.cache
def _addresses() -> dict[type, Address]:
    return {kind: address for address, kind in _classes().items()}


@functools.cache
def _classes() -> dict[Address, type]:
    found = {}
    for path, entry in _entries(programs_entries()):
        namesakes: Counter[str] = Counter()
        for kind in _ClassFinder(entry.node).found:
            found[path, kind.__qualname__, namesakes[kind.__qualname__]] = kind
            namesakes[kind.__qualname__] += 1
    return found


def _entries(group: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, member in group.items():
        if isinstance(member, dict):
            yield from _entries(member, (*path, name))
        else:
            yield (*path, name), member


class _ClassFinder(pickle.Pickler):
    """Lists the classes in a config node. Pickling visits every part, in an order that is the same in each process."""

    def __init__(self, node: Any) -> None:
        super().__init__(io.BytesIO())
        self.found: list[type] = []
        with contextlib.suppress(Exception):  # A __reduce__ may raise anything. The launch is then refused elsewhere.
            self.dump(node)
        for kind in self.found:  # An override may fill in an optional dataclass, of which the node has only the type.
            if dataclasses.is_dataclass(kind):
                with contextlib.suppress(Exception):  # An annotation in quotes may name anything.
                    self.dump([each.default for each in dataclasses.fields(kind)])
                    self.dump(typing.get_type_hints(kind))

    def persistent_id(self, obj: Any) -> str | None:
        if isinstance(obj, type) and obj not in self.found:
            self.found.append(obj)
        return "" if isinstance(obj, type | types.FunctionType) else None
