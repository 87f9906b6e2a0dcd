"""What `${service:NAME}` stands for. Ports are chosen for each attempt, so a record holds only such references."""

import json
import os
import re
from collections.abc import Collection, Mapping

from orchestrate.runs.service_settings import KEY, NAME
from orchestrate.util import configs, environment
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean

Addresses = dict[str, list[str]]  # Each service has the `host:port` of each of its copies.

PORTS_EACH = 10  # A service has this many ports, from the one in its address on.
RESOLVER = "service"
REFERENCE = re.compile(r"(?<!\\)\$\{\s*service\s*:\s*([\w.-]*)\s*\}")
_TARGET = rf"(?P<name>{NAME})(\.(?P<part>host|port|all))?"


def name_in(target: str, names: Collection[str]) -> str:
    """Return the service that a target such as `reward.port` means, or raise ValueError."""
    parts = re.fullmatch(_TARGET, target)
    if not parts:
        raise ValueError(
            f"${{service:{target}}} is not an address. Write ${{service:NAME}}, or add .host, .port or .all"
        )
    name = parts["name"]
    if name not in names:
        raise ValueError(f"the job has no service '{name}'.{did_you_mean(name, names)} Set {KEY}.{name}.command")
    return name


def required(where: str, target: str, names: Collection[str]) -> str:
    """Do as `name_in` does, but refuse the launch. `where` is the key that has the reference."""
    try:
        return name_in(target, names)
    except ValueError as error:
        raise Refused(f"{where}: {error}.") from None


def value_of(target: str, addresses: Mapping[str, list[str]]) -> str | int:
    everywhere = addresses[name_in(target, addresses)]
    host, _, port = everywhere[0].rpartition(":")
    parts: dict[str, str | int] = {"": everywhere[0], "host": host, "port": int(port), "all": ",".join(everywhere)}
    return parts[target.partition(".")[2]]


def add_resolver() -> None:
    """Let this process of a job read `${service:NAME}` in any config."""
    configs.add_resolver(RESOLVER, _resolve)


def _resolve(target: object) -> str | int:
    return value_of(str(target), json.loads(os.environ.get(environment.SERVICES, "{}")))


def name_at(host: str, port: int, addresses: Addresses) -> str | None:
    """Return the service that has this port."""
    possible = {f"{host}:{port - offset}" for offset in range(PORTS_EACH)}
    return next((name for name, everywhere in addresses.items() if possible.intersection(everywhere)), None)


def filled(text: str, addresses: Addresses) -> str:
    """Replace each reference in a text. An address has no character that a shell would act on."""
    return REFERENCE.sub(lambda found: str(value_of(found[1], addresses)), text)


def variables(addresses: Addresses, secret: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """Return what a rank or a service needs in its environment to reach the services."""
    found = {environment.SERVICES: json.dumps(addresses), environment.SECRET: secret}
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in inherited):
        return found
    # Many clusters have a proxy for the way out, and HTTP clients would send it their calls to a service too.
    hosts = sorted({address.rpartition(":")[0] for everywhere in addresses.values() for address in everywhere})
    for name, other in (("no_proxy", "NO_PROXY"), ("NO_PROXY", "no_proxy")):
        before = inherited.get(name) or inherited.get(other)
        if before != "*":
            found[name] = ",".join(filter(None, [before, *hosts]))
    return found
