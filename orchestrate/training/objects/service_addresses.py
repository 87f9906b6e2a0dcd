"""Each attempt's services have new addresses. A resume must neither bring the old ones back, nor miss them."""

import functools
import json
import os

from orchestrate.util import environment


def portable(text: str) -> str:
    """Replace each address, and the services' password, by a mark that is the same in every attempt."""
    parts, wholes, _ = _of_this_attempt()
    for mark, value in parts.items():
        text = text.replace(value, mark)
    return next((mark for mark, value in wholes.items() if text == value), text)


def in_this_attempt(text: str) -> str:
    parts, wholes, _ = _of_this_attempt()
    for mark, value in (parts | wholes).items():
        text = text.replace(mark, value)
    return text


def is_port(name: object, value: object) -> bool:
    """A counter may come to the same number, so the name has to agree."""
    return type(value) in (int, str) and value in _of_this_attempt()[2] and "port" in str(name).lower()


@functools.cache
def _of_this_attempt() -> tuple[dict[str, str], dict[str, str], set[int | str]]:
    """Return the marks for what may be part of a text, those for a host, which must be all of it, and the ports."""
    parts = {}
    wholes = {}
    ports: set[int | str] = set()
    for name, everywhere in json.loads(os.environ.get(environment.SERVICES, "{}")).items():
        for number, address in enumerate(everywhere):
            host, _, port = address.rpartition(":")
            parts[f"<address {number} of service {name}>"] = address
            wholes[f"<host {number} of service {name}>"] = host
            ports |= {port, int(port)}
    if parts and os.environ.get(environment.SECRET):
        parts["<the services' password>"] = os.environ[environment.SECRET]
    return parts, wholes, ports
