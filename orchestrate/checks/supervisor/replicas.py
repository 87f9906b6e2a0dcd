"""`replicas_differ`: compares the ranks' samples of one DDP model."""

import array
import base64
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from orchestrate.checks.reports import PATIENCE, Weights
from orchestrate.runs.records import Finding
from orchestrate.util.words import numbered, some_of

# Unlike GPUs or thread counts may round an update differently. That stays below this share of a parameter's size.
_ROUNDING = 1e-6
# Local SGD steps under no_sync, and shows itself only when it first averages the weights.
_PATIENCE_UNDER_NO_SYNC = 1000
_LEAST_UNDER_NO_SYNC = 16
_MOST_INCOMPLETE = 200

_BYPASSED = (
    "No forward pass went through the wrapper, so no gradients were averaged. Call the wrapped model, and not its "
    "`.module`, the model from before wrapping, or another method than `forward`."
)
_NO_SYNC = (
    "Every forward pass of a step ran under `no_sync`, so no gradients were averaged. Run the last forward and "
    "backward pass of each step outside it."
)
_LATE = (
    "DDP averages only what was trainable when it wrapped the model. Wrap it again after unfreezing or adding a layer."
)
_OTHER = (
    "Every rank must clip, schedule, load and step in the same way: look for such code under `if rank == 0`. If some "
    "parameters get no gradient, DDP averages none unless it has `find_unused_parameters=True`."
)


@dataclass(frozen=True)
class _Difference:
    """The ranks first differed like this, and have differed in each sample since."""

    step: int
    ranks: list[int]  # A minority, if there is one. Otherwise all.
    is_minority: bool
    names: list[str]
    are_late: bool  # All of those were frozen or missing when the model was wrapped.
    sync: str
    line: str

    @property
    def fix(self) -> str:
        if self.sync == "bypassed":
            return _BYPASSED
        if self.sync == "no_sync":
            return _NO_SYNC
        return _LATE if self.are_late else _OTHER


class Replicas:
    def __init__(self) -> None:
        self._samples: dict[int, dict[int, Weights]] = {}  # By the step, and then by the rank.
        self._described: dict[int, Weights] = {}  # The latest sample that had names, by the one rank that sends them.
        self._difference: _Difference | None = None
        self._latest_step = 0
        self._is_exempt = False

    def add(self, rank: int, weights: Weights) -> Finding | None:
        self._is_exempt |= weights.is_exempt
        if self._is_exempt:
            return None
        if weights.names is not None:
            self._described[rank] = weights
        elif rank in self._described:  # That rank may be ahead of the others, so each sample keeps its own names.
            described = self._described[rank]
            weights = replace(weights, names=described.names, late=described.late, line=described.line)
        sample = self._samples.setdefault(weights.step, {})
        sample[rank] = weights
        if len(self._samples) > _MOST_INCOMPLETE:  # Some rank has stopped reporting.
            del self._samples[min(self._samples)]
        if len(sample) < weights.group.size:
            return None
        # Ranks that sample by time take different steps, and those that not all have taken stay incomplete.
        self._samples = {step: each for step, each in self._samples.items() if step > weights.step}
        self._compare(weights.step, sample)
        return self._finding(PATIENCE, _PATIENCE_UNDER_NO_SYNC)

    def at_the_end(self) -> Finding | None:
        return self._finding(0, _LEAST_UNDER_NO_SYNC)

    def _compare(self, step: int, sample: Mapping[int, Weights]) -> None:
        self._latest_step = step
        usual, count = Counter(weights.sums for weights in sample.values()).most_common(1)[0]
        places = {rank: _differing(usual, weights.sums) for rank, weights in sample.items() if weights.sums != usual}
        odd = sorted(rank for rank, differing in places.items() if differing)
        if not odd:
            self._difference = None
        elif self._difference is None:
            is_minority = 2 * count > len(sample)
            ranks = odd if is_minority else sorted(sample)
            described = max(sample.values(), key=lambda weights: weights.names is not None)
            names = [name for place, name in enumerate(described.names or ()) if place in places[odd[0]]]
            are_late = bool(names) and set(names) <= set(described.late or ())
            sync = sample[odd[0]].sync
            self._difference = _Difference(step, ranks, is_minority, names, are_late, sync, described.line)
        elif self._difference.sync == "averaged" and sample[odd[0]].sync != "averaged":
            # A rank watches the forward passes only around its samples, so it may have learnt the cause later.
            self._difference = replace(self._difference, sync=sample[odd[0]].sync)

    def _finding(self, patience: int, patience_under_no_sync: int) -> Finding | None:
        difference = self._difference
        if difference is None or self._is_exempt:
            return None
        if difference.sync == "no_sync":
            patience = patience_under_no_sync
        if self._latest_step - difference.step < patience:
            return None
        who = f"between {numbered('rank', difference.ranks)}"
        if difference.is_minority:
            who = f"between {numbered('rank', difference.ranks)} and the others"
        when = f"since step {difference.step}" if difference.step else "from the start"
        what = some_of(difference.names) or "a parameter"
        message = f"{when}, DDP's copies of {what} have differed {who}, so they train apart ({difference.line})."
        return Finding("replicas_differ", difference.step, difference.ranks, f"{message} {difference.fix}")


def _differing(one: str, other: str) -> set[int]:
    """Return the places of the parameters that differ by more than rounding. A NaN is another check's business."""
    ours = array.array("f", base64.b64decode(one))
    theirs = array.array("f", base64.b64decode(other))
    if len(ours) != len(theirs):  # Some ranks have frozen other layers, so the places do not correspond.
        return set()
    places = set()
    for place in range(len(ours) // 2):
        gap = abs(ours[2 * place] - theirs[2 * place])
        size = max(ours[2 * place + 1], theirs[2 * place + 1])
        if math.isfinite(gap) and gap > _ROUNDING * size:
            places.add(place)
    return places
