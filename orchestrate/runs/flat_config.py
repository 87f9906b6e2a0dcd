"""A job's identity as one value for each dotted key, which is how two jobs are compared."""

from collections.abc import Iterator
from typing import Any

from orchestrate import compat
from orchestrate.runs.records import Identity

UNSET = "(not set)"


def flat(identity: Identity) -> dict[str, Any]:
    """A key that conf/ has gained is left out while it has the value that older jobs had."""
    return {key: value for key, value in _flat(identity) if compat.ADDED_TO_CONF.get(key, UNSET) != value}


def _flat(identity: Identity) -> Iterator[tuple[str, Any]]:
    nodes = [*identity.config.items(), *((f"hydra.job.env_set.{k}", v) for k, v in identity.env.items())]
    for key, value in nodes:
        if isinstance(value, dict) and value:
            nodes += [(f"{key}.{name}", inner) for name, inner in value.items()]
        elif key.endswith("._target_"):
            yield key, compat.current_name(str(value))
        else:
            yield key, value
    yield from (("the program", identity.program), ("the script's arguments", identity.arguments))
    yield "--continue", identity.continued
