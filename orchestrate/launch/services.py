"""The part of the compose step that is about services: what `${service:NAME}` gives at a launch, and its checks."""

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from orchestrate.launch.hydra import hydra_hooks, omegaconf_hooks
from orchestrate.runs import addresses
from orchestrate.runs.records import Identity
from orchestrate.runs.service_settings import KEY
from orchestrate.runs.settings import Settings
from orchestrate.util import configs

_SOME_ADDRESS = ["127.0.0.1:20000"]


def names_in(config: DictConfig) -> list[str]:
    launcher = config.hydra.launcher
    if not omegaconf_hooks.raw(launcher, "services") or not isinstance(launcher.services, DictConfig):
        return []
    return [str(name) for name in launcher.services if omegaconf_hooks.raw(launcher.services, name) is not None]


def kept_as_references(names: Collection[str]) -> contextlib.AbstractContextManager[None]:
    """While the block runs, `${service:NAME}` gives just that text. A job without services may use that name."""

    def resolve(target: object) -> str:
        addresses.name_in(str(target), names)
        return _reference(target)

    if not names and OmegaConf.has_resolver(addresses.RESOLVER):
        return contextlib.nullcontext()
    return hydra_hooks.more_resolvers({addresses.RESOLVER: resolve})


def show_references() -> None:
    """For `--cfg job --resolve`, which has no addresses to show."""
    if not OmegaConf.has_resolver(addresses.RESOLVER):
        configs.add_resolver(addresses.RESOLVER, _reference)


def _reference(target: object) -> str:
    return f"${{{addresses.RESOLVER}:{target}}}"


def with_stand_ins(names: Collection[str]) -> contextlib.AbstractContextManager[None]:
    """While the block runs, `${service:NAME}` gives a made-up address, whose port is a number."""
    if not names:
        return contextlib.nullcontext()
    made_up = dict.fromkeys(names, _SOME_ADDRESS)
    return hydra_hooks.more_resolvers({addresses.RESOLVER: lambda target: addresses.value_of(str(target), made_up)})


def launcher_values(config: DictConfig) -> Any:
    """Return `hydra.launcher` as plain, resolved data."""
    if names := names_in(config):
        from orchestrate.launch import service_commands

        return service_commands.launcher_values(config, names)
    return OmegaConf.to_container(config.hydra.launcher, resolve=True, throw_on_missing=True)


def check(identity: Identity, overrides: list[str], settings: Settings) -> Iterator[str]:
    """Refuse a reference to a service that the job lacks, and yield warnings."""
    for line in settings.setup or ():
        if re.search(r"(?<![&\\])&\s*$", line):
            yield (
                f"warning: hydra.launcher.setup starts a program in the background, which nothing watches. If it is a "
                f"server, make it a service: {KEY}.NAME.command=..."
            )
    if not settings.services and OmegaConf.has_resolver(addresses.RESOLVER):
        return
    if f"{addresses.RESOLVER}:" not in str(identity.config):  # This spares each job of a large sweep the walk below.
        return
    typed = tuple(f"{configs.key_of(override)}." for override in overrides)
    for path, value in configs.leaves(identity.config, into_lists=True):
        for target in addresses.REFERENCE.findall(str(value)):
            key = configs.dotted(path)
            if not (settings.services or f"{key}.".startswith(typed)):  # The program may register such a resolver.
                yield f"warning: {key} has {_reference(target)}, and the job has no services. Set {KEY}.NAME.command"
            else:
                addresses.required(key, target, settings.services)
