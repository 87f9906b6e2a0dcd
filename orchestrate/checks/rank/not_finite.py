"""`not_finite`: the loss or the weights have become NaN or infinite, and stay so.

Every loss that is given to `backward` is noted, so the step and the rank of the first bad one are known.
"""

import math
import weakref
from dataclasses import dataclass
from typing import Any

import numpy

from orchestrate.checks.rank import tensors
from orchestrate.checks.rank.check import Check, Progress, Step, current_line
from orchestrate.checks.rank.models import Models, parameters_of
from orchestrate.checks.reports import PATIENCE, Outbox
from orchestrate.util.words import some_of

# With sound weights, a program may be skipping bad batches. So this many losses in a row must be bad.
_BAD_LOSSES = 2 * PATIENCE
_BAD_LOSSES_AT_THE_END = 5
_MOST_EXTRA_SAMPLES = 20
_READ_EVERY = 64  # Backward passes. A GradScaler that skips every step leaves us no sample at which to read the losses.
_FIX = (
    "Resume from a checkpoint before that. Check that step's batch, lower the learning rate, clip the gradients, or "
    "use bf16 in the place of fp16."
)


@dataclass
class _BadLosses:
    """The latest losses, none of which was finite."""

    step: int
    backward_pass: int
    value: float
    count: int = 1


@dataclass(frozen=True)
class _BadWeights:
    step: int
    names: list[str]


class NotFinite(Check):
    name = "not_finite"

    def __init__(self, outbox: Outbox, progress: Progress) -> None:
        super().__init__(outbox, progress)
        self._readings: tensors.Readings[tuple[int, int]] = tensors.Readings()
        self._passes_without_step = 0
        self._losses: _BadLosses | None = None
        self._line = ""
        self._extra_samples = 0
        # A mask may hold -inf, and an unused layer anything. So only a parameter that was once finite can go bad.
        self._once_finite: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        self._weights: _BadWeights | None = None
        self._optimizer: weakref.ref[Any] | None = None  # The one that has those weights.

    def before_step(self, optimizer: Any) -> None:
        if not self._progress.steps and not self._once_finite:
            self._bad_parameters(optimizer)

    def before_backward(self, loss: Any) -> None:
        if loss is None:
            return
        self._line = self._line or current_line()
        self._passes_without_step += 1
        self._readings.add((self._progress.steps + 1, self._progress.backward_passes), loss)
        self._read_losses(may_wait=self._passes_without_step % _READ_EVERY == 0)

    def after_step(self, step: Step) -> None:
        self._passes_without_step = 0
        if step.is_sampled:
            self._read_losses(may_wait=True)
        elif self._losses and self._losses.count == 1 and self._extra_samples < _MOST_EXTRA_SAMPLES:
            self._extra_samples += 1
        else:
            return
        if not self.is_done:
            self._sample(step.optimizer, step.models)
        if self._weights and step.number - self._weights.step >= PATIENCE and not self.is_done:
            self._report_it()

    def at_the_end(self, models: Models) -> None:
        self._read_losses(may_wait=True)
        if self.is_done:
            return
        for optimizer in list(self._once_finite):
            self._sample(optimizer, models)
        if self._weights or (self._losses and self._losses.count >= _BAD_LOSSES_AT_THE_END):
            self._report_it()

    def _read_losses(self, may_wait: bool) -> None:
        for (step, backward_pass), value in self._readings.take(may_wait):
            if math.isfinite(value):
                self._note_finite_loss()
            elif self._losses:
                self._losses.count += 1
            else:
                self._losses = _BadLosses(step, backward_pass, value)
        if self._losses and self._losses.count >= _BAD_LOSSES:
            self._report_it()

    def _note_finite_loss(self) -> None:
        """A program whose loss recovers has restored its weights, or has begun to train another model."""
        if self._losses and self._weights and self._weights.step >= self._losses.step:
            self._weights = None
        self._losses = None

    def _sample(self, optimizer: Any, models: Models) -> None:
        bad = self._bad_parameters(optimizer)
        if bad and self._weights is None:
            self._weights = _BadWeights(self._progress.steps, [models.name(each) for each in bad])
            self._optimizer = weakref.ref(optimizer)
        elif not bad and self._optimizer and self._optimizer() in (optimizer, None):
            self._weights = None

    def _bad_parameters(self, optimizer: Any) -> list[Any]:
        parameters = parameters_of(optimizer)
        are_finite = numpy.isfinite(tensors.samples(parameters)).all(axis=1).tolist()
        once_finite = self._once_finite.setdefault(optimizer, set())
        bad = []
        for parameter, is_finite in zip(parameters, are_finite, strict=True):
            if is_finite:
                once_finite.add(id(parameter))
            elif id(parameter) in once_finite:
                bad.append(parameter)
        return bad

    def _report_it(self) -> None:
        losses = self._losses
        weights = self._weights
        if losses and not (weights and weights.step < losses.step):
            kind = "NaN" if math.isnan(losses.value) else "infinite"
            text = f"the loss became {kind} ({self._line}), and has not been finite since."
            if weights:
                text += f" Nor are the values of {some_of(weights.names)}."
            self._report(losses.step, f"{text} {_FIX}", losses.backward_pass)
        elif weights:
            text = f"the values of {some_of(weights.names)} had become NaN or infinite, and have stayed so."
            self._report(weights.step, f"{text} The loss was still finite, so suspect a gradient. {_FIX}")
