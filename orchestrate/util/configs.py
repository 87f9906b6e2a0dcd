"""Config values and overrides as plain data. Importing this does not import Hydra."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

KeyPath = tuple[Any, ...]


def leaves(node: Any, into_lists: bool = False, above: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each value of nested mappings, with the keys that lead to it. An empty mapping within is a value."""
    if isinstance(node, Mapping) and (node or not above):
        for key, value in node.items():
            yield from leaves(value, into_lists, (*above, key))
    elif isinstance(node, list) and node and into_lists:
        for index, value in enumerate(node):
            yield from leaves(value, into_lists, (*above, index))
    else:
        yield above, node


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def flatten(config: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the values under their dotted keys, as in `optimizer.lr`."""
    return {dotted(path): value for path, value in leaves(config)}


def literal(text: object) -> str:
    """Return the text as a config value in which `${` stays text."""
    return str(text).replace("${", r"\${")


def quoted(value: str | int) -> str:
    """Return a value in Hydra's override grammar, with `${` kept as text."""
    if isinstance(value, int):
        return str(value)
    from hydra.core.override_parser.types import Quote, QuotedString

    return QuotedString(literal(value), Quote.single).with_quotes()


def add_resolver(name: str, resolver: Callable[..., Any]) -> None:
    import omegaconf

    is_old = omegaconf.__version__.startswith("2.3")  # Each version deprecates the other's name.
    register: Any = omegaconf.OmegaConf.register_new_resolver if is_old else omegaconf.OmegaConf.register_resolver
    register(name, resolver, replace=True)


def key_of(override: str) -> str:
    return override.partition("=")[0].strip().lstrip("+~")
