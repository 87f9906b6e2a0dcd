"""What counts as a step, and which steps are sampled."""

import time
import weakref
from collections.abc import Callable
from typing import Any

_SAMPLE_EVERY_S = 10
_SHARE_OF_TIME = 0.002
_CHEAP_S = 0.001


class Counter:
    """Counts a training's steps. All optimizers that take their turn, as a GAN's two do, make one step together."""

    def __init__(self) -> None:
        self.count = 0
        self._have_stepped: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def optimizers(self) -> int:
        """Return how many have taken their turn in the current step."""
        return len(self._have_stepped)

    def note(self, optimizer: Any) -> bool:
        """Return whether this optimizer begins a new step."""
        is_new = optimizer in self._have_stepped or not self._have_stepped
        if is_new:
            self.count += 1
            self._have_stepped.clear()
        self._have_stepped.add(optimizer)
        return is_new


class Schedule:
    """Samples steps 1, 2, 4, 8 and so on, and never lets much more than ten seconds pass without a sample.

    The ranks do not agree on the time. But each takes the multiples of a power of two, so they all have those of the
    largest in common. Where a sample costs next to nothing, four are taken in the place of one.
    """

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._stride = 1
        self._latest_step = 0
        self._latest_time = now()
        self._cost_s = 0.0

    def add_cost(self, seconds: float) -> None:
        """Count time that the latest sample has taken."""
        self._cost_s += seconds

    def take(self, step: int) -> bool:
        """Return whether this step is sampled. Call it once for each step."""
        if step % self._stride:
            return False
        now = self._now()
        step_s = max(1e-6, (now - self._latest_time) / (step - self._latest_step))
        by_time = max(_SAMPLE_EVERY_S, self._cost_s / _SHARE_OF_TIME) / step_s
        by_count = step / 4 if 0 < self._cost_s < _CHEAP_S else step
        self._stride = _power_of_two_up_to(min(by_time, by_count))
        self._latest_step = step
        self._latest_time = now
        self._cost_s = 0.0
        return True


def _power_of_two_up_to(limit: float) -> int:
    return 1 << max(0, int(limit).bit_length() - 1)
