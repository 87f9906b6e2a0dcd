"""`same_augmentation`: notes which random numbers a loader's workers draw, for the supervisor to compare.

The first worker reads its generators before and after its first batch. Those that have moved are the ones that the
dataset uses. Streams are left out, as they often shuffle alike on all ranks so that each can take its share.
"""

import os
import pickle
import random
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy
import torch
from torch.utils.data import get_worker_info

from orchestrate.checks.rank import tensors, torch_internals
from orchestrate.checks.rank.check import Check, Training, current_line
from orchestrate.checks.rank.dispatcher import survive
from orchestrate.checks.rank.epochs import Use
from orchestrate.checks.rank.models import Models
from orchestrate.checks.reports import Draws, TrainingLoader

_MOST_STARTS = 16  # Only the first starts of workers are watched.
_MOST_OBJECTS = 200  # So many of the objects within a dataset are searched for generators.
_LONGEST_LIST = 32
_VALUES_OF_BATCH = 4096


class SameAugmentation(Check):
    name = "same_augmentation"
    events = ("new_epoch", "at_the_end")

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._uses: weakref.WeakKeyDictionary[Any, Use] = weakref.WeakKeyDictionary()  # By the iterator.
        self._undecided: dict[int, tuple[Use, str]] = {}  # By the workers' seed, with the line of the loop.
        self._starts = 0
        self._latest_pid = os.getpid()  # This process has fetched its first batch, or is no worker.

    def new_epoch(self, iterator: Any) -> None:
        if torch_internals.workers_seed(iterator) is None or iterator in self._uses:
            return
        self._starts += 1
        if self._starts > _MOST_STARTS:
            self._ignore("new_epoch", "after_batch")
        else:
            self._uses[iterator] = Use(self._training)
            self._listen("after_batch")

    def after_batch(self, iterator: Any, batch: Any) -> None:
        use = self._uses.get(iterator)
        seed = torch_internals.workers_seed(iterator)
        if use is None or seed is None:
            return
        if not use.batches:
            self._undecided[seed] = (use, current_line())
        use.note_request(has_batch=batch is not None)
        if use.is_training and seed in self._undecided:
            del self._uses[iterator]
            if not self._uses:
                self._ignore("after_batch")
            self._training.outbox.send(TrainingLoader(seed, use.first_step, self._undecided.pop(seed)[1]))

    def at_the_end(self, models: Models) -> None:
        for seed, (use, line) in self._undecided.items():
            if use.is_trial_of_loader:
                self._training.outbox.send(TrainingLoader(seed, use.first_step, line))

    def watching(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Return the wrapper of the function with which a loader, or its worker, fetches a batch."""

        def fetch(fetcher: Any, indices: Any) -> Any:
            if os.getpid() == self._latest_pid:
                return original(fetcher, indices)
            self._latest_pid = os.getpid()
            worker = get_worker_info()
            if worker is None or worker.id != 0 or self._starts > _MOST_STARTS:
                return original(fetcher, indices)
            before = self._guarded(_states, worker.dataset)
            batch = original(fetcher, indices)
            if before:
                self._guarded(self._send_draws, worker, before, indices, batch)
            return batch

        return fetch

    def _guarded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:  # The dataset may hold anything.
            survive(error, self.name)
            return None

    def _send_draws(self, worker: Any, before: dict[str, str], indices: Any, batch: Any) -> None:
        used = {name: state for name, state in _states(worker.dataset).items() if state != before.get(name, state)}
        if used:
            content = tensors.checksum_of_batch(batch, _VALUES_OF_BATCH)
            items = tensors.checksum(repr((indices, content)).encode())
            self._training.outbox.send(Draws(worker.seed, used, items, type(worker.dataset).__name__))


def _states(dataset: Any) -> dict[str, str]:
    """Return a checksum of each generator that the dataset may use."""
    states: dict[str, Any] = {
        "torch's generator": torch.get_rng_state().numpy().tobytes(),
        "numpy's generator": numpy.random.get_state(legacy=False),
        "Python's `random`": random.getstate(),
    }
    found = [("dataset", dataset)]
    for name, each in found:
        if isinstance(each, torch.Generator) and each.device.type == "cpu":
            states[f"`{name}`"] = each.get_state().numpy().tobytes()
        elif isinstance(each, numpy.random.Generator):
            states[f"`{name}`"] = each.bit_generator.state
        elif isinstance(each, numpy.random.RandomState):
            states[f"`{name}`"] = each.get_state(legacy=False)
        elif type(each) is random.Random:
            states[f"`{name}`"] = each.getstate()
        elif len(found) < _MOST_OBJECTS:
            found += _members(name, each)
    return {name: tensors.checksum(pickle.dumps(state)) for name, state in states.items()}


def _members(name: str, owner: Any) -> list[tuple[str, Any]]:
    if isinstance(owner, list | tuple) and len(owner) <= _LONGEST_LIST:
        return [(f"{name}[{index}]", each) for index, each in enumerate(owner)]
    if isinstance(owner, type | ModuleType) or not type(owner).__dictoffset__:
        return []
    return [(f"{name}.{key}", each) for key, each in vars(owner).items()]
