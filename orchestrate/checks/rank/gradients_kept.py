"""`gradients_kept`: gradients are never cleared between optimizer steps.

`zero_grad` is only one of many ways to clear them, so we go by the values. A gradient is kept if the first backward
pass after a step finds it as the step left it, none finds it cleared, and one adds to it.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

from orchestrate.checks.rank import tensors
from orchestrate.checks.rank.check import Check, Training, current_line
from orchestrate.checks.rank.models import Models, parameters_of

_STEPS_IN_A_ROW = 3
_WATCHED = 4  # So many of an optimizer's parameters are watched, from its first to its last.
_WITHIN_AN_INTERVAL = ("before_backward", "after_backward", "after_step")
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
    events = ("sample",)

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._intervals: weakref.WeakKeyDictionary[Any, _Interval] = weakref.WeakKeyDictionary()

    def sample(self, optimizer: Any, models: Models) -> None:
        watched = [id(each) for each in parameters_of(optimizer) if tensors.gradient_of(each) is not None]
        if optimizer in self._intervals or not watched:
            return
        chosen = {watched[(len(watched) - 1) * place // (_WATCHED - 1)] for place in range(_WATCHED)}
        self._intervals[optimizer] = _Interval(self._training.steps, 0, _read(optimizer, chosen))
        self._listen(*_WITHIN_AN_INTERVAL)

    def before_backward(self, loss: Any) -> None:
        for optimizer, interval in list(self._intervals.items()):
            now = _read(optimizer, set(interval.gradients))
            if interval.passes == 0:  # A program that scales its old gradients means to keep them.
                now = {key: values for key, values in now.items() if values == interval.gradients[key]}
            interval.gradients = now
            interval.passes += 1
            if not now or interval.passes > _MOST_PASSES:
                del self._intervals[optimizer]
        if not self._intervals:
            self._ignore(*_WITHIN_AN_INTERVAL)

    def after_backward(self) -> None:
        for optimizer, interval in list(self._intervals.items()):
            now = _read(optimizer, set(interval.gradients))
            interval.added_to.update(key for key, values in now.items() if values != interval.gradients[key])

    def after_step(self, optimizer: Any) -> None:
        interval = self._intervals.pop(optimizer, None)
        kept = interval.added_to & interval.gradients.keys() if interval else set()
        if interval is None or not kept:
            return
        if interval.count + 1 < _STEPS_IN_A_ROW:
            self._intervals[optimizer] = _Interval(interval.first_step, interval.count + 1, _read(optimizer, kept))
            return
        parameter = next(each for each in parameters_of(optimizer) if id(each) in kept)
        text = (
            f"the gradient of {Models(self._training.registry).name(parameter)} was not cleared after the step "
            f"({current_line()}), nor after the following ones, so each step applies the sum of all earlier "
            "gradients. Call `optimizer.zero_grad()` after each `optimizer.step()`."
        )
        self._report(interval.first_step, text)


def _read(optimizer: Any, keys: set[int]) -> dict[int, bytes]:
    """Return a sample of each of these parameters' gradients, but for those that are cleared."""
    parameters = [each for each in parameters_of(optimizer) if id(each) in keys]
    parameters = [each for each in parameters if tensors.gradient_of(each) is not None]
    if not (parameters and tensors.may_be_read()):
        return {}
    rows = tensors.samples([each.grad for each in parameters])
    return {id(parameter): row.tobytes() for parameter, row in zip(parameters, rows, strict=True) if row.any()}
