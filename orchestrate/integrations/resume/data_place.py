"""Brings a training's loaders back to the batch at which it was interrupted, and checks that they are there.

A DataLoader cannot be told where to start. So each epoch is recorded as it runs: the state of the samplers and streams
at its start, and that of the global generators before each batch that draws from them. A resume starts the epoch again
from those, and reads past the batches that were taken.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from orchestrate.integrations import common
from orchestrate.integrations.resume import stored
from orchestrate.integrations.resume.loaders import can_skip, end_workers, has_workers, is_stream, roots_of, stateful
from orchestrate.job import rank_state
from orchestrate.training import fingerprints
from orchestrate.training.fingerprints import Fingerprint
from orchestrate.training.objects import nodes
from orchestrate.training.objects.tracker import Saved, Tracker
from orchestrate.training.objects.walk import Root, Rules, Walk
from orchestrate.util import patching, randomness

PLACE = "the place in the data"
# Past this, a map-style loader skips the batches without loading them, and its workers draw other random numbers.
_LONGEST_READING_S = 120
_MOST_DRAWS = 5000  # Each takes up to 11 kB. Later batches are read past with other random numbers.
_MOST_EARLIER_EPOCHS = 200
_watching: list["DataPlace"] = []  # The indices that a DataLoader draws now are this training's.


class Source(Protocol):
    """A framework's training data."""

    def loaders(self) -> list[Any]: ...

    def begin(self, epoch: int) -> None:
        """Make the iterator of that epoch, and take no batch."""

    def next(self) -> Any: ...

    def close(self) -> None:
        """Drop the iterator."""


@stored.record
@dataclass
class Epoch:
    number: int
    random: list[bytes]  # The global generators, before the iterator was made.
    objects: Saved | None = None  # The samplers and the streams, at that moment.
    objects_at_first_batch: Saved | None = None
    loaders: list[Any] = field(default_factory=list)  # The states of those that have one.
    draws: dict[int, list[bytes | None]] = field(default_factory=dict)  # By the number of the batch.
    taken: int = 0
    indices: str = ""  # A checksum of all that the samplers have given.
    first_indices: str = ""
    batches: dict[int, Fingerprint] = field(default_factory=dict)  # Batches 0, 1, 2, 4, 8 and so on.


@stored.record
@dataclass
class Record:
    first: Epoch | None = None  # The training's first epoch.
    current: Epoch | None = None
    earlier: list[Epoch] = field(default_factory=list)  # Epochs that the same persistent workers have served.
    contents: str = ""  # A checksum of the datasets' tensors, long lists and indices.
    description: str = ""  # A checksum of all that the datasets hold, their paths too.


@functools.cache
def install() -> None:
    patching.wrap_all([(_BaseDataLoaderIter, "_next_index", _next_index)])


def _next_index(original: Any, iterator: Any) -> Any:
    indices = original(iterator)
    if _watching and not isinstance(iterator._dataset, IterableDataset):
        _watching[-1].note_indices(iterator, indices)
    return indices


class DataPlace:
    def __init__(self, source: Source, team: common.Team, rules: Rules) -> None:
        self.record = Record()
        self._source = source
        self._team = team
        self._rules = rules
        self._known: list[Any] = []  # The two attributes below are of these loaders.
        self._generators: dict[str, Root] = {}  # Random generators within map-style datasets.
        self._tracker = Tracker(dict)
        self._is_same_code = True
        # While an epoch is read again: the iterator behind each draw of indices.
        self._drawing: list[Any] | None = None

    def begin_epoch(self, number: int) -> None:
        """Call it just before the framework makes the epoch's iterator, and `pause` once it has."""
        self._refresh_loaders()
        record = self.record
        has_room = self._has_stream() or len(record.earlier) < _MOST_EARLIER_EPOCHS
        if record.current and self._has_persistent_workers() and has_room:
            record.earlier.append(record.current)
        record.current = Epoch(number, randomness.cpu_states(), self._tracker.save().copied())
        if record.first is None or record.first.taken == 0:
            record.first = record.current
        _watching[:] = [self]

    def note_loader_states(self, states: list[Any]) -> None:
        if self.record.current:
            self.record.current.loaders = states

    def note_first_batch(self) -> None:
        """The program's hooks have run since the iterator was made, and may have changed a sampler."""
        if self.record.current and self.record.current.taken == 0:
            self.record.current.objects_at_first_batch = self._tracker.save().copied()

    def pause(self) -> None:
        _watching.clear()

    def note_indices(self, iterator: Any, indices: Any) -> None:
        epoch = self.record.current
        if epoch:
            token = ascii(fingerprints.of(indices) if not _is_flat(indices) else indices)
            epoch.indices = fingerprints.of_bytes(f"{epoch.indices}{token}".encode())
            epoch.first_indices = epoch.first_indices or epoch.indices
        if self._drawing is not None:
            self._drawing.append(iterator)

    def fetch(self, take: Callable[[], Any]) -> Any:
        """Return the next batch, which `take` gets from the framework's iterator."""
        epoch = self.record.current
        if epoch is None:
            return take()
        number = epoch.taken
        loaders = self._known
        only_workers_draw = number > 0 and len(loaders) == 1 and has_workers(loaders[0])
        before = None if only_workers_draw or len(epoch.draws) >= _MOST_DRAWS else randomness.cpu_states()
        _watching[:] = [self]
        try:
            batch = take()
        finally:
            _watching.clear()
        epoch.taken += 1
        if before:
            after = randomness.cpu_states()
            if before != after:
                epoch.draws[number] = [old if old != new else None for old, new in zip(before, after, strict=True)]
        is_sampled = number & (number - 1) == 0  # Zero, or a power of two.
        if is_sampled and (self._has_stream() or (number == 0 and epoch is self.record.first)):
            epoch.batches[number] = _of_batch(batch)
        return batch

    def describe(self) -> tuple[str, str]:
        """Return the `contents` and the `description` of the data, before a batch has been taken."""
        self._refresh_loaders()
        return self.record.contents, self.record.description

    def has_first_batch(self, saved: Record) -> bool:
        """Return whether, with the same random numbers, this data gives the first batch that was recorded."""
        first = saved.first
        if not all(self._team.gather(bool(first and 0 in first.batches and self._can_start_twice()))):
            return False
        assert first
        own = self.record
        with self._undone():
            found = self._first_batch(first)
        if any(self._team.gather(found != first.batches[0])):  # An augmentation may draw from an unseeded generator.
            with self._undone():
                found = fingerprints.lasting(found, lambda: self._first_batch(first))
        self.record = own
        return all(self._team.gather(_has_tensor(found) and not fingerprints.differences(found, first.batches[0])))

    def _first_batch(self, first: Epoch) -> Fingerprint:
        self.record = Record()
        if first.objects:
            self._tracker.restore_generators(first.objects)
        self._begin(first, restores_objects=False)
        randomness.set_cpu_states(first.draws.get(0, [None] * 3))
        try:
            return _of_batch(self._source.next())
        except StopIteration:
            return {}

    def resume(
        self, saved: Record, is_in_epoch: bool, is_same_code: bool, restore_datasets: Callable[[], object]
    ) -> list[str]:
        """Read up to the place. Return what differs there."""
        self._refresh_loaders()
        self._is_same_code = is_same_code
        compares_batches = self._has_stream() and saved.contents == self.record.contents
        at_start = self._tracker.save(is_all_changed=True).copied()
        restore_datasets()
        self._tracker.restore(at_start)
        self._read_again(saved, is_in_epoch)
        found = self._marks(self.record.current, compares_batches)
        differs = is_in_epoch and saved.first is not None and found != self._marks(saved.current, compares_batches)
        has_begun_anew = _start_of(self.record.current) == _start_of(saved.first) != _start_of(saved.current)
        if any(self._team.gather(differs)):
            # What comes out anew at each reading is drawn from a generator that nothing seeds, unless the first
            # reading was the training's first epoch: then something out of our sight counts the epochs.
            self._tracker.restore(at_start)
            self._read_again(saved, is_in_epoch)
            differs = differs and (has_begun_anew or found == self._marks(self.record.current, compares_batches))
        current = saved.current
        if is_in_epoch and current and self.record.current:
            current = replace(self.record.current, draws=current.draws)
        self.record = Record(saved.first, current, saved.earlier, saved.contents, saved.description)
        self._drawing = None
        return [PLACE] if differs else []

    def adopt(self, saved: Record) -> None:
        """The loaders have taken up states of their own, so nothing is read again."""
        self._refresh_loaders()
        self.record = saved

    def _marks(self, epoch: Epoch | None, compares_batches: bool) -> Any:
        return epoch and (epoch.taken, epoch.indices, compares_batches and epoch.batches)

    def _read_again(self, saved: Record, is_in_epoch: bool) -> None:
        if saved.current is None:
            return
        end_workers(self._known)
        served = []
        if self._has_persistent_workers():  # Workers keep their generators and their dataset between epochs.
            served = saved.earlier if is_in_epoch else [*saved.earlier, saved.current]
        deadline = time.monotonic() + _LONGEST_READING_S
        for epoch in served:
            self._read(epoch, deadline)
            if not self._has_stream() and any(self._team.gather(time.monotonic() > deadline)):
                break
        if is_in_epoch:
            self._read(saved.current, deadline)

    def _read(self, saved: Epoch, deadline: float) -> None:
        self._begin(saved, restores_objects=True)
        epoch = self.record.current
        began = 0.0
        assert epoch
        if saved.objects_at_first_batch:
            self._tracker.restore(saved.objects_at_first_batch, self._is_same_code)
        with contextlib.suppress(StopIteration):
            while epoch.taken < saved.taken:
                randomness.set_cpu_states(saved.draws.get(epoch.taken, [None] * 3))
                self.fetch(self._source.next)
                rank_state.note_progress()
                now = time.monotonic()
                if epoch.taken == 1:
                    began = now
                expected_end = began + (now - began) * saved.taken / epoch.taken
                if self._needs_no_loading() or (now - began > 2 and expected_end > deadline):
                    self._skip(saved)
                if now - began > 10:
                    _say_once(f"reading past {saved.taken:,} batches, to resume where the epoch was interrupted")

    def _begin(self, saved: Epoch, restores_objects: bool) -> None:
        if saved.objects and restores_objects:
            self._tracker.restore(saved.objects, self._is_same_code)
        for loader, state in zip(stateful(self._known), saved.loaders, strict=False):
            loader.load_state_dict(state)
        randomness.set_cpu_states(saved.random)
        self.record.current = Epoch(saved.number, saved.random, saved.objects, saved.objects_at_first_batch)
        self.record.current.loaders = saved.loaders
        self._drawing = []
        _watching[:] = [self]
        try:
            self._source.begin(saved.number)
        finally:
            _watching.clear()

    def _skip(self, saved: Epoch) -> None:
        """Draw the indices of all but the last few batches, and load none. Those few flush what was fetched ahead."""
        epoch = self.record.current
        if not (epoch and self._drawing and len(self._known) == 1 and can_skip(self._known[0])):
            return
        ahead = len(self._drawing) - epoch.taken
        _watching[:] = [self]
        try:
            while epoch.taken < saved.taken - ahead - 1:
                randomness.set_cpu_states(saved.draws.get(epoch.taken, [None] * 3))
                self._drawing[0]._next_index()
                epoch.taken += 1
        finally:
            _watching.clear()

    def _needs_no_loading(self) -> bool:
        """Without workers or generators of its own, no later batch depends on the loading of an earlier one."""
        return not (self._generators or any(map(has_workers, self._known)))

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        random = randomness.cpu_states()
        objects = self._tracker.save(is_all_changed=True).copied()
        states = [loader.state_dict() for loader in stateful(self._known)]
        try:
            yield
        finally:
            self._drawing = None
            self._source.close()
            end_workers(self._known)
            for loader, state in zip(stateful(self._known), states, strict=True):
                loader.load_state_dict(state)
            self._tracker.restore(objects)
            randomness.set_cpu_states(random)

    def _can_start_twice(self) -> bool:
        self._refresh_loaders()
        if any(isinstance(loader, Iterator) for loader in self._known):
            return False
        return all(node.kind != nodes.ITERATOR for node in Walk(self._roots(), self._rules).nodes.values())

    def _refresh_loaders(self) -> None:
        loaders = self._source.loaders()
        if list(map(id, loaders)) == list(map(id, self._known)):
            return
        self._known = list(loaders)
        walk = Walk(roots_of("data", loaders), self._rules)
        self._generators = {
            f"generator of {path}": Root(walk.values[path], nodes.DATA)
            for path, node in walk.nodes.items()
            if node.kind == nodes.GENERATOR and not path.partition(".")[0].endswith(("sampler", "generator"))
        }
        self._tracker = Tracker(self._roots, replace(self._rules, is_outside=self._is_outside))
        self.record.current = None
        self.record.earlier = []
        if self.record.first is None:
            self.record.contents, self.record.description = _checksums(walk)

    def _roots(self) -> dict[str, Root]:
        return roots_of("data", self._known) | self._generators

    def _is_outside(self, value: Any) -> bool:
        """What else a map-style dataset holds does not move the place in it, and may be large."""
        is_mapped = any(value is getattr(loader, "dataset", None) and not is_stream(loader) for loader in self._known)
        return is_mapped or self._rules.is_outside(value)

    def _has_stream(self) -> bool:
        return any(map(is_stream, self._known))

    def _has_persistent_workers(self) -> bool:
        return any(getattr(loader, "persistent_workers", False) for loader in self._known)


def _start_of(epoch: Epoch | None) -> Any:
    return epoch and (epoch.first_indices or epoch.batches.get(0))


def _of_batch(batch: Any) -> Fingerprint:
    """Return the batch's values, less any path: each attempt may copy its data to a folder of its own."""
    found = Walk({"batch": Root(batch)}, Rules()).nodes
    kinds = (nodes.TENSOR, nodes.BULK, nodes.VALUE, nodes.TEXT)
    values = {path: node for path, node in found.items() if node.kind in kinds and path.startswith("batch")}
    return {
        path: node.token for path, node in values.items() if node.kind != nodes.TEXT or os.sep not in node.content[0]
    }


def _has_tensor(batch: Fingerprint) -> bool:
    """Without one, equal batches prove little."""
    return any(token.startswith(("torch.", "float", "int", "uint")) for token in batch.values())


def _is_flat(indices: Any) -> bool:
    return type(indices) is list and all(type(each) is int for each in indices[:1])


def _checksums(walk: Walk) -> tuple[str, str]:
    described = {path: node for path, node in walk.nodes.items() if node.kind != nodes.GENERATOR}
    contents = [
        node.token
        for path, node in described.items()
        if node.kind in (nodes.TENSOR, nodes.BULK, nodes.TABLE) or ".indices" in path
    ]
    everything = [node.token for path, node in described.items() if not path.startswith("variable ")]
    return fingerprints.of_bytes(ascii(contents).encode()), fingerprints.of_bytes(ascii(contents + everything).encode())


@functools.cache
def _say_once(text: str) -> None:
    print(text, file=sys.stderr)
