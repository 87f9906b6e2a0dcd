"""What a check in the rank is: an object that hears of some events. `hooks.py` says where each comes from."""

import sys
from dataclasses import dataclass
from typing import Any

from orchestrate.checks.rank.models import Models
from orchestrate.checks.reports import Mistake, Outbox
from orchestrate.util import stacks


@dataclass
class Progress:
    """How far the program has come in this attempt."""

    steps: int = 0
    backward_passes: int = 0
    has_optimizer: bool = False


@dataclass(frozen=True)
class Step:
    """One optimizer has just stepped."""

    number: int
    optimizer: Any
    is_first: bool  # No other optimizer has taken its turn in this step before.
    is_sampled: bool
    models: Models


class Check:
    """A subclass overrides the events that it needs, and is called only for those."""

    name = ""

    def __init__(self, outbox: Outbox, progress: Progress) -> None:
        self._outbox = outbox
        self._progress = progress
        self.is_done = False  # The check hears of nothing more.

    def _report(self, step: int, text: str, onset: int | None = None) -> None:
        self._outbox.send(Mistake(self.name, step, text, onset))
        self.is_done = True

    def before_step(self, optimizer: Any) -> None:
        """With a closure, as under Lightning, the step's forward and backward passes come after this."""

    def after_step(self, step: Step) -> None:
        """The gradients are still there."""

    def before_backward(self, loss: Any) -> None:
        """`loss` is a readable tensor with one element, or None."""

    def after_backward(self) -> None:
        """The backward pass has returned."""

    def before_eval(self, module: Any) -> None:
        """The program calls `module.eval()`."""

    def after_wrapping(self, ddp: Any) -> None:
        """The program has made a DistributedDataParallel."""

    def before_ddp_forward(self, ddp: Any, inputs: Any) -> None:
        """The program calls the wrapper, with gradients enabled."""

    def new_epoch(self, iterator: Any) -> None:
        """A DataLoader's iterator starts, or starts again with the same workers."""

    def after_indices(self, iterator: Any, indices: Any) -> None:
        """The sampler has given the indices of a batch. With workers, that is well before the batch is used."""

    def after_batch(self, iterator: Any, batch: Any) -> None:
        """The program takes a batch. `batch` is None at the end of the epoch."""

    def at_the_end(self, models: Models) -> None:
        """The program has ended without an error. Its models may be gone."""


def current_line() -> str:
    """Return the innermost line that is nearest to being the user's own."""
    return stacks.where([stacks.describe(frame) for frame in stacks.walk(sys._getframe())])
