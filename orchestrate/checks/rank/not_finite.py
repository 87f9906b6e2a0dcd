"""`not_finite`: the loss or the weights have become NaN or infinite, and stay so.

Every loss that is given to `backward` is noted, so the step and the rank of the first bad one are known.
"""

import math
import weakref
from dataclasses import dataclass
from typing import Any

import numpy

from orchestrate.checks.rank import tensors
from orchestrate.checks.rank.check import Check, Training, current_line
from orchestrate.checks.rank.models import Models, parameters_of
from orchestrate.checks.reports import PATIENCE
from orchestrate.util.words import some_of

# With sound weights, a program may be skipping bad batches. So this many losses in a row must be bad.
_BAD_LOSSES = 2 * PATIENCE
_BAD_LOSSES_AT_THE_END = 5
_MOST_EXTRA_SAMPLES = 20
_FEW_PARAMETERS = 8
_READ_EVERY = 64  # Backward passes. A GradScaler that skips every step leaves us no sample at which to read the losses.
_FIX = (
    "Resume from a checkpoint before that. Check that step's batch, lower the learning rate, clip the gradients, or "
    "use bf16 instead of fp16."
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
    events = ("before_step", "sample", "before_backward", "at_the_end")

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._readings: tensors.Readings[tuple[int, int]] = tensors.Readings()
        self._step = 0
        self._passes_in_step = 0
        self._losses: _BadLosses | None = None
        self._line = ""
        self._extra_samples = 0
        # A mask may hold -inf, and an unused layer anything. So only a parameter that was once finite can go bad.
        self._once_finite: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        self._weights: _BadWeights | None = None
        self._optimizer: weakref.ref[Any] | None = None  # The one that has those weights.

    def before_step(self, optimizer: Any) -> None:
        self._ignore("before_step")
        if tensors.may_be_read():
            self._bad_among(parameters_of(optimizer), optimizer)

    def before_backward(self, loss: Any) -> None:
        if loss is None:
            return
        step = self._training.steps + 1
        if step != self._step:
            self._step = step
            self._passes_in_step = 0
            self._line = self._line or current_line()
        self._passes_in_step += 1
        if loss.is_cpu and not self._losses and math.isfinite(loss.item()):  # The usual case, made short.
            return
        self._readings.add((step, self._training.backward_passes), loss)
        self._read_losses(may_wait=self._passes_in_step % _READ_EVERY == 0)

    def after_step(self, optimizer: Any) -> None:
        """A loss has just gone bad. The program may end, and drop its model, before the next sample."""
        self._ignore("after_step")
        if tensors.may_be_read():
            self._sample(optimizer, Models(self._training.registry))

    def sample(self, optimizer: Any, models: Models) -> None:
        self._read_losses(may_wait=True)
        self._sample(optimizer, models)
        if self._weights and self._training.steps - self._weights.step >= PATIENCE:
            self._report_it()

    def at_the_end(self, models: Models) -> None:
        self._read_losses(may_wait=True)
        for optimizer in list(self._once_finite):
            self._sample(optimizer, models)
        if self._weights or (self._losses and self._losses.count >= _BAD_LOSSES_AT_THE_END):
            self._report_it()

    def _read_losses(self, may_wait: bool) -> None:
        for (step, backward_pass), value in self._readings.take(may_wait):
            if not math.isfinite(value):
                self._note_bad_loss(_BadLosses(step, backward_pass, value))
            elif self._losses:
                self._note_recovery(self._losses)
        if self._losses and self._losses.count >= _BAD_LOSSES:
            self._report_it()

    def _note_bad_loss(self, loss: _BadLosses) -> None:
        if self._losses:
            self._losses.count += 1
            return
        self._losses = loss
        if self._extra_samples < _MOST_EXTRA_SAMPLES:
            self._extra_samples += 1
            self._listen("after_step")

    def _note_recovery(self, losses: _BadLosses) -> None:
        """The program has restored its weights, or has begun to train another model."""
        if self._weights and self._weights.step >= losses.step:
            self._weights = None
        self._losses = None

    def _sample(self, optimizer: Any, models: Models) -> None:
        """What is not finite soon spreads to all layers, so a few parameters tell whether to read the others."""
        parameters = parameters_of(optimizer)
        trainable = [each for each in parameters if each.requires_grad]
        few = trainable[:: 1 + len(trainable) // _FEW_PARAMETERS]
        bad = self._bad_among(few, optimizer) and self._bad_among(parameters, optimizer)
        if bad and self._weights is None:
            self._weights = _BadWeights(self._training.steps, [models.name(each) for each in bad])
            self._optimizer = weakref.ref(optimizer)
        elif not bad and self._optimizer and self._optimizer() in (optimizer, None):
            self._weights = None

    def _bad_among(self, parameters: list[Any], optimizer: Any) -> list[Any]:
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
                text += f" Neither are the values of {some_of(weights.names)}."
            self._report(losses.step, f"{text} {_FIX}", losses.backward_pass)
        elif weights:
            text = f"the values of {some_of(weights.names)} had become NaN or infinite, and have stayed so."
            self._report(weights.step, f"{text} The loss was still finite, so suspect a gradient. {_FIX}")
