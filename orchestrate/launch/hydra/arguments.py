"""The two resolvers that only a script's arguments have: `${if:CONDITION,TEXT}` and `${parent:KEY}`."""

from typing import Any

PARENT_VALUES = "parent_values"  # Under this key, a script's config has the values that `${parent:KEY}` gives.
_FALSE = ("", "0", "false", "no", "off", "none", "null")  # A value from the environment is always a text.


class Nothing(str):
    """An argument that is just this is left out. Within a longer one, it is an empty text."""


def _if(condition: Any, then: Any, otherwise: Any = None) -> Any:
    holds = condition.lower() not in _FALSE if isinstance(condition, str) else condition
    chosen = then if holds else otherwise
    return Nothing() if chosen is None else chosen


def _parent(key: str, *, _root_: Any) -> Any:
    if key not in _root_.get(PARENT_VALUES, {}):
        raise ValueError(
            f"${{parent:{key}}} needs --each or --from, and a setting's name that is not itself an interpolation"
        )
    return _root_[PARENT_VALUES][key]


RESOLVERS = {"if": _if, "parent": _parent}
