"""What a check in the rank is: an object that listens to some events. `hooks.py` says where each comes from.

A training step leaves nothing of ours in the CPU's caches, so even a call that does nothing costs microseconds. A check
therefore listens to the events of every step only while it needs them.
"""

import sys
import weakref
from typing import Any

from orchestrate.checks.rank.models import Models, Registry
from orchestrate.checks.reports import Mistake, Outbox
from orchestrate.util import stacks


class Training:
    """What all checks of a rank share."""

    def __init__(self, outbox: Outbox) -> None:
        self.outbox = outbox
        self.registry = Registry()
        self.listeners: dict[str, tuple[Check, ...]] = dict.fromkeys(EVENTS, ())
        self.steps = 0  # This counts from the attempt's start, and so does the next.
        self.backward_passes = 0
        self.optimizer: weakref.ref[Any] | None = None  # The one that has begun the latest step.
        self.has_optimizer = False


class Check:
    name = ""
    events: tuple[str, ...] = ()  # It listens to these from the start.

    def __init__(self, training: Training) -> None:
        self._training = training
        self.is_done = False
        self._listen(*self.events)

    def stop(self) -> None:
        """Hear of nothing more."""
        self._ignore(*EVENTS)
        self.is_done = True

    def _listen(self, *events: str) -> None:
        listeners = self._training.listeners
        for event in events:
            if not (self.is_done or self in listeners[event]):
                listeners[event] = (*listeners[event], self)

    def _ignore(self, *events: str) -> None:
        listeners = self._training.listeners
        for event in events:
            listeners[event] = tuple(check for check in listeners[event] if check is not self)

    def _report(self, step: int, text: str, onset: int | None = None) -> None:
        if not self.is_done:
            self._training.outbox.send(Mistake(self.name, step, text, onset))
            self.stop()

    def before_step(self, optimizer: Any) -> None:
        """With a closure, as under Lightning, the step's forward and backward passes come after this."""

    def after_step(self, optimizer: Any) -> None:
        """The gradients are still there."""

    def sample(self, optimizer: Any, models: Models) -> None:
        """This follows `after_step` in the steps that are sampled. A GPU may be made to wait."""

    def before_backward(self, loss: Any) -> None:
        """`loss` is a readable tensor with one element, or None."""

    def after_backward(self) -> None:
        """The backward pass has returned."""

    def before_eval(self, module: Any) -> None:
        """The program calls `module.eval()`."""

    def after_wrapping(self, ddp: Any) -> None:
        """The program has made a DistributedDataParallel."""

    def before_ddp_forward(self, ddp: Any, inputs: Any) -> None:
        """The program calls that wrapper."""

    def new_epoch(self, iterator: Any) -> None:
        """A DataLoader's iterator is about to start. With workers, this comes twice before its first epoch."""

    def after_indices(self, iterator: Any, indices: Any) -> None:
        """The sampler has given the indices of a batch. With workers, that is well before the batch is used."""

    def after_batch(self, iterator: Any, batch: Any) -> None:
        """The program takes a batch. `batch` is None at the end of the epoch."""

    def at_the_end(self, models: Models) -> None:
        """The program has ended without an error. Its models may be gone."""


EVENTS = (
    *("before_step", "after_step", "sample", "before_backward", "after_backward", "before_eval"),
    *("after_wrapping", "before_ddp_forward", "new_epoch", "after_indices", "after_batch", "at_the_end"),
)


def current_line() -> str:
    """Return the innermost line that is nearest to being the user's own."""
    return stacks.where([stacks.describe(frame) for frame in stacks.walk(sys._getframe())])
