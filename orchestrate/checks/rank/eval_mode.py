"""`eval_mode`: after a validation, training goes on with the whole model in eval mode.

A model that has never trained in train mode is in eval mode on purpose, and one without dropout, batch norm or the
like loses nothing by it. For each optimizer, the mode of one module is read at each backward pass. The whole model
is read only when that module has been in eval mode for several steps.
"""

import weakref
from dataclasses import dataclass
from typing import Any

from orchestrate.checks.rank import models, tensors
from orchestrate.checks.rank.check import Check, Progress, Step, current_line
from orchestrate.checks.reports import Outbox

_STEPS_IN_A_ROW = 3
_MOST_LINES = 256


@dataclass
class _Watched:
    module: weakref.ref[Any]  # The optimizer has trained this module in train mode.
    has_had_backward: bool = False  # These two are about the time since the optimizer's latest step.
    was_training: bool = False
    steps_in_eval: int = 0
    first_step: int = 0


class EvalMode(Check):
    name = "eval_mode"

    def __init__(self, outbox: Outbox, progress: Progress) -> None:
        super().__init__(outbox, progress)
        self._watched: weakref.WeakKeyDictionary[Any, _Watched] = weakref.WeakKeyDictionary()
        self._lines: dict[int, str] = {}  # By a watched module's id, the `eval()` call that has last switched it.
        self._line_count = 0

    def before_eval(self, module: Any) -> None:
        """The call is on the whole model, so we do not know yet whether it concerns a watched module."""
        if not module.training:
            return
        in_training = [each for each in self._watched_modules() if each.training]
        if in_training and self._line_count < _MOST_LINES:  # Some programs switch modes in every step.
            self._line_count += 1
            self._lines |= dict.fromkeys(map(id, in_training), current_line())
        elif in_training:
            self._lines.clear()

    def before_backward(self, loss: Any) -> None:
        for watched in self._watched.values():
            module = watched.module()
            watched.has_had_backward = True
            watched.was_training |= module is None or module.training

    def after_step(self, step: Step) -> None:
        watched = self._watched.get(step.optimizer)
        if watched is None or watched.module() is None:
            if step.is_sampled:
                self._watch(step)
            return
        if watched.was_training:
            watched.steps_in_eval = 0
        elif watched.has_had_backward:
            watched.steps_in_eval += 1
            if watched.steps_in_eval == 1:
                watched.first_step = step.number
        watched.has_had_backward = False
        watched.was_training = False
        if watched.steps_in_eval == _STEPS_IN_A_ROW:
            del self._watched[step.optimizer]
            self._look_at_whole_model(step, watched)

    def _watched_modules(self) -> list[Any]:
        modules = [watched.module() for watched in self._watched.values()]
        return [module for module in modules if module is not None]

    def _watch(self, step: Step) -> None:
        for module in _trained_modules(step):
            if module.training:
                self._watched[step.optimizer] = _Watched(weakref.ref(module))
                return

    def _look_at_whole_model(self, step: Step, watched: _Watched) -> None:
        trained = _trained_modules(step)
        roots = {id(root): root for root in map(step.models.root, trained)}
        affected = models.mode_dependent_parts(roots.values())
        if not affected or any(module.training for module in [*trained, *affected]):
            return
        line = self._lines.get(id(watched.module()))
        cause = f"`eval()` was called ({line})" if line else f"it was switched before this step ({current_line()})"
        text = (
            f"{type(step.models.root(trained[0])).__name__} began to train in eval mode, in which its "
            f"{type(affected[-1]).__name__} computes something else: {cause}, and `train()` was not. Call "
            "`model.train()` after each validation."
        )
        self._report(watched.first_step, text)


def _trained_modules(step: Step) -> list[Any]:
    with_gradients = [each for each in models.parameters_of(step.optimizer) if tensors.gradient_of(each) is not None]
    owners = map(step.models.owner, with_gradients)
    return [module for module in owners if module is not None]
