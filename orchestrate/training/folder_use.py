"""Notices when two `Checkpoints` of one program share a folder, where each would take the other's files for its own."""

import gc
import warnings
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

_FIX = "Give each a folder of its own, as in Checkpoints(me.job_dir / 'second', ...), or put all parts in one."
_last_savers: dict[Path, "FolderUse"] = {}


class FolderUse:
    """One `Checkpoints` has used its folder in this way. No model is kept alive by it."""

    def __init__(self, folder: Path, parts: Collection[Any], is_default: bool) -> None:
        self._folder, self._is_default = folder, is_default
        # One that has only an optimizer would replace the files that hold the weights, just as another model would.
        models = [part for part in parts if isinstance(part, torch.nn.Module)]
        optimizers = [part for part in parts if isinstance(part, torch.optim.Optimizer)]
        self._models = list(map(weakref.ref, models or optimizers))
        self._steps: set[int] = set()  # It has saved these.
        self._follows: FolderUse | None = None  # It has loaded what that one saved, and so may go on from there.

    def before_save(self, step: int) -> None:
        other = self._other_saver()
        if other and other is not self._follows and other._has_live_model():
            problem = f"two Checkpoints with different models or parts save into {self._folder}"
            if self._is_default or self._steps:
                raise ValueError(f"{problem}. {_FIX}")
            if step in other._steps:
                warnings.warn(f"{problem}, and step {step} of the first is replaced. {_FIX}", stacklevel=3)
        _last_savers[self._folder.resolve()] = self
        self._steps.add(step)
        self._follows = None

    def before_load(self, is_latest: bool) -> None:
        self._follows = self._other_saver()
        if self._follows and is_latest and (self._is_default or self._steps):
            message = (
                f"load() takes what this program has saved of another model in {self._folder}. If that is not meant:"
            )
            warnings.warn(f"{message} {_FIX}", stacklevel=3)

    def succeeds_one_of_its_model(self) -> bool:
        """A program may make a new `Checkpoints` for each save."""
        other = _last_savers.get(self._folder.resolve())
        return bool(other and other is not self and set(map(id, self._live())) & set(map(id, other._live())))

    def _other_saver(self) -> "FolderUse | None":
        """Return the last to save into the folder, if it had models and none of them is ours."""
        other = _last_savers.get(self._folder.resolve())
        if other and other._models and self._models and not set(map(id, self._live())) & set(map(id, other._live())):
            return other
        return None

    def _live(self) -> list[Any]:
        return [model for reference in self._models if (model := reference()) is not None]

    def _has_live_model(self) -> bool:
        gc.collect()  # A model that the program has dropped may still be held by a cycle.
        return bool(self._live())
