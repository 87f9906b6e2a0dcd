"""Every use of OmegaConf's internals, other than its resolvers. tests/job/patches/test_composing.py checks them."""

import contextlib
import copy
import enum
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import omegaconf.base
from omegaconf import AnyNode, DictConfig, ListConfig, Node, OmegaConf, grammar_parser

from orchestrate.util import patching
from orchestrate.util.patching import patched


@contextlib.contextmanager
def faster() -> Iterator[None]:
    """For each job Hydra copies its config several times, and parses the same interpolations again and again."""
    with contextlib.ExitStack() as patches:
        if patching.is_on("configs") and can_be_faster():
            patches.enter_context(patched(DictConfig, "__deepcopy__", _deepcopy))
            patches.enter_context(patched(ListConfig, "__deepcopy__", _deepcopy))
            patches.enter_context(patched(omegaconf.base, "parse", _parse))
        yield


@functools.cache
def can_be_faster() -> bool:
    def try_it() -> None:
        config = DictConfig({"list": [1], "last": "${list.0}"})
        if clone(config) != config or vars(omegaconf.base)["parse"] is not grammar_parser.parse:
            raise ValueError("a config or its parser is not what it was")

    return patching.attempt("the faster copying of configs", try_it)


_parse = functools.lru_cache(1024)(grammar_parser.parse)


def _deepcopy(node: Any, memo: object) -> Any:
    return clone(node, node._get_parent())


def clone(node: Any, parent: Any = None) -> Any:
    """Return what `copy.deepcopy` would, in a tenth of its time. There too the values themselves are shared."""
    twin = object.__new__(type(node))
    metadata = object.__new__(type(node._metadata))
    cache = node._metadata.resolver_cache
    vars(metadata).update(vars(node._metadata))
    metadata.flags = dict(metadata.flags)
    metadata.resolver_cache = copy.deepcopy(cache) if cache else defaultdict(dict)
    state = vars(twin)
    state.update(vars(node), _metadata=metadata, _parent=parent, _flags_cache=None)
    content = state.get("_content")
    if isinstance(content, dict):
        state["_content"] = {key: clone(child, twin) for key, child in content.items()}
    elif isinstance(content, list | tuple):
        state["_content"] = type(content)(clone(child, twin) for child in content)
    elif isinstance(content, Node):  # A union's value.
        state["_content"] = clone(content, twin)
    return twin


def raw(config: Any, key: Any) -> Any:
    """Return a key's value as `to_container` would give it, unresolved and with each enum as its name, or else None."""
    node = config._get_node(key, validate_access=False)
    if isinstance(node, DictConfig | ListConfig):
        return OmegaConf.to_container(node, enum_to_str=True)
    value = None if node is None else node._value()
    return value.name if isinstance(value, enum.Enum) else value


def pieces(text: str) -> Iterator[tuple[str, bool]]:
    """Split a value into its plain texts, without their escapes, and its interpolations. Say which each one is."""
    if "${" not in text:
        yield text, False
        return
    parts = list(_parse(text).getChild(0).getChildren())
    for part, following in zip(parts, [*parts[1:], None], strict=True):
        piece = part.getText()
        if not hasattr(part, "symbol"):
            yield text[part.start.start : part.stop.stop + 1], True
        elif escaped := re.fullmatch(r"(\\+)\$\{", piece):
            yield escaped[1][: len(escaped[1]) // 2] + "${", False
        elif following is not None and not hasattr(following, "symbol") and not piece.strip("\\"):
            yield piece[: len(piece) // 2], False
        else:
            yield piece, False


def resolved_within(parent: DictConfig, interpolation: str) -> Any:
    """Return the value that it would have under a key of `parent`."""
    node = AnyNode(interpolation, key="_piece", parent=parent)._dereference_node()
    return node if isinstance(node, DictConfig | ListConfig) else node._value()


def root(config: DictConfig) -> Any:
    return config._get_root()


def task_values(config: DictConfig) -> dict[Any, Any]:
    """Return a job's config as plain data, unresolved and without `hydra`."""
    return {key: raw(config, key) for key in config if key != "hydra"}
