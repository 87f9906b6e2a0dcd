"""Decides which call of Lightning's `fit` or the Trainer's `train` resumes from which point.

After an interruption the program starts again from its top, and may skip what it has finished, so the order of its
calls proves nothing. A call that is not within a loop is known by its lines. One within a loop needs evidence that it
is the same turn: a folder or hyperparameters of its own, or the same seed and the same first batch.
"""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from orchestrate.integrations import common
from orchestrate.integrations.resume import points, traits
from orchestrate.integrations.resume.data_place import DataPlace
from orchestrate.integrations.resume.points import Loaded, ResumePoint
from orchestrate.integrations.resume.traits import Traits
from orchestrate.runs.folder import shown
from orchestrate.training import lookups
from orchestrate.util import caveats

MEASURED_LATE = {traits.OPTIMIZER, traits.DATA}
# A call that is known by its lines may take its folder from the clock, or draw its seed. It cannot change these.
_ESSENTIAL = {traits.LINES, traits.RANKS, traits.SHAPES, traits.LIMITS}
_ALIKE = "the program runs trainings that cannot be told apart"


@dataclass
class Call:
    """What is known of the call. Its traits grow as the framework sets the training up."""

    traits: Traits
    origin: str  # The job and the code that run it.
    is_in_loop: bool
    seed: int | None
    argument: str  # The name under which a program passes a checkpoint.
    turn: str | None = None  # The loops' values, if each shows in a folder or a hyperparameter.
    named: str | None = None  # The checkpoint that the program has passed.
    named_step: int = 0

    def names(self, checkpoint: os.PathLike[str]) -> bool:
        if not self.named or not lookups.exists(checkpoint):
            return False
        return os.path.realpath(self.named) == os.path.realpath(checkpoint)

    def differences(self, point: ResumePoint) -> list[str]:
        if point.identity.keys() - self.traits.keys() - MEASURED_LATE:
            return ["its framework"]
        if not points.has_what_it_needs(point):
            return ["its best checkpoint, which is gone or replaced"]
        differences = traits.differences(self.traits, point.identity)
        if self.names(point.path):  # A program may call from another line once it finds a checkpoint.
            return [name for name in differences if name != traits.LINES]
        if point.origin != self.origin or self.is_in_loop or point.is_in_loop:
            return differences
        if point.is_periodic:  # The program may have carried on from its own checkpoint, in a way of its own.
            return [name for name in differences if name != traits.FOLDER]
        return [name for name in differences if name in _ESSENTIAL]

    def needs_evidence(self, point: ResumePoint) -> bool:
        if point.had_twin:
            return True
        if not (self.is_in_loop or point.is_in_loop):
            return False
        return self.turn is None or (point.has_rank_files and point.turn != self.turn)


@dataclass
class Chooser:
    """All ranks of the team call the same methods. The first of them reads the points."""

    team: common.Team
    call: Call
    used: set[str]  # The names of the points that this attempt has written or resumed from.
    outdated: list[ResumePoint] = field(default_factory=list)  # The call's own, but older than the one it names.
    unmatched_warnings: set[str] = field(default_factory=set)  # About the points of other calls.

    def choose_early(self) -> ResumePoint | None:
        """Return the furthest point that may be this call's, if it needs no peek at the optimizers or the data."""
        fitting = [point for point in self._usable() if not self.call.differences(point)]
        chosen = None
        if fitting and fitting[0].origin == self.call.origin and not self.call.needs_evidence(fitting[0]):
            chosen = fitting[0]
        return self.team.from_first(chosen)

    def choose(self, peek_at_data: Callable[[], tuple[Traits, DataPlace]]) -> ResumePoint | None:
        """`peek_at_data` runs the program's code ahead of its time, so it is called only where all else agrees."""
        call = self.call
        usable = self._usable()
        self._warn_of_unrecorded()
        data = None
        if self.team.from_first(any(set(call.differences(point)) <= {traits.DATA} for point in usable)):
            measured, data = peek_at_data()
            call.traits |= measured
        judged = [(point, call.differences(point), call.needs_evidence(point)) for point in usable]
        for point, differences, needs_evidence in self.team.from_first(judged):
            if data and needs_evidence and not differences:
                differences = self._lack_of_evidence(point, data)
            if not differences:
                return point
            if self.team.rank == 0:
                self._reject(point, differences)
        return None

    def withdraw_warning(self, point: ResumePoint) -> None:
        caveats.withdraw(self._unmatched(point))

    def note_move(self, point: ResumePoint, moved: ResumePoint) -> None:
        if self._unmatched(point) in caveats.so_far():
            self.withdraw_warning(point)
            self.unmatched_warnings.add(self._unmatched(moved))
            caveats.add(self._unmatched(moved))

    def _usable(self) -> list[ResumePoint]:
        """Return the points that some call may resume from, the furthest first."""
        if self.team.rank != 0:
            return []
        usable = []
        self.outdated = []
        for point in points.recorded()[0]:
            if point.name in self.used:
                continue
            if point.is_periodic and (point.origin != self.call.origin or not points.is_unchanged(point)):
                points.retire(point)
            elif not points.is_unchanged(point):
                caveats.warn(f"{shown(point.path)}, which was saved at an interruption, is gone")
                points.retire(point)
            elif self.call.named_step <= point.step:
                usable.append(point)
            elif not (self.call.differences(point) or self.call.needs_evidence(point)):
                self.outdated.append(point)
        return usable

    def _lack_of_evidence(self, point: ResumePoint, data: DataPlace) -> list[str]:
        if point.had_twin or not point.has_rank_files:
            return [_ALIKE]
        if self.team.from_first(point.seed != self.call.seed):
            return ["its seed"]
        saved = Loaded(point, self.team.rank).content["data"]
        contents, description = data.describe()
        is_alike = contents == saved.contents and (description == saved.description or not point.needs_same_paths)
        if all(self.team.gather(is_alike)) and data.has_first_batch(saved):
            return []
        return [traits.DATA]

    def _reject(self, point: ResumePoint, differences: list[str]) -> None:
        """The interrupted call may yet come, and then takes the warning back. So only the job's result shows that."""
        if self.call.names(point.path):
            caveats.warn(
                f"the program resumes from {shown(point.path)}, which may have been saved for another training"
            )
        elif point.is_periodic:
            return
        elif differences == [_ALIKE]:
            caveats.warn(self._unused(point.path, _ALIKE))
        else:
            self.unmatched_warnings.add(self._unmatched(point))
            caveats.add(*self.unmatched_warnings)
            if traits.LINES not in differences:
                text = f"this training is not the one that saved {shown(point.path)}. It differs in "
                print(text + ", ".join(differences), file=sys.stderr)

    def _warn_of_unrecorded(self) -> None:
        if self.team.rank != 0:
            return
        for checkpoint in points.recorded()[1]:
            if not self.call.names(checkpoint):
                caveats.warn(self._unused(checkpoint, "nothing records which training it belongs to"))

    def _unmatched(self, point: ResumePoint) -> str:
        return self._unused(point.path, "none was shown to be the one that was interrupted")

    def _unused(self, checkpoint: os.PathLike[str], reason: str) -> str:
        return (
            f"no training resumed from {checkpoint}, as {reason}. Each starts as the program says. "
            f"To resume from it, give it to the right one as {self.call.argument}="
        )
