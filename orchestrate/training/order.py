"""The order of a loader's items in each pass, which is the same on every rank."""

import itertools
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from orchestrate import randomness
from orchestrate.training import group

_CHUNK = 1 << 16  # of a sampler without a length, which may be endless


class Order:
    def __init__(self, dataset: Any, sampler: Any, shuffle: bool) -> None:
        self._dataset, self._sampler, self._shuffle = dataset, sampler, shuffle
        self._samplers: list[Any] = [sampler, getattr(sampler, "sampler", None)]  # a batch sampler has one inside
        self._is_sharded = any(map(_is_distributed, self._samplers))
        self._draws = 0
        self.drawn: list[Any] | None = None  # by the user's sampler for this pass, or taken from a checkpoint

    def __len__(self) -> int:
        return len(self._dataset if self._sampler is None else self._sampler)

    def shard(self) -> tuple[int, int]:
        """Which part of the order is this rank's, and of how many."""
        return (0, 1) if self._is_sharded else group.position()

    def to_save(self) -> list[Any] | None:
        """This pass's order, unless the seed gives it again."""
        return None if self._is_sharded or _is_stateless(self._sampler) else self.drawn

    def of_pass(self, seed: int | None, epoch: int) -> Iterator[Any]:
        if self._sampler is None:
            generator = torch.Generator().manual_seed(randomness.derive(seed, epoch))
            count = len(self._dataset)
            yield from (
                torch.randperm(count, generator=generator, device="cpu").tolist() if self._shuffle else range(count)
            )
            return
        shared = self.shard()[1] > 1
        draws = not shared or group.position()[0] == 0
        if not isinstance(self._sampler, Sized):
            chunks = self._chunks(seed, epoch, _CHUNK)
            while chunk := group.from_rank_zero(next(chunks) if draws else []) if shared else next(chunks):
                yield from chunk
            return
        order = self._whole(seed, epoch) if draws else []
        if self.drawn is None:
            self.drawn = group.from_rank_zero(order) if shared else order
        yield from self.drawn

    def _whole(self, seed: int | None, epoch: int) -> list[Any]:
        """After a resume, a sampler with a generator of its own first catches up."""
        for missed in () if _is_stateless(self._sampler) else range(self._draws, epoch):
            next(self._chunks(seed, missed, None))
        self._draws = epoch + 1
        return next(self._chunks(seed, epoch, None))

    def _chunks(self, seed: int | None, epoch: int, size: int | None) -> Iterator[list[Any]]:
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        items = None
        for index in itertools.count():
            with randomness.seeded(randomness.derive(seed, epoch, "draw", index)):
                items = items or iter(self._sampler)
                chunk = [_plain(item) for item in itertools.islice(items, size)]
            yield chunk


def _is_distributed(sampler: Any) -> bool:
    return isinstance(sampler, DistributedSampler) or (hasattr(sampler, "num_replicas") and hasattr(sampler, "rank"))


def _is_stateless(sampler: Any) -> bool:
    """One of torch's own that draws from the global generator, which we seed."""
    if type(sampler) is torch.utils.data.BatchSampler:
        return _is_stateless(sampler.sampler)
    return type(sampler).__module__.startswith("torch.utils.data") and getattr(sampler, "generator", None) is None


def _plain(index: Any) -> Any:
    """numpy's and torch's integers and arrays as Python's, which a checkpoint can hold."""
    if type(index) is list:
        return [_plain(item) for item in index]
    return index.tolist() if hasattr(index, "tolist") else index
