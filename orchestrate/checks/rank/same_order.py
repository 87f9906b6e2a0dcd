"""`same_order`: a shuffling sampler repeats one order in each epoch.

Only the epochs of one optimizer are compared, since a program may well train several models with one seed.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch.utils.data import DistributedSampler

from orchestrate.checks.rank import tensors, torch_internals
from orchestrate.checks.rank.check import Check, Training, current_line
from orchestrate.checks.rank.epochs import Use
from orchestrate.checks.rank.models import Models

_EPOCHS = 3
_EPOCHS_AT_THE_END = 2
_INDICES = 64  # So many of each epoch's first indices are compared.
_TOO_MANY_FOR_CHANCE = 10  # Different indices. Fewer may come in the same order twice, unless the sampler is torch's.
_MOST_DATASETS = 64
_VALUES_OF_BATCH = 4096
_SHUFFLING_CALLS = {"shuffle", "randperm", "permutation", "multinomial", "sample", "choice", "choices", "randint"}
_FIX = "Seed once, before the first epoch, or add the epoch to the sampler's seed."
_SET_EPOCH = "Call `sampler.set_epoch(epoch)` before each epoch."


@dataclass
class _Epoch:
    dataset: int  # Its id, which a later dataset may get too. So the sampler or the first batch must agree as well.
    sampler: weakref.ref[Any]
    kind: str  # To hold the class itself would keep the program's globals alive at the exit.
    is_torchs: bool
    fix: str
    use: Use
    indices: list[int] = field(default_factory=list)
    first_batch: str | None = None
    line: str = ""
    optimizer: weakref.ref[Any] | None = None

    def is_of_same_training(self, other: "_Epoch") -> bool:
        has_same_sampler = self.sampler() is not None and self.sampler() is other.sampler()
        has_same_data = self.first_batch is not None and self.first_batch == other.first_batch
        return self.optimizer == other.optimizer and (has_same_sampler or has_same_data)


@dataclass
class _History:
    """The epochs over one dataset."""

    current: _Epoch | None = None
    alike: list[_Epoch] = field(default_factory=list)
    has_varied: bool = False


class SameOrder(Check):
    name = "same_order"
    events = ("new_epoch", "at_the_end")

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._epochs: weakref.WeakKeyDictionary[Any, _Epoch] = weakref.WeakKeyDictionary()  # By the iterator.
        self._histories: dict[int, _History] = {}

    def new_epoch(self, iterator: Any) -> None:
        epoch = self._begin(iterator)
        if epoch:
            self._epochs[iterator] = epoch
            self._listen("after_indices", "after_batch")
        else:
            self._forget(iterator)

    def after_indices(self, iterator: Any, indices: Any) -> None:
        epoch = self._epochs.get(iterator)
        if epoch and len(epoch.indices) < _INDICES:
            numbers = _as_numbers(indices)
            if numbers is None:
                self._forget(iterator)
            else:
                epoch.indices += numbers[: _INDICES - len(epoch.indices)]

    def after_batch(self, iterator: Any, batch: Any) -> None:
        epoch = self._epochs.get(iterator)
        if epoch is None:
            return
        if not epoch.use.batches:
            epoch.first_batch = tensors.checksum_of_batch(batch, _VALUES_OF_BATCH)
            epoch.line = current_line()
        epoch.use.note_request(has_batch=batch is not None)
        epoch.optimizer = self._training.optimizer
        if batch is None or (len(epoch.indices) == _INDICES and epoch.use.is_training and epoch.optimizer):
            self._forget(iterator)
            history = self._histories.get(epoch.dataset)
            if history and history.current is epoch:
                self._compare_current(history)

    def at_the_end(self, models: Models) -> None:
        for history in self._histories.values():
            self._compare_current(history)
            if len(history.alike) >= _EPOCHS_AT_THE_END:
                first = history.alike[0]
                if first.use.is_training or first.use.is_trial_of_loader:
                    self._report_it(history)

    def _forget(self, iterator: Any) -> None:
        self._epochs.pop(iterator, None)
        if not self._epochs:
            self._ignore("after_indices", "after_batch")

    def _begin(self, iterator: Any) -> _Epoch | None:
        sampler = _shuffler(torch_internals.sampler_of(iterator))
        if sampler is None:
            return None
        dataset = id(torch_internals.dataset_of(iterator))
        if dataset not in self._histories and len(self._histories) == _MOST_DATASETS:
            del self._histories[next(iter(self._histories))]
        history = self._histories.setdefault(dataset, _History())
        self._compare_current(history)
        if history.has_varied:
            return None
        kind = type(sampler)
        fix = _SET_EPOCH if hasattr(kind, "set_epoch") else _FIX
        use = Use(self._training)
        history.current = _Epoch(dataset, weakref.ref(sampler), kind.__name__, kind is DistributedSampler, fix, use)
        return history.current

    def _compare_current(self, history: _History) -> None:
        """Call this once the epoch's first indices and its use are known, or when it has ended."""
        epoch = history.current
        history.current = None
        if epoch is None or not (epoch.use.is_training or epoch.use.is_trial_of_loader) or not _is_telling(epoch):
            return
        first = history.alike[0] if history.alike else None
        if first is None or first.use.is_training != epoch.use.is_training or not first.is_of_same_training(epoch):
            history.alike = [epoch]
        elif first.indices != epoch.indices:
            history.alike = []
            history.has_varied = True
        elif len(history.alike) < _EPOCHS:
            history.alike.append(epoch)
            if len(history.alike) == _EPOCHS and epoch.use.is_training:
                self._report_it(history)

    def _report_it(self, history: _History) -> None:
        second = history.alike[1]
        text = (
            f"{second.kind} began to repeat the order of its first epoch ({second.line}), so each epoch has "
            f"the same batches. {second.fix}"
        )
        self._report(second.use.first_step, text)


def _is_telling(epoch: _Epoch) -> bool:
    """Return whether the same indices in another epoch would show that the sampler has not shuffled again."""
    if epoch.is_torchs:
        return len(epoch.indices) > 2
    return len(set(epoch.indices)) >= _TOO_MANY_FOR_CHANCE and epoch.indices != sorted(epoch.indices)


def _as_numbers(indices: Any) -> list[int] | None:
    """A sampler may give anything that its dataset understands."""
    if isinstance(indices, numpy.ndarray) or (type(indices) is torch.Tensor and indices.is_cpu):
        indices = indices.tolist()
    numbers = indices[:_INDICES] if isinstance(indices, list) else [indices]
    if all(isinstance(each, int | numpy.integer) for each in numbers):
        return list(map(int, numbers))
    return None


def _shuffler(sampler: Any) -> Any:
    """Return the sampler that is meant to shuffle, or None. Batch samplers and frameworks wrap one in another."""
    for _ in range(4):
        attributes = getattr(sampler, "__dict__", {})
        if isinstance(attributes.get("shuffle"), bool):
            return sampler if attributes["shuffle"] else None
        code = getattr(getattr(type(sampler), "__iter__", None), "__code__", None)
        if code and not _SHUFFLING_CALLS.isdisjoint(code.co_names):
            return sampler
        sampler = attributes.get("batch_sampler", attributes.get("sampler"))
    return None
