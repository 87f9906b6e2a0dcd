"""Launch PyTorch jobs from Hydra configs.

The names in `__all__` are the Python interface; every submodule is private. They load on first use,
so that importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrate.training.checkpoints import Checkpoints
    from orchestrate.training.group import init, rank_zero_first
    from orchestrate.training.loading import loader
    from orchestrate.training.metrics import log
    from orchestrate.training.stopping import should_stop

__all__ = ["Checkpoints", "init", "loader", "log", "rank_zero_first", "should_stop"]

_HOMES = {
    "Checkpoints": "checkpoints",
    "init": "group",
    "loader": "loading",
    "log": "metrics",
    "rank_zero_first": "group",
    "should_stop": "stopping",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'orchestrate' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"orchestrate.training.{_HOMES[name]}"), name)
    return globals()[name]
