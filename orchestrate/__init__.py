"""Launch PyTorch jobs from Hydra configs.

The names in `__all__` are the Python interface; every submodule is private. They load on first use,
so that importing this package does not import torch.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrate.api import Job, Run, hold, launch
    from orchestrate.launch.override_dicts import sweep
    from orchestrate.training.checkpoints import Checkpoints
    from orchestrate.training.group import init, rank_zero_first
    from orchestrate.training.loading import loader
    from orchestrate.training.metrics import log
    from orchestrate.training.stopping import should_stop
    from orchestrate.util.errors import Refused

__version__ = "0.2.0"
__all__ = [
    "Checkpoints",
    "Job",
    "Refused",
    "Run",
    "hold",
    "init",
    "launch",
    "loader",
    "log",
    "rank_zero_first",
    "should_stop",
    "sweep",
]

_HOMES = {
    "Checkpoints": "training.checkpoints",
    "Job": "api",
    "Refused": "util.errors",
    "Run": "api",
    "hold": "api",
    "init": "training.group",
    "launch": "api",
    "loader": "training.loading",
    "log": "training.metrics",
    "rank_zero_first": "training.group",
    "should_stop": "training.stopping",
    "sweep": "launch.override_dicts",
}

# Importing the subpackage `launch` binds that name here, but only the first time. The public name is the function.
importlib.import_module("orchestrate.launch")
del globals()["launch"]


class _MovedModules:
    """Finds the modules that old run folders name. Python asks it last, when no file has the name."""

    def find_spec(self, name: str, path: object, target: object = None) -> Any:
        if not name.startswith("orchestrate."):
            return None
        return importlib.import_module("orchestrate.runs.upgrade").spec_of_moved(name)


sys.meta_path.append(_MovedModules())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'orchestrate' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"orchestrate.{_HOMES[name]}"), name)
    return globals()[name]
