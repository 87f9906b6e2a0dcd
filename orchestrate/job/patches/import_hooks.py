"""What libraries take from their process as they are imported, which is wrong in a fork, and how it is put right.

A library that takes anything else is not imported in advance. tests/job/warm/ fails when one of these moves.
"""

import os
from collections.abc import Callable, Mapping
from enum import Enum
from types import ModuleType


class Taken(Enum):
    RANK = "reads a variable that differs between ranks"
    ENVIRONMENT = "reads all variables"
    PID = "notes its process id"
    ENTROPY = "draws a random value"
    FOLDER = "makes a temporary folder"


def _lightnings_rank(module: ModuleType) -> None:
    module.rank_zero_only.rank = module._get_rank() or 0


def _torchmetrics_rank(module: ModuleType) -> None:
    module.rank_zero_only.rank = int(os.environ.get("LOCAL_RANK", 0))


def _wandbs_media_folder(module: ModuleType) -> None:
    module.MEDIA_TMP.__init__("wandb-media")  # Other modules hold this very object.


def _wandbs_artifact_folder(module: ModuleType) -> None:
    module.Artifact._TMP_DIR.__init__("wandb-artifacts")


_REPAIRS: dict[str, tuple[Taken, Callable[[ModuleType], None]]] = {
    "lightning.fabric.utilities.rank_zero": (Taken.RANK, _lightnings_rank),
    "lightning_fabric.utilities.rank_zero": (Taken.RANK, _lightnings_rank),
    "torchmetrics.utilities.prints": (Taken.RANK, _torchmetrics_rank),
    "wandb.sdk.data_types._private": (Taken.FOLDER, _wandbs_media_folder),
    "wandb.sdk.artifacts.artifact": (Taken.FOLDER, _wandbs_artifact_folder),
}
# For each kind, the packages or modules in which it is harmless.
_HARMLESS = {
    # These look for their own variables, which begin with the package's name, or for Google Colab's.
    Taken.ENVIRONMENT: ("tqdm", "fsspec", "diffusers.utils.import_utils"),
    # These notice a fork by it, test whether a call works, or (W&B) replace it before they use it.
    Taken.PID: ("filelock", "fsspec", "psutil", "joblib", "wandb.sdk.wandb_settings"),
    # Keys within the process, ids for telemetry, and numbers for examples in docstrings.
    Taken.ENTROPY: (
        "torch",
        "multiprocess.process",
        "opentelemetry.context",
        "transformers.utils.hub",
        "diffusers.utils.hub_utils",
        "mlflow.telemetry",
        "scipy.stats._distribution_infrastructure",
    ),
}


def is_safe(module: str, taken: Taken) -> bool:
    if module in _REPAIRS and _REPAIRS[module][0] is taken:
        return True
    return f"{module}.".startswith(tuple(f"{name}." for name in _HARMLESS.get(taken, ())))


def repair(modules: Mapping[str, ModuleType]) -> None:
    """Runs in the rank, when the program imports these modules."""
    for name, (_, put_right) in _REPAIRS.items():
        if name in modules:
            put_right(modules[name])
