"""`gradients_kept`: gradients are never cleared between optimizer steps.

`zero_grad` is only one of many ways to clear them, so we go by the values. A gradient is kept if the first backward
pass after a step finds it as the step left it, none finds it cleared, and one adds to it.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

from orchestrate.checks.rank import tensors
from orchestrate.checks.rank.check import Check, Progress, Step, current_line
from orchestrate.checks.rank.models import parameters_of
from orchestrate.checks.reports import Outbox

_STEPS_IN_A_ROW = 3
_WATCHED = 4  # So many of an optimizer's parameters are watched, from its first to its last.
_MOST_PASSES = 64  # An optimizer that has retired never ends its interval.


@dataclass
class _Interval:
    """The time from one step of an optimizer to its next."""

    first_step: int  # The gradients have been kept since this step,
    count: int  # for this many intervals before the present one.
    gradients: dict[int, bytes]  # The latest values of those that may be kept, by their parameters' ids.
    passes: int = 0
    added_to: set[int] = field(default_factory=set)


class GradientsKept(Check):
    name = "gradients_kept"

    def __init__(self, outbox: Outbox, progress: Progress) -> None:
        super().__init__(outbox, progress)
        self._intervals: weakref.WeakKeyDictionary[Any, _Interval] = weakref.WeakKeyDictionary()

    def after_step(self, step: Step) -> None:
        interval = self._intervals.pop(step.optimizer, None) if self._intervals else None
        kept = interval.added_to & interval.gradients.keys() if interval else set()
        if interval and kept and interval.count + 1 == _STEPS_IN_A_ROW:
            parameter = next(each for each in parameters_of(step.optimizer) if id(each) in kept)
            text = (
                f"the gradient of {step.models.name(parameter)} was not cleared after the step ({current_line()}), nor "
                "after the following ones, so each step applies the sum of all earlier gradients. Call "
                "`optimizer.zero_grad()` after each `optimizer.step()`."
            )
            self._report(interval.first_step, text)
        elif interval and kept:
            self._intervals[step.optimizer] = _Interval(
                interval.first_step, interval.count + 1, _read(step.optimizer, kept)
            )
        elif step.is_sampled:
            watched = [id(each) for each in parameters_of(step.optimizer) if tensors.gradient_of(each) is not None]
            last = len(watched) - 1
            if watched:
                chosen = {watched[last * place // (_WATCHED - 1)] for place in range(_WATCHED)}
                self._intervals[step.optimizer] = _Interval(step.number, 0, _read(step.optimizer, chosen))

    def before_backward(self, loss: Any) -> None:
        if not self._intervals:
            return
        for optimizer, interval in list(self._intervals.items()):
            now = _read(optimizer, set(interval.gradients))
            if interval.passes == 0:  # A program that scales its old gradients means to keep them.
                now = {key: values for key, values in now.items() if values == interval.gradients[key]}
            interval.gradients = now
            interval.passes += 1
            if not now or interval.passes > _MOST_PASSES:
                del self._intervals[optimizer]

    def after_backward(self) -> None:
        if not self._intervals:
            return
        for optimizer, interval in list(self._intervals.items()):
            now = _read(optimizer, set(interval.gradients))
            interval.added_to.update(key for key, values in now.items() if values != interval.gradients[key])


def _read(optimizer: Any, keys: set[int]) -> dict[int, bytes]:
    """Return a sample of each of these parameters' gradients, but for those that are cleared."""
    parameters = [each for each in parameters_of(optimizer) if id(each) in keys]
    parameters = [each for each in parameters if tensors.gradient_of(each) is not None]
    if not parameters:
        return {}
    rows = tensors.samples([each.grad for each in parameters])
    return {id(parameter): row.tobytes() for parameter, row in zip(parameters, rows, strict=True) if row.any()}
