"""Registers `orchestrate_local` and `orchestrate_slurm`. Every Hydra program imports this, so it is thin."""

from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher

from orchestrate.settings import SETTINGS

for _backend, _node in SETTINGS.items():
    ConfigStore.instance().store(f"orchestrate_{_backend}", _node, group="hydra/launcher", provider="orchestrate")


class LocalLauncher(Launcher):
    backend = "local"

    def __init__(self, **_: Any) -> None:
        """The keys are read from each job's own config, where a sweep may have changed them."""

    def setup(self, **arguments: Any) -> None:
        from orchestrate.launcher import Launch

        self._launch = Launch(self.backend)
        self._launch.setup(**arguments)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._launch.launch(job_overrides, initial_job_idx)


class SlurmLauncher(LocalLauncher):
    backend = "slurm"
