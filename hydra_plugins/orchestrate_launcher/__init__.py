"""The Hydra plugin: `orchestrate_local` and `orchestrate_slurm`. Every Hydra program imports this, so it is thin."""

from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher

from orchestrate import backends
from orchestrate.launch.hydra import schema

for _name in backends.KINDS:
    ConfigStore.instance().store(f"orchestrate_{_name}", schema.of(_name), "hydra/launcher", provider="orchestrate")
schema.spare_from_resolving()


class _Launcher(Launcher):
    backend: str

    def __init__(self, **_: Any) -> None:
        """The keys are read from each job's own config, where a sweep may have changed them."""

    def setup(self, **arguments: Any) -> None:
        from orchestrate.launch.launcher import SweepLauncher
        from orchestrate.launch.request import LaunchRequest

        self._launcher = SweepLauncher(LaunchRequest(self.backend), backends.choose(self.backend))
        self._launcher.setup(**arguments)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._launcher.launch(job_overrides, initial_job_idx)


class LocalLauncher(_Launcher):
    backend = "local"


class SlurmLauncher(_Launcher):
    backend = "slurm"
