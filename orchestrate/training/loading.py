"""`orchestrate.loader`: this rank's shard of any dataset under any sampler, resumable in mid-epoch."""

import math
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from orchestrate.training import group, order
from orchestrate.training.epochs import Loader
from orchestrate.training.order import Order, is_stateless
from orchestrate.training.streams import IterableLoader
from orchestrate.util import environment, randomness

_END = object()


def loader(
    dataset: Any, batch_size: int | None = None, sampler: Any = None, train: bool = True, **dataloader_args: Any
) -> Loader:
    """Return a DataLoader for this rank's part of the data, which can resume in mid-epoch.

    `batch_size` is this rank's. Any sampler is divided among the ranks, and the default is a shuffle. With
    `train=False` each item is seen exactly once. Every rank must make the same loaders, and run the same epochs.
    """
    iterable = isinstance(dataset, IterableDataset)
    batch_sampler = dataloader_args.pop("batch_sampler", None)
    if isinstance(sampler, torch.utils.data.BatchSampler):
        batch_sampler = sampler
        sampler = None
    if batch_sampler is None and not iterable and not (isinstance(batch_size, int) and batch_size > 0):
        raise ValueError(f"batch_size is {batch_size!r}. Give a positive number, or a batch_sampler.")
    if (sampler is not None) + (batch_sampler is not None) + iterable > 1:
        raise ValueError("give only one of a sampler, a batch_sampler and an iterable dataset")
    # Workers each run an iterable dataset whole, unless it divides itself among them.
    workers = dataloader_args.get("num_workers", 0 if iterable else "auto")
    if workers == "auto":
        workers = environment.auto_workers()
    dataloader_args["num_workers"] = workers
    dataloader_args.setdefault("persistent_workers", workers > 0)
    dataloader_args.setdefault("pin_memory", torch.cuda.is_available())
    if iterable:
        return IterableLoader(dataset, train, dict(dataloader_args, batch_size=batch_size))
    if batch_sampler is not None:
        return _MapLoader(dataset, train, dataloader_args, batch_sampler, None)
    return _MapLoader(dataset, train, dataloader_args, sampler, batch_size)


class _MapLoader(Loader):
    def __init__(self, dataset: Any, train: bool, args: dict[str, Any], sampler: Any, batch_size: int | None) -> None:
        """Without a `batch_size`, the sampler yields whole batches."""
        shuffle = args.pop("shuffle", train)
        # Any other sampler comes to its state by going through the earlier epochs again.
        plain = sampler if is_stateless(sampler) else None
        super().__init__(dataset, train, args, one_seed=train or (shuffle and sampler is None), sampler=plain)
        self._order = Order(dataset, sampler, shuffle, yields_batches=batch_size is None)
        self._knows_length = sampler is None or hasattr(plain, "__len__")  # Another sampler's may draw to find out.
        self._epoch_length = 0  # In items.
        self._batch_size = batch_size
        self._drop_last = args.pop("drop_last", False)
        self._sizes: deque[int] = deque()  # Items in each step that the DataLoader has fetched ahead.
        self._loader = DataLoader(dataset, batch_sampler=_Plan(self), generator=self._generator, **args)

    def __len__(self) -> int:
        size = self._batch_size or 1
        return order.count_steps(len(self._order), size, *self._order.shard(), self._train, self._drop_last)

    def _batch_seed(self, position: int) -> int:
        return randomness.derive(self._seed, self.epoch if self._train else 0, position, group.position()[0])

    def _batches(self) -> Iterator[Any]:
        self._seed_workers(self.epoch)
        self._epoch_length = len(self._order) if self._knows_length else 0
        batches = iter(self._loader)
        while True:
            if self._loader.num_workers:
                batch = next(batches, _END)
            else:
                with randomness.seeded(self._batch_seed(self._position)):
                    batch = next(batches, _END)
            if batch is _END:
                return
            self._position += self._sizes.popleft()
            yield batch

    def _plan(self) -> Iterator[list[Any]]:
        rank, world_size = self._order.shard()
        position = self._position
        self._sizes.clear()
        items = self._order.of_epoch(self._seed, self.epoch, position)
        for step in order.steps(items, self._batch_size or 1, world_size, self._train, self._drop_last):
            mine = step[rank::world_size]
            if mine:
                self._sizes.append(len(step))
                yield _SeededBatch(mine if self._batch_size else mine[0], self._batch_seed(position))
            position += len(step)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._order.state(self.epoch) | {"dataset": self._dataset_state.save()}

    def _load(self, state: dict[str, Any]) -> None:
        super()._load(state)
        self._order.restore(self.epoch, state)
        if self._has_same_ranks(state):
            self._dataset_state.restore(state["dataset"])
            self._batches_taken = self._batches_so_far()

    def _share_of_epoch(self) -> float:
        return self._position / self._epoch_length if self._epoch_length else 0

    def _batches_so_far(self) -> int | None:
        """The count can be worked out only if all epochs are whole, and equally long."""
        if not self._knows_length or self._runs_to_the_end is False:
            return None
        items_per_step = (self._batch_size or 1) * self._order.shard()[1]
        return self.epoch * len(self) + math.ceil(self._position / items_per_step)


class _Plan:
    """The DataLoader's batch sampler. A strong reference would keep the workers of a dropped loader alive."""

    def __init__(self, loader: _MapLoader) -> None:
        self._loader = weakref.proxy(loader)

    def __iter__(self) -> Iterator[list[Any]]:
        return _MapLoader._plan(self._loader)


class _SeededBatch(list[Any]):
    """Seeds a worker as it arrives there. So augmentation depends on the batch, not on the worker's past."""

    def __init__(self, indices: list[Any], seed: int) -> None:
        super().__init__(indices)
        self._seed = seed

    def __reduce__(self) -> Any:
        return _seed_this_worker, (list(self), self._seed)


def _seed_this_worker(indices: list[Any], seed: int) -> list[Any]:
    randomness.seed(seed)
    return indices
