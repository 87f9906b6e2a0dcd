"""What every `orchestrate.loader` has in common: its count of epochs, its place in one, and its dataset's state."""

import copy
import dis
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils.data import IterableDataset

from orchestrate.job import step_counts
from orchestrate.job.rank import stop_signal
from orchestrate.runs import upgrade
from orchestrate.training import early_exits, group, metrics
from orchestrate.training.early_exits import EarlyExits
from orchestrate.training.objects import libraries, nodes
from orchestrate.training.objects.tracker import Saved, Tracker
from orchestrate.training.objects.walk import Root, Rules, attributes_of
from orchestrate.util import randomness

# An epoch that is left after one batch, as by `next(iter(loader))`, is only a peek and is undone. A program that does
# so more often than this in a row trains that way, and its epochs count.
_FREE_PEEKS = 2
_LOADS_A_NAME = ("LOAD_NAME", "LOAD_GLOBAL")


class DatasetState:
    """What a dataset keeps in itself, such as a generator or a counter."""

    def __init__(self, dataset: Any, **others: Any) -> None:
        """A dataset that can save its own state is left to do that, as one of the parts."""
        owners = {"dataset": dataset, **others}
        roots = {name: Root(each, nodes.DATA) for name, each in owners.items() if not _saves_itself(each)}
        self._caches: dict[int, list[str]] = {}
        rules = Rules() if isinstance(dataset, IterableDataset) else Rules(hidden=self._caches_of)
        self._tracker = Tracker(lambda: roots, rules, is_trusted=False)

    def _caches_of(self, owner: Any) -> list[str]:
        """The collections that a map-style dataset fills from nothing are caches and logs."""
        if id(owner) not in self._caches:
            collections = {name: each for name, each in attributes_of(owner).items() if type(each) in (list, dict, set)}
            self._caches[id(owner)] = [name for name, each in collections.items() if not each]
        return self._caches[id(owner)]

    @property
    def contents(self) -> str:
        return self._tracker.tensors_at_entry

    def save(self) -> dict[str, Any]:
        return self._tracker.save().copied().plain()

    def restore(self, state: dict[str, Any]) -> None:
        differing = self._tracker.restore(Saved.from_plain(state))
        if differing:
            early_exits.differs(f"{differing[0]} could not be restored")


def _saves_itself(owner: Any) -> bool:
    """A stream of `datasets` has such a method too, but people do not make it one of the parts."""
    return hasattr(type(owner), "load_state_dict") and not libraries.state_attributes(type(owner))


class Loader:
    """A loader is no DataLoader, so that no framework shards it a second time. `epoch` counts the finished epochs."""

    def __init__(self, dataset: Any, train: bool, args: dict[str, Any], one_seed: bool, sampler: Any = None) -> None:
        """With `one_seed`, all ranks take rank 0's seed."""
        self.dataset = dataset
        self.epoch = 0
        self._train = train
        self._one_seed = one_seed
        self._own_seed = int(torch.randint(2**62, (), generator=args.pop("generator", None), device="cpu"))
        self._seed: int | None = None
        self._generator = torch.Generator()  # Without it, the DataLoader would draw from the program's stream.
        self._position = 0
        self._open_epoch: object | None = None  # A token for the epoch that has begun and not ended.
        self._starts = 0
        self._batches_taken: int | None = 0  # In all epochs, for `status`. None if a resume has lost count.
        self._peeks = 0
        self._runs_to_the_end: bool | None = None  # Whether the latest epoch did. None before one has ended.
        self._is_taken_as_ended = False  # The first epoch was left early, and nothing shows yet why.
        self._is_ended_by_framework = False
        self._exits = EarlyExits()
        self._dataset_state = DatasetState(dataset, collate_fn=args.get("collate_fn"), sampler=sampler)

    def __iter__(self) -> Iterator[Any]:
        before = self.epoch, self._position, self._open_epoch, self._runs_to_the_end
        exits_before = copy.deepcopy(self._exits)
        if self._open_epoch:
            self._end_epoch(is_whole=False)
        if self._seed is None:
            self._seed = group.from_rank_zero(self._own_seed) if self._one_seed else self._own_seed
        self._open_epoch = this_epoch = object()
        self._is_taken_as_ended = False
        taken = 0
        try:
            for batch in self._batches_despite_peeks(this_epoch):
                taken += 1
                if taken == 2:
                    self._peeks = 0
                    self._exits.check()
                self._count_batches(1)
                yield batch
            if not taken and self._position and _is_peek(sys._getframe(1)):
                # The job was resumed after the last batch of an epoch. Its loop must find that empty, but a peek not.
                self._end_epoch(is_whole=not self._exits.has_reached_limit(self._position))
                self._open_epoch = this_epoch
                taken = 1
                yield next(self._batches())
        except GeneratorExit:
            is_interrupted = not self._is_ended_by_framework and stop_signal.was_notified()
            if self._open_epoch is this_epoch and not is_interrupted:
                if taken == 1 and self._peeks < _FREE_PEEKS:
                    self._peeks += 1
                    self.epoch, self._position, self._open_epoch, self._runs_to_the_end = before
                    self._exits = exits_before
                    self._count_batches(-1)
                else:
                    self._leave_epoch()
            raise
        if self._open_epoch is this_epoch:
            self._end_epoch(is_whole=not self._exits.has_reached_limit(self._position))

    def _count_batches(self, more: int) -> None:
        self._note_epochs()
        if self._train and self._batches_taken is not None:
            self._batches_taken += more
            step_counts.note(step_counts.Counter.LOADER, self._batches_taken)

    def _note_epochs(self) -> None:
        if self._train:
            metrics.note_epochs(self.epoch + self._share_of_epoch())

    def _share_of_epoch(self) -> float:
        """Return how much of the open epoch is done. Where its length is not known, only whole epochs count."""
        return 0

    def _batches_despite_peeks(self, this_epoch: object) -> Iterator[Any]:
        """A peek in the middle of an epoch takes over the DataLoader's workers, so the epoch must start them again."""
        while not self._exits.has_reached_limit(self._position):
            self._starts = start = self._starts + 1
            for batch in self._batches():
                yield batch
                if self._open_epoch is not this_epoch:
                    raise RuntimeError("another loop over this loader has begun. Make a second loader for it.")
                if self._starts != start or self._exits.has_reached_limit(self._position):
                    break
            else:
                return

    def _batches(self) -> Iterator[Any]:
        """Yield the batches of the current epoch from `_position` on, and advance that."""
        raise NotImplementedError

    def _seed_workers(self, epoch: int) -> None:
        self._generator.manual_seed(randomness.derive(self._seed, epoch, group.position()[0]))

    def _leave_epoch(self) -> None:
        """The program has either finished a short epoch, or is about to save and end. Its earlier epochs tell which."""
        if not self._runs_to_the_end:
            is_first = self._runs_to_the_end is None
            self._end_epoch(is_whole=False)
            self._is_taken_as_ended = is_first

    def _end_epoch(self, is_whole: bool) -> None:
        self._exits.note_end(self._position, is_whole)
        self.epoch = self.epoch + 1
        self._position = 0
        self._open_epoch = None
        self._runs_to_the_end = is_whole
        self._note_epochs()

    def state_for_framework(self, leave_epoch: Callable[[], object] | None) -> dict[str, Any]:
        """Take a framework's word: the open epoch continues, or it has ended and `leave_pass` drops it."""
        if leave_epoch is None:
            return self.state_dict() | {"looks": _FREE_PEEKS}  # If one batch remains, taking that is no mere peek.
        self._is_ended_by_framework = True
        leave_epoch()
        self._is_ended_by_framework = False
        return self.state_dict() | {"is_taken_as_ended": False}

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "own_seed": self._own_seed,
            "epoch": self.epoch,
            "position": self._position,
            "ranks": group.position()[1],
            "looks": self._peeks,
            "runs_to_the_end": self._runs_to_the_end,
            "is_taken_as_ended": self._is_taken_as_ended,
            "lengths": list(self._exits.lengths),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load(upgrade.loader_state(state, self._own_seed))

    def _load(self, state: dict[str, Any]) -> None:
        self._seed = state["seed"]
        self._own_seed = state["own_seed"]
        self.epoch = state["epoch"]
        self._position = state["position"]
        self._peeks = state["looks"]
        self._runs_to_the_end = state["runs_to_the_end"]
        self._open_epoch = None
        self._batches_taken = None
        self._is_taken_as_ended = state["is_taken_as_ended"]
        self._exits = EarlyExits(list(state["lengths"]))
        if self._has_same_ranks(state):
            self._exits.resume(self._position, self._is_taken_as_ended)

    def _has_same_ranks(self, state: dict[str, Any]) -> bool:
        return bool(state["ranks"] == group.position()[1])


def _is_peek(caller: FrameType) -> bool:
    """Return whether the call that Python is executing in that frame is `next(iter(...))`.

    After a resume at an epoch's last batch, the loader cannot wait to see whether the program peeks or loops.
    A call is compiled to its function, its arguments and the call itself, which together leave one value on the stack.
    """
    executed = [each for each in dis.get_instructions(caller.f_code) if each.offset <= caller.f_lasti]
    names: list[str] = []
    values = 0
    for instruction in reversed(executed):
        if instruction.opname in _LOADS_A_NAME:
            names.insert(0, instruction.argval)
        values += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if instruction.opname == "JUMP_FORWARD":  # Of the two values of a conditional expression, only one is made.
            values -= 1
        if values > 0:
            break
    return names[:2] == ["next", "iter"]
