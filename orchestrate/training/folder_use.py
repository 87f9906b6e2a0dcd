"""Keeps two `Checkpoints` of one program that share a folder from taking each other's files for their own."""

import functools
import gc
import warnings
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from orchestrate.training import lookups

_FIX = "Give each a folder of its own, as in Checkpoints(me.job_dir / 'second', ...), or put all parts in one."
_made: list["FolderUse"] = []
_last_savers: dict[Path, "FolderUse"] = {}


class FolderUse:
    """How one `Checkpoints` has used its folder. The record keeps no model alive."""

    def __init__(self, owner: object, folder: Path, parts: Collection[Any], keep: int, is_default: bool) -> None:
        self._folder = folder
        self._keep = keep
        self._is_default = is_default
        self.owner = weakref.ref(owner)
        _made[:] = [*(each for each in _made if each.owner()), self]
        # One that has only an optimizer would replace the files that hold the weights, just as another model would.
        models = [part for part in parts if isinstance(part, torch.nn.Module)]
        optimizers = [part for part in parts if isinstance(part, torch.optim.Optimizer)]
        self._models = list(map(weakref.ref, models or optimizers))
        self._steps: set[int] = set()  # The steps that it has saved.
        self._follows: FolderUse | None = None  # Another one, whose checkpoint this one has loaded.

    @property
    def _key(self) -> Path:
        if lookups.exists(self._folder):
            return self._folder.resolve()
        return self._folder.absolute()

    @functools.cached_property
    def series(self) -> dict[str, int]:
        """Return the name under which its saves count towards its `keep`, which is the same in every attempt.

        Two that are alive together have a series each. A new one for each save takes the place of the last.
        """
        earlier = [each for each in _made[: _made.index(self)] if each.owner()]
        alike = [each for each in earlier if (each._key, each._keep) == (self._key, self._keep)]
        return {f"{self._keep}.{len(alike)}": self._keep}

    def before_save(self, step: int) -> None:
        other = self._other_saver()
        if other and other is not self._follows and other._has_live_model():
            problem = f"two Checkpoints with different models or parts save into {self._folder}"
            if self._is_default or self._steps:
                raise ValueError(f"{problem}. {_FIX}")
            if step in other._steps:
                warnings.warn(f"{problem}, and step {step} of the first is replaced. {_FIX}", stacklevel=3)
        _last_savers[self._key] = self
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
        other = _last_savers.get(self._key)
        return bool(other and other is not self and set(map(id, self._live())) & set(map(id, other._live())))

    def _other_saver(self) -> "FolderUse | None":
        """Return the last to save into the folder, if it had models and none of them is ours."""
        other = _last_savers.get(self._key)
        if other and other._models and self._models and not set(map(id, self._live())) & set(map(id, other._live())):
            return other
        return None

    def _live(self) -> list[Any]:
        return [model for reference in self._models if (model := reference()) is not None]

    def _has_live_model(self) -> bool:
        gc.collect()  # A model that the program has dropped may still be held by a cycle.
        return bool(self._live())
