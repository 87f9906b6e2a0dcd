"""The loader of an iterable dataset. A resumed pass is made again from the same seeds, and skipped through."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader

from orchestrate.hooks import torch_hooks
from orchestrate.training import group
from orchestrate.training.passes import Loader
from orchestrate.util import randomness

_END = object()
_SAMPLED_ITEMS = 64


class IterableLoader(Loader):
    """The dataset yields this rank's part. In training, all ranks end when the first runs out."""

    def __init__(self, dataset: Any, train: bool, args: dict[str, Any]) -> None:
        super().__init__(dataset, train, args, one_seed=train)
        self._epoch_in_workers = torch.zeros((), dtype=torch.int64, device="cpu")
        if args["persistent_workers"] and train:
            args["worker_init_fn"] = _SeedEachPass(args.get("worker_init_fn"), self._epoch_in_workers.share_memory_())
        self._loader = DataLoader(dataset, generator=self._generator, **args)
        self._seeds: dict[int, list[list[int]]] = {}  # Those of each rank's generators, for the latest passes.
        self._first_batch: dict[int, int] = {}  # Its checksum, for the same passes.
        self._keeps_state = False

    def _batches(self) -> Iterator[Any]:
        self._epoch_in_workers.fill_(self.epoch)
        self._seed_workers(0 if self._loader.persistent_workers else self.epoch)
        generators, at_start = self._generators(), _attributes_checksum(self.dataset)
        with generators:
            batches = iter(self._loader)

        def fetch() -> Any:
            with generators:
                return next(batches, _END)

        for skipped in range(self._position):
            batch = fetch()
            if skipped == 0 and self._first_batch.get(self.epoch) not in (None, _checksum(batch)):
                self._warn("the dataset has not repeated the interrupted pass. Let it draw from the global generators")
        while True:
            batch = fetch()
            if self._position == 0 or batch is _END:
                self._keeps_state |= _attributes_checksum(self.dataset) != at_start
            if not (group.true_everywhere(batch is not _END) if self._train else batch is not _END):
                return
            if self._position == 0:
                self._first_batch = _with_latest(self._first_batch, self.epoch, _checksum(batch))
            self._position += 1
            yield batch

    def _generators(self) -> contextlib.AbstractContextManager[None]:
        """Keep the dataset's draws apart from the model's. Ranks that were seeded alike still shuffle alike."""
        if self._loader.num_workers or not self._train:
            return contextlib.nullcontext()
        rank, world_size = group.position()
        if not (self._position and len(self._seeds.get(self.epoch, ())) == world_size):
            own = [randomness.derive(each, self.epoch) for each in randomness.fingerprints()]
            self._seeds = _with_latest(self._seeds, self.epoch, group.from_all_ranks(own))
        return randomness.Private(self._seeds[self.epoch][rank])

    def state_dict(self) -> dict[str, Any]:
        own = {"seeds": self._seeds, "first_batch": self._first_batch, "keeps_state": self._keeps_state}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._seeds, self._first_batch = state.get("seeds", {}), state.get("first_batch", {})
        self._keeps_state = state.get("keeps_state", False)
        if self._keeps_state and self.epoch and not hasattr(self.dataset, "load_state_dict"):
            self._warn("a pass changes the dataset's attributes, and those start afresh. Shuffle a copy")


class _SeedEachPass:
    """A `worker_init_fn`. Without it, the draws of a persistent worker would depend on all its earlier passes."""

    def __init__(self, programs_own: Callable[[int], None] | None, epoch: torch.Tensor) -> None:
        self._programs_own, self._epoch = programs_own, epoch

    def __call__(self, worker: int) -> None:
        if self._programs_own:
            self._programs_own(worker)
        initial, fingerprints = randomness.get_state(), randomness.fingerprints()

        def seed() -> None:
            if epoch := int(self._epoch):
                randomness.seed_each([randomness.derive(each, epoch) for each in fingerprints])
            else:
                randomness.set_state(initial)

        torch_hooks.before_each_pass_in_worker(seed)


def _with_latest(by_epoch: dict[int, Any], epoch: int, value: Any) -> dict[int, Any]:
    """Keep the pass before as well, since this one may turn out to be a look in the middle of it."""
    return {earlier: each for earlier, each in by_epoch.items() if earlier == epoch - 1} | {epoch: value}


def _attributes_checksum(dataset: Any) -> int:
    return _checksum(getattr(dataset, "__dict__", {}))


def _checksum(value: Any, depth: int = 3) -> int:
    """Return a checksum of the beginning of each part of a value. Objects of other kinds count as equal."""
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
        value = torch.atleast_1d(value)[:_SAMPLED_ITEMS].flatten()[: _SAMPLED_ITEMS**2].tolist()
    elif isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
        value = value.flat[: _SAMPLED_ITEMS**2].tolist()
    elif isinstance(value, Mapping | list | tuple) and depth:
        items = value.values() if isinstance(value, Mapping) else value
        value = [_checksum(item, depth - 1) for item, _ in zip(items, range(_SAMPLED_ITEMS), strict=False)]
    elif not isinstance(value, int | float | str | bytes):
        return 0
    return zlib.crc32(ascii(value).encode())
