"""Keeps the modules importable that the pickles and configs of released run folders name."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "orchestrate.settings": "orchestrate.hydra.schema",
    "orchestrate.hydra_hooks": "orchestrate.hydra.hydra_hooks",
    "orchestrate.cli.apps": "orchestrate.study.apps",
    "orchestrate.training.trainer": "orchestrate.reference.trainer",
    "orchestrate.training.data": "orchestrate.reference.data",
    "orchestrate.training.models": "orchestrate.reference.models",
    "orchestrate.backends.local.site": "orchestrate.backends.local.allocation",
}
# `resume` may start the queue from a snapshot of an older release, which knows our message only by its old module.
MODULE_OF_LOCAL_RUN = "orchestrate.backends.local.site"
# conf/ has gained these keys, and an older job ran as if it had these values.
ADDED_TO_CONF = {"task.parallel": "ddp", "task.init_from": None}


def current_name(target: str) -> str:
    """Return a `_target_` as conf/ writes it today."""
    module, dot, name = target.rpartition(".")
    return MOVED.get(module, module) + dot + name


class Finder:
    """Python asks it last, when no file has the name."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave that to Python."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
