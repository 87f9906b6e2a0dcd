"""The data of the Trainer's `train`, as `DataPlace` needs it, and the place in its epochs."""

from collections.abc import Callable, Iterator
from typing import Any

from orchestrate.integrations import common
from orchestrate.integrations.resume.data_place import DataPlace
from orchestrate.integrations.resume.loaders import inner
from orchestrate.training.objects.walk import Rules
from orchestrate.util import randomness


class Batches:
    def __init__(self, trainer: Any, team: common.Team, rules: Rules, make: Callable[[], Any] | None = None) -> None:
        """`make` gives it a loader of its own, for a peek at the data before the Trainer has made one."""
        self._make = make
        self._trainer = trainer
        self.place = DataPlace(self, team, rules)
        self.loader: Any = None
        self._iterator: Iterator[Any] | None = None  # Ours, in the epoch that was resumed.
        self._latest: Iterator[Any] | None = None
        self.saved_ahead: list[Any] = []

    def loaders(self) -> list[Any]:
        if self.loader is None and self._make:
            random = randomness.cpu_states()
            self.loader = self._make()
            randomness.set_cpu_states(random)
        return [] if self.loader is None else [self.loader]

    def begin(self, epoch: int) -> None:
        self.set_epoch(epoch)
        self._iterator = iter(self.loader)

    def set_epoch(self, epoch: int) -> None:
        """Do what the Trainer does at the start of an epoch."""
        if hasattr(self.loader, "set_epoch"):
            self.loader.set_epoch(epoch)
        sampler = getattr(getattr(self.loader, "batch_sampler", None), "batch_sampler", None)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]

    def next(self) -> Any:
        assert self._iterator
        return next(self._iterator)

    def close(self) -> None:
        self._iterator = self._latest = None

    def recorded(self, trainers_iterator: Iterator[Any]) -> Iterator[Any]:
        iterator = self._latest = self._iterator or trainers_iterator
        self.place.pause()
        while True:
            try:
                batch = self.place.fetch(iterator.__next__)
            except StopIteration:
                return
            yield self.saved_ahead.pop() if self.saved_ahead else batch

    def ahead(self) -> list[Any]:
        """Return the batch that Accelerate has loaded ahead. An evaluation may since have moved its collator on."""
        frame = getattr(self._latest, "gi_frame", None)
        if frame and type(self.loader).__name__ == "DataLoaderShard" and not self.loader.end_of_dataloader:
            return [frame.f_locals["next_batch"]]
        return []

    def started_validators(self) -> list[str]:
        """The Trainer keeps the evaluation's loaders if their workers persist."""
        loaders = getattr(self._trainer, "_eval_dataloaders", {})
        return [name for name, loader in loaders.items() if inner(loader)._iterator is not None]

    def start_validators(self, names: list[str]) -> None:
        """Starting persistent workers draws a number, which later evaluations do not."""
        for name in names:
            iter(inner(self._trainer.get_eval_dataloader(None if name == "eval" else name)))
