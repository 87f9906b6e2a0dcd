"""`eval_mode`: after a validation, training goes on with the whole model in eval mode.

A model that has never trained in train mode is in eval mode on purpose, and one without dropout, batch norm or the
like loses nothing by it. For each optimizer, one module's mode stands for the model's. It is read at each sample, and
at each backward pass after a call of `eval()`. The whole model is read once that module has trained in eval mode for
several steps.
"""

import weakref
from dataclasses import dataclass
from typing import Any

from orchestrate.checks.rank import tensors
from orchestrate.checks.rank.check import Check, Training, current_line
from orchestrate.checks.rank.models import Models, mode_dependent_parts, parameters_of

_STEPS_IN_A_ROW = 3
_MOST_LINES = 256
_WHILE_IN_DOUBT = ("before_backward", "after_step")


@dataclass
class _Watched:
    module: weakref.ref[Any]  # The optimizer has trained this module in train mode.
    has_had_backward: bool = False  # These two are about the time since the optimizer's latest step.
    was_training: bool = False
    steps_in_eval: int = 0
    first_step: int = 0
    line: str = ""  # The latest call of `eval()` that may have switched it.


class EvalMode(Check):
    name = "eval_mode"
    events = ("sample", "before_eval")

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._watched: weakref.WeakKeyDictionary[Any, _Watched] = weakref.WeakKeyDictionary()
        self._line_count = 0

    def sample(self, optimizer: Any, models: Models) -> None:
        watched = self._watched.get(optimizer)
        module = watched.module() if watched else None
        if module is None:
            self._watch(optimizer, models)
        elif not module.training:  # The program has called `train(False)`.
            self._listen(*_WHILE_IN_DOUBT)

    def before_eval(self, module: Any) -> None:
        """The call is on a whole model, so we do not know yet whether it concerns a watched module."""
        if not (module.training and self._watched):
            return
        self._line_count += 1
        line = current_line() if self._line_count <= _MOST_LINES else ""  # Some programs switch in every step.
        for watched in self._watched.values():
            if _is_training(watched):
                watched.line = line
        self._listen(*_WHILE_IN_DOUBT)

    def before_backward(self, loss: Any) -> None:
        for watched in self._watched.values():
            watched.has_had_backward = True
            watched.was_training |= _is_training(watched)

    def after_step(self, optimizer: Any) -> None:
        watched = self._watched.get(optimizer)
        if watched is None:
            return
        if watched.was_training:
            watched.steps_in_eval = 0
        elif watched.has_had_backward:
            watched.steps_in_eval += 1
            if watched.steps_in_eval == 1:
                watched.first_step = self._training.steps
        watched.has_had_backward = False
        watched.was_training = False
        if watched.steps_in_eval == _STEPS_IN_A_ROW:
            del self._watched[optimizer]
            self._look_at_whole_model(optimizer, watched)
        elif all(map(_is_training, self._watched.values())):
            for each in self._watched.values():
                each.steps_in_eval = 0
            self._ignore(*_WHILE_IN_DOUBT)

    def _watch(self, optimizer: Any, models: Models) -> None:
        for module in _trained_modules(optimizer, models):
            if module.training:
                self._watched[optimizer] = _Watched(weakref.ref(module))
                return

    def _look_at_whole_model(self, optimizer: Any, watched: _Watched) -> None:
        models = Models(self._training.registry)
        trained = _trained_modules(optimizer, models)
        roots = {id(root): root for root in map(models.root, trained)}
        affected = mode_dependent_parts(roots.values())
        if not affected or any(module.training for module in [*trained, *affected]):
            return
        cause = f"`eval()` was called ({watched.line})"
        if not watched.line:
            cause = f"`eval()` was called before this step ({current_line()})"
        text = (
            f"{type(models.root(trained[0])).__name__} began to train in eval mode, in which its "
            f"{type(affected[-1]).__name__} computes something else: {cause}, and `train()` was not. Call "
            "`model.train()` after each validation."
        )
        self._report(watched.first_step, text)


def _is_training(watched: _Watched) -> bool:
    module = watched.module()
    return module is None or bool(module.training)


def _trained_modules(optimizer: Any, models: Models) -> list[Any]:
    with_gradients = [each for each in parameters_of(optimizer) if tensors.gradient_of(each) is not None]
    return [module for module in map(models.owner, with_gradients) if module is not None]
