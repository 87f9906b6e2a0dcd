"""The order of a loader's items in each epoch, which is the same on every rank, and how the ranks share it.

A step takes the next `batch_size * world_size` items, and rank r every r-th of them. So one global batch size gives the
same steps at any world size, and a count of items says where an epoch stands.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DistributedSampler

from orchestrate.training import group
from orchestrate.util import randomness

T = TypeVar("T")
# Any sampler may be endless, so each is drawn in chunks. One with a believable length is drawn whole in the first.
_CHUNK_OF_INDICES = 1 << 16
_CHUNK_OF_BATCHES = 1 << 10
_LONGEST_BELIEVED = {False: 2**31 - 2, True: 10**7}  # By whether the sampler yields batches.


class Order:
    def __init__(self, dataset: Any, sampler: Any, shuffle: bool, yields_batches: bool) -> None:
        self._dataset = dataset
        self._sampler = sampler
        self._shuffle = shuffle
        self._yields_batches = yields_batches
        self._samplers: list[Any] = [sampler, getattr(sampler, "sampler", None)]  # A batch sampler has one inside.
        self._is_sharded = any(map(_is_distributed, self._samplers))
        savable = [each for each in self._samplers if hasattr(each, "load_state_dict")]
        self._initial_states = [(each, copy.deepcopy(each.state_dict())) for each in savable]
        self._draws: dict[int, _Draw] = {}  # The orders of the latest two epochs.
        self._next_epoch = 0  # The sampler has gone through all epochs before this one.
        self._long_epochs: dict[int, int] = {}  # The chunks of each epoch that took more than one.
        self._saved_first_chunk: dict[int, list[Any]] = {}

    def __len__(self) -> int:
        return len(self._dataset if self._sampler is None else self._sampler)

    def shard(self) -> tuple[int, int]:
        """Return which part of the order is this rank's, and of how many."""
        return (0, 1) if self._is_sharded else group.position()

    def state(self, epoch: int) -> dict[str, Any]:
        """Save the beginning of this epoch's order too, unless the seed gives it again."""
        order = self._draws[epoch].chunks[0] if epoch in self._draws else self._saved_first_chunk.get(epoch)
        is_repeatable = self._is_sharded or is_stateless(self._sampler)
        return {"order": None if is_repeatable else order, "long_passes": dict(self._long_epochs)}

    def restore(self, epoch: int, state: dict[str, Any]) -> None:
        self._draws = {}
        self._long_epochs = dict(state["long_passes"])
        self._saved_first_chunk = {} if state["order"] is None else {epoch: state["order"]}

    def of_epoch(self, seed: int | None, epoch: int, position: int) -> Iterator[Any]:
        """Yield the items of an epoch, from that position on."""
        if self._sampler is None:
            generator = torch.Generator().manual_seed(randomness.derive(seed, epoch))
            count = len(self._dataset)
            order = torch.randperm(count, generator=generator, device="cpu").tolist() if self._shuffle else range(count)
            yield from itertools.islice(order, position, None)
            return
        if epoch not in self._draws:
            self._draws = {e: draw for e, draw in self._draws.items() if e == epoch - 1}
            self._draws[epoch] = _Draw(self._shared_chunks(seed, epoch))
        yield from self._draws[epoch].items(position)

    def _shared_chunks(self, seed: int | None, epoch: int) -> Iterator[list[Any]]:
        """Rank 0 draws for all, unless the sampler shards itself."""
        is_shared = self.shard()[1] > 1
        chunks: Iterator[list[Any]] = iter(())
        if not is_shared or group.position()[0] == 0:
            self._catch_up(seed, epoch)
            chunks = self._chunks(seed, epoch)
        for index in itertools.count():
            chunk = next(chunks, [])
            if index == 0 and epoch in self._saved_first_chunk:
                chunk = self._saved_first_chunk.pop(epoch)
            elif is_shared:
                chunk = group.from_rank_zero(chunk)
            if not chunk:
                return
            if index:
                self._long_epochs[epoch] = index + 1
            yield chunk

    def _catch_up(self, seed: int | None, epoch: int) -> None:
        """After a resume, a sampler with a state of its own goes through the epochs that it has missed."""
        if self._next_epoch == 0 and (epoch or self._saved_first_chunk):
            for sampler, state in self._initial_states:  # If it was restored as a part, it would advance twice.
                sampler.load_state_dict(copy.deepcopy(state))
        if not is_stateless(self._sampler):
            for missed in range(self._next_epoch, epoch):
                for _ in itertools.islice(self._chunks(seed, missed), self._long_epochs.get(missed, 1)):
                    pass
        self._next_epoch = epoch + 1

    def _chunks(self, seed: int | None, epoch: int) -> Iterator[list[Any]]:
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        size = self._chunk_size()
        items = None
        for index in itertools.count():
            with randomness.seeded(randomness.derive(seed, epoch, "draw", index)):
                items = items or iter(self._sampler)
                chunk = [_plain(item) for item in itertools.islice(items, size)]
            yield chunk
            if len(chunk) < size:
                return

    def _chunk_size(self) -> int:
        usual = _CHUNK_OF_BATCHES if self._yields_batches else _CHUNK_OF_INDICES
        try:
            length = len(self._sampler)
        except (TypeError, NotImplementedError, OverflowError):  # A BatchSampler asks the sampler inside it.
            return usual
        if length <= _LONGEST_BELIEVED[self._yields_batches]:
            return max(usual, length + 1)
        return usual


class _Draw:
    """One epoch's order. It keeps enough to be read again from where the loader stands, as after a peek."""

    def __init__(self, source: Iterator[list[Any]]) -> None:
        self._source = source
        self.chunks = {0: next(source, [])}  # By the position at which each begins.
        self._end = len(self.chunks[0])

    def items(self, position: int) -> Iterator[Any]:
        while True:
            while position >= self._end:
                chunk = next(self._source, [])
                if not chunk:
                    return
                self.chunks = {start: self.chunks[start] for start in (0, max(self.chunks))} | {self._end: chunk}
                self._end += len(chunk)
            start = max(start for start in self.chunks if start <= position)
            rest = self.chunks[start][position - start :]
            position += len(rest)
            yield from rest


def _is_distributed(sampler: Any) -> bool:
    return isinstance(sampler, DistributedSampler) or (hasattr(sampler, "num_replicas") and hasattr(sampler, "rank"))


def is_stateless(sampler: Any) -> bool:
    """Return whether it is one of torch's own that draws from the global generator, which we seed."""
    if type(sampler) is torch.utils.data.BatchSampler:
        return is_stateless(sampler.sampler)
    return type(sampler).__module__.startswith("torch.utils.data") and getattr(sampler, "generator", None) is None


def _plain(index: Any) -> Any:
    """numpy's and torch's integers and arrays as Python's, which a checkpoint can hold."""
    if type(index) is list:
        return [_plain(item) for item in index]
    return index.tolist() if hasattr(index, "tolist") else index


def steps(order: Iterable[T], batch_size: int, world_size: int, even: bool, drop_last: bool) -> Iterator[list[T]]:
    """Yield the items of each step, for all ranks together. With `even`, no rank is ever left without one."""
    items = iter(order)
    size = batch_size * world_size
    step = list(itertools.islice(items, size))
    while step:
        following = list(itertools.islice(items, size))
        short = world_size - len(following)
        if even and following and short > 0 and batch_size > 1 and not drop_last:
            step, following = step[:-short], step[-short:] + following
        elif drop_last and len(step) < size:
            return
        if len(step) >= world_size or not even:
            yield step
        step = following


def count_steps(items: int, batch_size: int, rank: int, world_size: int, even: bool, drop_last: bool) -> int:
    """Return how many of those steps have something for this rank."""
    full, rest = divmod(items, batch_size * world_size)
    if drop_last or rest == 0:
        return full
    if even:  # A short last step borrows items from the one before it, or is dropped.
        return full + (rest >= world_size or (full > 0 and batch_size > 1))
    return full + (rest > rank)
