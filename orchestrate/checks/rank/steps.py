"""What counts as a step, and which steps are sampled."""

import time
import weakref
from collections.abc import Callable
from typing import Any

_SAMPLE_EVERY_S = 10
_SHARE_OF_TIME = 0.002
_EARLY_STEPS = 256


class Counter:
    """Counts a training's steps. All optimizers that take their turn, as a GAN's two do, make one step together."""

    def __init__(self) -> None:
        self.count = 0
        self.first: weakref.ref[Any] | None = None  # The optimizer that has begun the current step.
        self._others: set[int] = set()  # The ids of those that have followed it.

    @property
    def optimizers(self) -> int:
        """Return how many have taken their turn in the current step."""
        return 1 + len(self._others)

    def would_begin_step(self, optimizer: Any) -> bool:
        first = self.first() if self.first else None
        return first is optimizer or first is None or id(optimizer) in self._others

    def note(self, optimizer: Any) -> bool:
        """Return whether this optimizer begins a new step."""
        if self.first is None or self.first() is not optimizer:
            if not self.would_begin_step(optimizer):
                self._others.add(id(optimizer))
                return False
            self.first = weakref.ref(optimizer)
        self.count += 1
        self._others.clear()
        return True


class Schedule:
    """Samples steps 1, 2, 4, 8 and so on, and never lets much more than ten seconds pass without a sample.

    The ranks do not agree on the time. But each takes the multiples of a power of two, so they all have those of the
    largest in common. Early on, steps 3, 6, 12 and so on are sampled too, so that a short run is seen near its end.
    """

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self.next_step = 1  # No step before this one is sampled.
        self._latest_step = 0
        self._latest_time = now()
        self._cost_s = 0.0

    def add_cost(self, seconds: float) -> None:
        """Count time that the latest sample has taken."""
        self._cost_s += seconds

    def take(self, step: int) -> bool:
        """Return whether this step is sampled. An optimizer within another may ask for the same step again."""
        if step < self.next_step:
            return False
        now = self._now()
        step_s = max(1e-6, (now - self._latest_time) / (step - self._latest_step))
        by_time = max(_SAMPLE_EVERY_S, self._cost_s / _SHARE_OF_TIME) / step_s
        by_count = step / 2 if step < _EARLY_STEPS else step
        stride = _power_of_two_up_to(min(by_time, by_count))
        self.next_step = (step // stride + 1) * stride
        self._latest_step = step
        self._latest_time = now
        self._cost_s = 0.0
        return True


def _power_of_two_up_to(limit: float) -> int:
    return 1 << max(0, int(limit).bit_length() - 1)
