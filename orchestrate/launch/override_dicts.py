"""Writes the API's dict of overrides in Hydra's grammar, so that each value arrives with its own type."""

import enum
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from orchestrate.util import configs
from orchestrate.util.errors import Refused

_NEEDS_NO_QUOTES = re.compile(r"(?!(?i:true|false|null|inf|nan)$)[A-Za-z][A-Za-z0-9_./-]*")


@dataclass(frozen=True)
class Sweep:
    values: tuple[Any, ...]


def sweep(values: Iterable[Any]) -> Sweep:
    """In a dict of overrides, make a job for each of these values. A plain list is one value."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise Refused(f"sweep takes a list of values, not {values!r}.")
    return Sweep(tuple(values))


def as_words(overrides: Mapping[str, Any]) -> list[str]:
    """A dict within is short for dotted keys."""
    words = []
    for key, value in configs.flatten(overrides).items():
        if isinstance(value, range):
            value = sweep(value)
        values = value.values if isinstance(value, Sweep) else (value,)
        if not values:
            raise Refused(f"the sweep of {key} has no values. Give it at least one.")
        if key.startswith("~") and value is None:
            words.append(key)
        else:
            words.append(f"{key}={','.join(_element(key, each) for each in values)}")
    return words


def _element(key: str, value: Any) -> str:
    if hasattr(value, "tolist"):  # A number or an array of numpy's or torch's.
        value = value.tolist()
    if isinstance(value, enum.Enum):
        value = value.name
    if isinstance(value, os.PathLike):
        value = configs.literal(os.fspath(value))
    if value is None:
        return "null"
    if isinstance(value, bool | int | float):
        return str(value).lower()
    if isinstance(value, str):
        return value if _NEEDS_NO_QUOTES.fullmatch(value) else _in_quotes(value)
    if isinstance(value, list | tuple):
        return f"[{','.join(_element(key, each) for each in value)}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_element(key, each)}" for name, each in value.items()) + "}"
    raise Refused(
        f"{key} is a {type(value).__name__}, which no config can hold. Give a number, a text, a list, a dict or None; "
        "or for several jobs, a range or orchestrate.sweep([...])."
    )


def _in_quotes(text: str) -> str:
    """As in a YAML file, `${key}` is still a reference."""
    from hydra.core.override_parser.types import Quote, QuotedString

    return QuotedString(text, Quote.single).with_quotes()
