"""The launcher's keys (`hydra.launcher.*`). Every Hydra program imports this, so it stays light."""

from dataclasses import dataclass
from typing import Any

from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf

AUTO = "auto"


# Run folders hold pickled configs that name these two classes: they cannot move.
@dataclass
class SlurmSettings(SlurmQueueConf):  # type: ignore[misc]
    _target_: str = "hydra_plugins.orchestrate_launcher.SlurmLauncher"

    # Stock keys that take more here.
    tasks_per_node: Any = 1  # or auto: one per GPU
    gpus_per_node: Any = None  # or auto: one per task
    timeout_min: float | None = 60

    # Stock keys since hydra-submitit-launcher 1.4.
    python: str | None = None
    srun_args: list[str] | None = None
    use_srun: bool = True

    gpu_visibility: str = "all"
    start_method: str = AUTO
    stall_report_s: float = 60
    stall_kill_s: float = 0
    stop_grace_s: float = 60
    max_restarts: int = 0
    jobs_per_gpu: int = 1
    snapshot: Any = AUTO
    snapshot_max_mb: float = 200
    max_jobs: int = 100_000
    warm_start: bool = True
    console_ranks: list[int] | None = None
    detach: bool = False
    dry_run: bool = False


@dataclass
class LocalSettings(SlurmSettings):
    _target_: str = "hydra_plugins.orchestrate_launcher.LocalLauncher"
    timeout_min: float | None = None


SETTINGS = {"local": LocalSettings, "slurm": SlurmSettings}
