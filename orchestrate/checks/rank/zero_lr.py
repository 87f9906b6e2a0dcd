"""`zero_lr`: every learning rate has fallen to zero, and training goes on for long.

A rate that has yet to rise is a warm-up, and most schedules end with a few steps at zero. So what is long depends on
how many steps came before.
"""

import weakref
from typing import Any

import torch

from orchestrate.checks.rank.check import Check, Training, current_line
from orchestrate.checks.rank.models import Models
from orchestrate.checks.reports import PATIENCE

_AS_GOOD_AS_ZERO = 1e-10  # The share of its peak. A rate that is divided in every step takes long to reach zero itself.
_ALWAYS_LONG = 1000
_CLOSELY_WATCHED = 256  # After so many steps, a rate that is not zero is read less often.
_READ_EVERY = 16
_LEAST_AT_THE_END = 10


def is_long(steps_at_zero: int, steps_before: int, has_ended: bool) -> bool:
    """While the program runs, a cyclic schedule may yet rise again."""
    if has_ended:
        return steps_at_zero >= max(_LEAST_AT_THE_END, steps_before / 4)
    return steps_at_zero >= min(_ALWAYS_LONG, max(2 * PATIENCE, steps_before / 2))


class ZeroLr(Check):
    name = "zero_lr"
    events = ("after_step", "at_the_end")

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._peaks: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()
        self._first_step = 0  # All rates have been zero since this step.
        self._steps_at_zero = 0
        self._line = ""

    def after_step(self, optimizer: Any) -> None:
        step = self._training.steps
        if step > _CLOSELY_WATCHED and step % _READ_EVERY and not self._first_step:
            return
        rate = _highest_rate(optimizer)
        peak = self._peaks.get(optimizer, 0.0)
        if rate is not None and rate > peak:
            self._peaks[optimizer] = rate
        if rate is None or rate > peak * _AS_GOOD_AS_ZERO:
            self._first_step = 0
            self._steps_at_zero = 0
        elif peak:
            self._first_step = self._first_step or step
            self._steps_at_zero = step - self._first_step + 1
            if self._steps_at_zero == _LEAST_AT_THE_END or not self._line:
                self._line = current_line()
            self._report_if_long(has_ended=False)

    def at_the_end(self, models: Models) -> None:
        self._report_if_long(has_ended=True)

    def _report_if_long(self, has_ended: bool) -> None:
        if not is_long(self._steps_at_zero, self._first_step - 1, has_ended):
            return
        text = (
            f"every learning rate had fallen to zero, and {self._steps_at_zero} steps since have learnt nothing "
            f"({self._line}). Give the scheduler the run's real number of steps, and step it as often as it expects: "
            "once an epoch, or once an optimizer step. Accelerate steps a prepared scheduler once for each rank."
        )
        self._report(self._first_step, text)


def _highest_rate(optimizer: Any) -> float | None:
    """Return None if the optimizer chooses a rate itself, or keeps one on a GPU."""
    highest = 0.0
    for group in optimizer.param_groups:
        rate = group.get("lr")
        if type(rate) is torch.Tensor and rate.is_cpu and rate.numel() == 1:
            rate = rate.item()
        if not isinstance(rate, int | float):
            return None
        highest = max(highest, abs(rate))
    return highest
