"""The launcher's keys as Hydra configs. Hydra would make those of a frozen class read-only, so these are copies."""

import dataclasses
import functools
from typing import Any

from hydra.core.plugins import Plugins
from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf
from omegaconf import DictConfig, OmegaConf, read_write

from orchestrate.runs.settings import Settings

_PLUGIN = "hydra_plugins.orchestrate_launcher."
# Defaults that are filled in after composing. A config that sets the same value would otherwise look unset.
_LATE_DEFAULTS = {"slurm": {"timeout_min": 60}}


@functools.cache
def of(backend: str) -> Any:
    """Return the config of `orchestrate_BACKEND`. Its `_target_` is the plugin's class `BackendLauncher`."""
    keys: list[Any] = [("_target_", str, f"{_PLUGIN}{backend.title()}Launcher")]
    for key in dataclasses.fields(Settings):
        factory: Any = key.default_factory
        if key.name == "services":
            keys.append((key.name, Any, dataclasses.field(default_factory=_open_mapping)))
        else:
            keys.append((key.name, key.type, dataclasses.field(default=key.default, default_factory=factory)))
    schema = dataclasses.make_dataclass(f"{backend.title()}Settings", keys, bases=(SlurmQueueConf,))
    schema.__module__ = __name__
    return schema


def _open_mapping() -> DictConfig:
    """A service's keys need no `+`, as their names are the user's to choose, and are checked later."""
    return OmegaConf.create({}, flags={"struct": False})


def spare_from_resolving() -> None:
    """Runs in the plugin. Hydra resolves a launcher's keys to build it, but only a job can resolve a service's command.

    Our launchers take no keys then, so Hydra gets none. Any other plugin is built as ever.
    """
    original = Plugins._instantiate
    if original.__module__ == __name__:  # Hydra runs the plugin's module again at each scan.
        return

    def instantiate(self: Plugins, config: DictConfig) -> Any:
        target = str(config.get("_target_"))
        return original(self, OmegaConf.create({"_target_": target}) if target.startswith(_PLUGIN) else config)

    Plugins._instantiate = instantiate  # type: ignore[method-assign]


def fill_late_defaults(launcher: DictConfig, backend: str) -> list[str]:
    """Give a job's `hydra.launcher` the defaults that its schema lacks. Return those keys that it has set itself."""
    chosen = []
    for key, default in _LATE_DEFAULTS.get(backend, {}).items():
        if launcher.get(key) is None:
            with read_write(launcher):
                OmegaConf.update(launcher, key, default, force_add=True)
        else:
            chosen.append(key)
    return chosen


def __getattr__(name: str) -> Any:
    """Pickled configs find their class by a name such as `LocalSettings`."""
    if not name.endswith("Settings"):
        raise AttributeError(name)
    return of(name.removesuffix("Settings").lower())
