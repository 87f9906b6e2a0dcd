"""`not_optimized`: parameters get gradients, but no optimizer has them.

Such parameters are no mistake in a teacher, which is in eval mode or is a twin of the model that learns. Nor are they
if the program updates them in another way: by hand, or through copies that it has given to the optimizer.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from orchestrate.checks.rank import tensors
from orchestrate.checks.rank.check import Check, Training, current_line
from orchestrate.checks.rank.models import Models
from orchestrate.checks.reports import PATIENCE
from orchestrate.util.words import some_of

_STEPS = 4 * PATIENCE  # A program may give its optimizer more layers as it goes.
_MOST_REMEMBERED = 100_000


@dataclass(frozen=True)
class _Suspect:
    name: str
    step: int  # Since this step, it has had a gradient and no optimizer.
    values: bytes
    gradient: bytes
    gets_gradients: bool = False  # Its gradient is not just a leftover.


class NotOptimized(Check):
    name = "not_optimized"
    events = ("sample", "at_the_end")

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._suspects: dict[int, _Suspect] = {}  # By the parameter's id.
        self._once_optimized: set[int] = set()  # A later stage may leave out a layer that an earlier one has trained.
        self._sampled_step = 0
        self._line = ""

    def sample(self, optimizer: Any, models: Models) -> None:
        if self._sampled_step == self._training.steps:  # Another optimizer has taken its turn in this step.
            return
        self._sampled_step = self._training.steps
        self._sample(self._sampled_step, models)
        if self._suspects:
            self._line = self._line or current_line()
        self._report_those_since(self._sampled_step - _STEPS)

    def at_the_end(self, models: Models) -> None:
        self._suspects = {key: each for key, each in self._suspects.items() if key not in models.optimized}
        self._report_those_since(self._training.steps)

    def _sample(self, step: int, models: Models) -> None:
        if len(self._once_optimized) < _MOST_REMEMBERED:
            self._once_optimized.update(models.optimized)
        left_out = [
            parameter
            for key, (parameter, module, _) in models.parameters.items()
            if key not in self._once_optimized and key not in models.optimized and _is_trained(parameter, module)
        ]
        if left_out:
            twins = _twins_of_trained_models(models)
            left_out = [each for each in left_out if id(models.root(models.owner(each))) not in twins]
        if not left_out or _optimizes_copies(models):
            self._suspects = {}
            return
        rows = tensors.samples([*left_out, *map(tensors.gradient_of, left_out)])
        suspects = {}
        for parameter, values, gradient in zip(left_out, rows, rows[len(left_out) :], strict=False):
            suspect = self._suspects.get(id(parameter))
            if suspect is None:
                suspect = _Suspect(models.name(parameter), step, values.tobytes(), gradient.tobytes())
            elif suspect.values != values.tobytes():  # Rounding may hide the same update of its neighbours.
                self.stop()
            elif suspect.gradient != gradient.tobytes():
                suspect = replace(suspect, gets_gradients=True)
            suspects[id(parameter)] = suspect
        self._suspects = suspects

    def _report_those_since(self, step: int) -> None:
        found = [each for each in self._suspects.values() if each.gets_gradients and each.step <= step]
        if not found:
            return
        text = (
            f"gradients reach {some_of([each.name for each in found])}, which no optimizer has ({self._line}), so "
            "they never learn. Make the optimizer last, after replacing, adding or sharding any layer, and use an "
            "nn.ModuleList or nn.ParameterList instead of a list. To freeze a layer, call its "
            "`requires_grad_(False)`."
        )
        self._report(min(each.step for each in found), text)


def _is_trained(parameter: Any, module: Any) -> bool:
    return parameter.requires_grad and tensors.gradient_of(parameter) is not None and module.training


def _twins_of_trained_models(models: Models) -> set[int]:
    """Return the ids of the models that no optimizer trains, and that are built like one which is trained."""
    roots = {}
    shapes = defaultdict(list)
    trained = set()
    for key, (parameter, module, name) in models.parameters.items():
        root = models.root(module)
        roots[id(root)] = root
        shapes[id(root)].append((name, tuple(parameter.size())))
        if key in models.optimized and tensors.gradient_of(parameter) is not None:
            trained.add(id(root))
    builds = {key: (type(root), sorted(shapes[key])) for key, root in roots.items()}
    trained_builds = [builds[key] for key in trained]
    return {key for key, build in builds.items() if key not in trained and build in trained_builds}


def _optimizes_copies(models: Models) -> bool:
    """Return whether an optimizer steps tensors of no module, such as master weights or a flat shard."""
    loose = [each for key, each in models.optimized.items() if key not in models.parameters]
    return any(tensors.gradient_of(each) is not None and each.numel() > 1 for each in loose)
