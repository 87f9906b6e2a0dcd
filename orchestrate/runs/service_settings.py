"""The settings of a job's services, `hydra.launcher.services.NAME.*`, and their limits."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean

KEY = "hydra.launcher.services"
NAME = r"[A-Za-z][A-Za-z0-9_-]*"
_LONGEST_NAME = 60


@dataclass(frozen=True)
class Service:
    command: str
    """The bash command that starts the service. A server must listen on `$HOST` and `$PORT`."""
    gpus: int = 0
    """The GPUs for the service, in addition to the ranks' GPUs. With `nodes`, this is the number on each node."""
    nodes: int = 0
    """The number of extra nodes for the service, with one copy on each. With 0 it runs on the job's first node."""
    ready: str = "port"
    """When the service counts as ready, so that the ranks may start. `port`: it listens. `http:/PATH`: a GET there
    gives a status below 400. `log:PATTERN`: a line of its output matches that regular expression. `none`: it has been
    started.
    """
    ready_timeout_s: float = 600
    """How many seconds the service may take from its start until it is ready."""


def checked(given: Any) -> dict[str, dict[str, Any]]:
    """Return all settings of each service, in the order of their start. A service that is null is left out."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise Refused(f"{KEY} is {given!r}. Give each service a name and a command, as in {KEY}.NAME.command=...")
    return {name: asdict(_service(name, values)) for name, values in given.items() if values is not None}


def merged(recorded: Mapping[str, Any], changes: Any) -> Any:
    """Return a job's services with the changes that `resume` was given. No config is composed for that."""
    if not isinstance(changes, Mapping):
        return changes
    found = dict(recorded)
    for name, values in changes.items():
        found[name] = values
        if isinstance(values, Mapping):
            found[name] = {**recorded.get(name, {}), **values}
            if other := re.search(r"\$\{(?!service:|HOST\}|PORT\})[^}]*\}", str(values.get("command"))):
                raise Refused(f"resume cannot fill in {other[0]}. Write the value itself in {KEY}.{name}.command.")
    return found


def _service(name: Any, values: Any) -> Service:
    if not (isinstance(name, str) and re.fullmatch(NAME, name) and len(name) <= _LONGEST_NAME):
        raise Refused(
            f"{KEY} has the name {name!r}. Begin it with a letter, and use up to {_LONGEST_NAME} letters, digits, "
            "_ and -."
        )
    key = f"{KEY}.{name}"
    if not isinstance(values, Mapping):
        raise Refused(f"{key} is {values!r}. Put the command in {key}.command.")
    known = [each.name for each in fields(Service)]
    for setting in values:
        if setting not in known:
            raise Refused(
                f"{key} has no setting {setting!r}.{did_you_mean(str(setting), known)} Its settings are "
                f"{', '.join(known)}."
            )
    chosen: dict[str, Any] = {setting: value for setting, value in values.items() if value is not None}
    service = Service(chosen.pop("command", ""), **chosen)
    if not (isinstance(service.command, str) and service.command.strip() and "\0" not in service.command):
        raise Refused(
            f"{key}.command is {values.get('command')!r}. Set it to shell text that starts the service, such as "
            "'python server.py --host $HOST --port $PORT'."
        )
    return Service(
        service.command,
        _count(f"{key}.gpus", service.gpus),
        _count(f"{key}.nodes", service.nodes),
        _readiness(f"{key}.ready", service.ready),
        _seconds(f"{key}.ready_timeout_s", service.ready_timeout_s),
    )


def _count(key: str, value: Any) -> int:
    """A value from `${oc.env:...}` is a text."""
    if not re.fullmatch(r"[0-9]{1,6}", str(value)):
        raise Refused(f"{key} is {value!r}. Set it to a whole number, 0 or more.")
    return int(value)


def _seconds(key: str, value: Any) -> float:
    if not (re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", str(value)) and float(value)):
        raise Refused(f"{key} is {value!r}. Set it to a number of seconds above 0.")
    return float(value)


def _readiness(key: str, value: Any) -> str:
    text = str(value)
    if not re.fullmatch(r"(?s)port|none|http:/(?!/)[!-~]*|log:.+", text):
        raise Refused(
            f"{key} is {value!r}. Set it to port, http:/PATH (such as http:/health, without a host), log:PATTERN "
            "or none."
        )
    if text.startswith("log:"):
        try:
            re.compile(text.removeprefix("log:"))
        except (re.error, OverflowError, RecursionError) as error:
            raise Refused(f"{key}: {text.removeprefix('log:')!r} is not a regular expression ({error}).") from None
    return text
