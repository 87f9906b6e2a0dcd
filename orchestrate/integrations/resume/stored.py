"""Turns the dataclasses of a record into plain dicts and back, so that a saved file names no module of ours."""

import dataclasses
from typing import Any, TypeVar

from orchestrate.training.objects.tracker import Saved

T = TypeVar("T", bound=type)
_CLASS = "orchestrate record"
_classes: dict[str, type] = {}


def record(kind: T) -> T:
    """Register a dataclass. Its name and its fields are then part of the run folder's format."""
    _classes[kind.__name__] = kind
    return kind


def to_plain(value: Any) -> Any:
    if type(value) is Saved:
        return {_CLASS: "Saved", **value.plain()}
    if type(value) in _classes.values():
        fields = {each.name: to_plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
        return {_CLASS: type(value).__name__, **fields}
    if type(value) is dict:
        return {key: to_plain(item) for key, item in value.items()}
    if type(value) is list:
        return [to_plain(item) for item in value]
    return value


def from_plain(value: Any) -> Any:
    if type(value) is list:
        return [from_plain(item) for item in value]
    if type(value) is not dict:
        return value
    if value.get(_CLASS) == "Saved":
        return Saved.from_plain(value)
    fields = {key: from_plain(item) for key, item in value.items() if key != _CLASS}
    if _CLASS in value:
        return _classes[value[_CLASS]](**fields)
    return fields
