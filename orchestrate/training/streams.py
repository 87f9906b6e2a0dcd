"""The loader of an iterable dataset. A resumed epoch is made again from the same seeds, and skipped through."""

import contextlib
import copy
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader

from orchestrate.job.patches import torch_hooks
from orchestrate.training import early_exits, group
from orchestrate.training.epochs import DatasetState, Loader
from orchestrate.util import randomness

_END = object()
_SAMPLED_ITEMS = 64


class IterableLoader(Loader):
    """The dataset yields this rank's part. In training, all ranks end when the first runs out."""

    def __init__(self, dataset: Any, train: bool, args: dict[str, Any]) -> None:
        super().__init__(dataset, train, args, one_seed=train)
        self._epoch_in_workers = torch.zeros((), dtype=torch.int64, device="cpu")
        self._changes_in_workers = torch.zeros((), dtype=torch.bool, device="cpu")
        self._has_lasting_workers = args["persistent_workers"] and train
        if self._has_lasting_workers:
            shared = self._epoch_in_workers.share_memory_(), self._changes_in_workers.share_memory_()
            args["worker_init_fn"] = _SeedEachEpoch(args.get("worker_init_fn"), *shared)
        self._loader = DataLoader(dataset, generator=self._generator, **args)
        self._seeds: dict[int, list[list[int]]] = {}  # The seeds of each rank's generators, for the latest epochs.
        self._first_batch: dict[int, int] = {}  # The first batch's checksum, for the same epochs.
        self._at_start: dict[int, dict[str, Any]] = {}  # What the dataset held as each of those began.
        self._served: list[list[int]] = []  # Each reading by the persistent workers: its epoch, and its batches.
        self._resumed: tuple[int, list[list[int]]] | None = None  # The epoch, and the readings before it.

    def _batches(self) -> Iterator[Any]:
        fetch, first = self._read_up_to_position()
        if self._position and self._first_batch.get(self.epoch, first) != first:
            # What comes out anew at each reading is drawn from a generator that nothing seeds.
            fetch, again = self._read_up_to_position()
            if again == first:
                early_exits.differs("the dataset has not repeated the interrupted epoch")
        while True:
            batch = fetch()
            has_batch = batch is not _END
            if self._train:
                has_batch = group.true_everywhere(has_batch)
            if not has_batch:
                return
            if self._position == 0:
                self._first_batch = _with_latest(self._first_batch, self.epoch, _checksum(batch))
            self._position += 1
            yield batch

    def _read_up_to_position(self) -> tuple[Callable[[], Any], int]:
        """Return the function that gets the next batch, and the checksum of the first."""
        is_resumed = self._resumed is not None and self._resumed[0] == self.epoch
        if self.epoch in self._at_start and (self._position or is_resumed):
            self._dataset_state.restore(self._at_start[self.epoch])
        else:
            self._at_start = _with_latest(self._at_start, self.epoch, self._dataset_state.save())
        if self._resumed and is_resumed and self._has_lasting_workers:
            self._serve_again(self._resumed[1])
        fetch = self._start(self.epoch, self._generators())
        first = _checksum(fetch()) if self._position else 0
        for _ in range(1, self._position):
            fetch()
        return fetch, first

    def _start(self, epoch: int, generators: contextlib.AbstractContextManager[None]) -> Callable[[], Any]:
        self._epoch_in_workers.fill_(epoch)
        self._seed_workers(0 if self._loader.persistent_workers else epoch)
        with generators:
            batches = iter(self._loader)
        reading = [epoch, 0]
        if self._has_lasting_workers:
            self._served.append(reading)

        def fetch() -> Any:
            reading[1] += 1
            with generators:
                return next(batches, _END)

        return fetch

    def _serve_again(self, readings: list[list[int]]) -> None:
        """A persistent worker keeps its copy of the dataset, and with it what that has counted or drawn so far."""
        self._loader._iterator = None
        self._served = []
        for epoch, count in readings:
            fetch = self._start(epoch, contextlib.nullcontext())
            for _ in range(count):
                fetch()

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
        dataset = self._at_start.get(self.epoch) if self._position else None
        earlier = self._served[:-1] if self._position else self._served
        if self._resumed and not self._served:
            earlier = self._resumed[1]
        # A worker can tell only at the start of its second reading that the first has changed nothing.
        may_change = bool(self._changes_in_workers) or len(self._served) < 2
        return super().state_dict() | {
            "seeds": self._seeds,
            "first_batch": self._first_batch,
            "contents": self._dataset_state.contents,
            "dataset": dataset or self._dataset_state.save(),
            "served": copy.deepcopy(earlier) if may_change else [],
        }

    def _load(self, state: dict[str, Any]) -> None:
        super()._load(state)
        self._seeds = state["seeds"]
        self._first_batch = {}
        self._at_start = {}
        self._served = []
        self._resumed = None
        if self._has_same_ranks(state):
            self._at_start = {self.epoch: state["dataset"]}
            self._resumed = self.epoch, state["served"]
            if state["contents"] == self._dataset_state.contents:  # Otherwise the program has drawn other data.
                self._first_batch = state["first_batch"]


class _SeedEachEpoch:
    """A `worker_init_fn`. Without it, the draws of a persistent worker would depend on all its earlier epochs."""

    def __init__(
        self, programs_own: Callable[[int], None] | None, epoch: torch.Tensor, has_changed: torch.Tensor
    ) -> None:
        self._programs_own = programs_own
        self._epoch = epoch
        self._has_changed = has_changed

    def __call__(self, worker: int) -> None:
        if self._programs_own:
            self._programs_own(worker)
        initial = randomness.get_state()
        fingerprints = randomness.fingerprints()

        info = torch.utils.data.get_worker_info()
        dataset = DatasetState(info and info.dataset)
        at_first = dataset.save()["nodes"]

        def seed() -> None:
            if not dataset.save()["nodes"].equal(at_first):
                self._has_changed.fill_(True)
            epoch = int(self._epoch)
            if epoch:
                randomness.seed_each([randomness.derive(each, epoch) for each in fingerprints])
            else:
                randomness.set_state(initial)

        torch_hooks.before_each_epoch_in_worker(seed)


def _with_latest(by_epoch: dict[int, Any], epoch: int, value: Any) -> dict[int, Any]:
    """Keep the epoch before as well, since this one may turn out to be a peek in the middle of it."""
    return {earlier: each for earlier, each in by_epoch.items() if earlier == epoch - 1} | {epoch: value}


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
