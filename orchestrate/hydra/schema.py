"""The launcher's keys as Hydra configs. Hydra would make those of a frozen class read-only, so these are copies."""

import dataclasses
from typing import Any

from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf

from orchestrate.runs.settings import Settings


def _schema(name: str, launcher: str, base: type, **defaults: Any) -> Any:
    keys: list[Any] = [("_target_", str, f"hydra_plugins.orchestrate_launcher.{launcher}")]
    for key in dataclasses.fields(Settings):
        default, factory = defaults.get(key.name, key.default), key.default_factory
        keys.append((key.name, key.type, dataclasses.field(default=default, default_factory=factory)))
    schema = dataclasses.make_dataclass(name, keys, bases=(base,))
    schema.__module__ = __name__  # Pickled configs find it by name.
    return schema


SlurmSettings = _schema("SlurmSettings", "SlurmLauncher", SlurmQueueConf, timeout_min=60)
LocalSettings = _schema("LocalSettings", "LocalLauncher", SlurmSettings)


def of(backend: str) -> Any:
    """A backend that has no schema of its own takes the plain defaults, as the local one does."""
    return {"slurm": SlurmSettings}.get(backend, LocalSettings)
