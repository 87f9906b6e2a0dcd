"""The data of a Lightning fit, as `DataPlace` needs it. Lightning's fetcher makes iterators and takes batches."""

import contextlib
import copy
import sys
from collections.abc import Callable
from typing import Any

from orchestrate.integrations import common
from orchestrate.integrations.resume import traits
from orchestrate.integrations.resume.data_place import DataPlace, Record
from orchestrate.integrations.resume.loaders import stateful
from orchestrate.runs import upgrade
from orchestrate.training import epochs
from orchestrate.training.objects.walk import Rules
from orchestrate.util import patching, randomness


class Batches:
    def __init__(self, trainer: Any, team: common.Team, rules: Rules) -> None:
        self._trainer = trainer
        self.place = DataPlace(self, team, rules)
        self.is_recording = False  # A search for a learning rate or a batch size uses the same fetcher.
        self._is_held = False  # Lightning may set its loaders up, but must not start them.
        self._random_at_making: list[bytes] = []

    def owns(self, fetcher: Any) -> bool:
        return fetcher is self._fetcher

    def start(self, fetcher: Any, proceed: Callable[[], Any]) -> Any:
        """Stand in for the fetcher's `__iter__`."""
        if self._is_held:  # The combined loader has a length only through its iterator.
            modes = sys.modules[type(self._combined).__iter__.__module__]._SUPPORTED_MODES
            self._combined._iterator = modes[self._combined._mode]["iterator"](self.loaders(), self._combined.limits)
            fetcher.reset()
            return fetcher
        if not self.is_recording:
            return proceed()
        self.place.begin_epoch(self._trainer.current_epoch)
        try:
            proceed()
        finally:
            self.place.pause()
        if not self._keeps_its_own_place():
            self.place.note_loader_states(copy.deepcopy(self._combined._state_dicts()))
        return fetcher

    def fetch(self, fetcher: Any, proceed: Callable[[], Any]) -> Any:
        """Stand in for the fetcher's `__next__`."""
        if self._is_held:
            raise StopIteration
        if self.is_recording:
            return self.place.fetch(proceed)
        return proceed()

    def loaders(self) -> list[Any]:
        return getattr(self._combined, "flattened", [])

    def validation_loaders(self) -> list[Any]:
        return getattr(self._trainer.fit_loop.epoch_loop.val_loop._combined_loader, "flattened", [])

    def begin(self, epoch: int) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(patching.patched(self, "is_recording", False))
            if hasattr(self._fetcher, "prefetch_batches"):
                stack.enter_context(patching.patched(self._fetcher, "prefetch_batches", 0))
            iter(self._fetcher)

    def next(self) -> Any:
        return next(self._fetcher.iterator)

    def close(self) -> None:
        self._combined._iterator.reset()

    def note_making(self) -> None:
        """The program's `train_dataloader` may draw which rows it takes."""
        loop = self._trainer.fit_loop
        if loop._combined_loader is None or loop._should_reload_train_dl:
            self._random_at_making = randomness.cpu_states()

    def set_up(self, saved: dict[str, Any] | None = None) -> None:
        """Have Lightning make the loaders, as it did for a `saved` fit, and leave them unstarted."""
        loop = self._trainer.fit_loop
        saved = saved or {}
        randomness.set_cpu_states(saved.get("random_at_making") or [None] * 3)
        with (
            patching.patched(self, "_is_held", True),
            patching.patched(
                loop.epoch_progress.current, "processed", saved.get("made_in", self._trainer.current_epoch)
            ),
        ):
            loop.setup_data()

    def start_afresh(self) -> None:
        """Call it after `set_up`, if the fit does not resume after all."""
        if self._fetcher is not None:
            iter(self._fetcher)

    def sizes(self) -> list[Any]:
        datasets = [traits.length(getattr(loader, "dataset", None)) for loader in self.loaders()]
        batch_sizes = [getattr(loader, "batch_size", 0) for loader in self.loaders()]
        return [self._trainer.num_training_batches, datasets, batch_sizes]

    def state(self, is_in_epoch: bool) -> dict[str, Any]:
        states = []
        for loader, iterator in zip(self.loaders(), self._combined._iterator.iterators, strict=False):
            if isinstance(loader, epochs.Loader):
                # Lightning leaves an epoch only as it begins the next, and the state must show that it has ended.
                states.append(loader.state_for_framework(None if is_in_epoch else iterator.close))
            elif stateful([loader]):
                states.append(loader.state_dict())
        return {
            "loaders": states,
            "made_in": self._trainer.fit_loop._last_train_dl_reload_epoch,
            "random_at_making": self._random_at_making,
            "fetcher": {"fetched": self._fetcher.fetched, "done": self._fetcher.done},
            "ahead": list(getattr(self._fetcher, "batches", [])),
            "validators": [getattr(each, "_iterator", None) is not None for each in self.validation_loaders()],
        }

    def resume(
        self,
        state: dict[str, Any],
        record: Record | None,
        is_in_epoch: bool,
        is_same_code: bool,
        restore_datasets: Callable[[], object],
    ) -> list[str]:
        """Return what differs. Only an earlier release's resume point has no `record`."""
        self._trainer.fit_loop._last_train_dl_reload_epoch = state["made_in"]
        self._start_validators(state.get("validators", []))
        if record is None:
            upgrade.restore_lightning_data(self._trainer.fit_loop, state, is_in_epoch)
            return []
        differing: list[str] = []
        if self._keeps_its_own_place():
            restore_datasets()
            self.place.adopt(record)
            self._combined._load_state_dicts(state["loaders"])
            self.begin(self._trainer.current_epoch)
        else:
            differing = self.place.resume(record, is_in_epoch, is_same_code, restore_datasets)
            if not is_in_epoch:
                self._combined._load_state_dicts(state["loaders"])
        if is_in_epoch:
            vars(self._fetcher).update(state["fetcher"])
            if state["ahead"]:
                self._fetcher.batches = state["ahead"]
        return differing

    def _start_validators(self, were_started: list[bool]) -> None:
        """Starting persistent workers draws a number, which later validations do not."""
        validation = self._trainer.fit_loop.epoch_loop.val_loop
        if were_started and validation._combined_loader is None:
            self._trainer.validating = True
            validation.setup_data()
            self._trainer.training = True
        for loader, was_started in zip(self.validation_loaders(), were_started, strict=False):
            if was_started and getattr(loader, "persistent_workers", False):
                iter(loader)

    def _keeps_its_own_place(self) -> bool:
        """Of loaders without a length, the states would not say which have run out."""
        loaders = self.loaders()
        has_length = len(loaders) == 1 or all(traits.length(each) is not None for each in loaders)
        return has_length and len(stateful(loaders)) == len(loaders)

    @property
    def _fetcher(self) -> Any:
        return self._trainer.fit_loop._data_fetcher

    @property
    def _combined(self) -> Any:
        return self._trainer.fit_loop._combined_loader
