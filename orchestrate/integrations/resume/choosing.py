"""Decides which call of Lightning's `fit` or the Trainer's `train` resumes from which record.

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
from orchestrate.integrations.resume.points import Loaded, Stop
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

    def differences(self, stop: Stop) -> list[str]:
        if stop.identity.keys() - self.traits.keys() - MEASURED_LATE:
            return ["its framework"]
        if not points.has_what_it_needs(stop):
            return ["its best checkpoint, which is gone or replaced"]
        differences = traits.differences(self.traits, stop.identity)
        if self.names(stop.path):  # A program may call from another line once it finds a checkpoint.
            return [name for name in differences if name != traits.LINES]
        if stop.origin != self.origin or self.is_in_loop or stop.is_in_loop:
            return differences
        if stop.is_periodic:  # The program may have carried on from its own checkpoint, in a way of its own.
            return [name for name in differences if name != traits.FOLDER]
        return [name for name in differences if name in _ESSENTIAL]

    def needs_evidence(self, stop: Stop) -> bool:
        if stop.had_twin:
            return True
        if not (self.is_in_loop or stop.is_in_loop):
            return False
        return self.turn is None or (stop.has_rank_files and stop.turn != self.turn)


@dataclass
class Chooser:
    """All ranks of the team call the same methods. The first of them reads the records."""

    team: common.Team
    call: Call
    used: set[str]  # A call of this attempt has written or resumed from the stops of these names.
    outdated: list[Stop] = field(default_factory=list)  # This call's, where the program has named a later checkpoint.
    passed_over: set[str] = field(default_factory=set)  # These warnings are of the stops of other calls.

    def choose_early(self) -> Stop | None:
        """Return the furthest stop that may be this call's, if it needs no look at the optimizers or the data."""
        fitting = [stop for stop in self._usable() if not self.call.differences(stop)]
        chosen = None
        if fitting and fitting[0].origin == self.call.origin and not self.call.needs_evidence(fitting[0]):
            chosen = fitting[0]
        return self.team.from_first(chosen)

    def choose(self, look_at_data: Callable[[], tuple[Traits, DataPlace]]) -> Stop | None:
        """`look_at_data` runs the program's code ahead of its time, so it is called only where all else agrees."""
        call = self.call
        usable = self._usable()
        self._warn_of_unrecorded()
        data = None
        if self.team.from_first(any(set(call.differences(stop)) <= {traits.DATA} for stop in usable)):
            measured, data = look_at_data()
            call.traits |= measured
        judged = [(stop, call.differences(stop), call.needs_evidence(stop)) for stop in usable]
        for stop, differences, needs_evidence in self.team.from_first(judged):
            if data and needs_evidence and not differences:
                differences = self._lack_of_evidence(stop, data)
            if not differences:
                return stop
            if self.team.rank == 0:
                self._pass_over(stop, differences)
        return None

    def withdraw_warning(self, stop: Stop) -> None:
        caveats.withdraw(self._unmatched(stop))

    def note_move(self, stop: Stop, moved: Stop) -> None:
        if self._unmatched(stop) in caveats.so_far():
            self.withdraw_warning(stop)
            self.passed_over.add(self._unmatched(moved))
            caveats.add(self._unmatched(moved))

    def _usable(self) -> list[Stop]:
        """Return the records that some call may resume from, the furthest first."""
        if self.team.rank != 0:
            return []
        usable = []
        self.outdated = []
        for stop in points.recorded()[0]:
            if stop.name in self.used:
                continue
            if stop.is_periodic and (stop.origin != self.call.origin or not points.is_unchanged(stop)):
                points.retire(stop)
            elif not points.is_unchanged(stop):
                caveats.warn(f"{shown(stop.path)}, which was saved at an interruption, is gone")
                points.retire(stop)
            elif self.call.named_step <= stop.step:
                usable.append(stop)
            elif not (self.call.differences(stop) or self.call.needs_evidence(stop)):
                self.outdated.append(stop)
        return usable

    def _lack_of_evidence(self, stop: Stop, data: DataPlace) -> list[str]:
        if stop.had_twin or not stop.has_rank_files:
            return [_ALIKE]
        if self.team.from_first(stop.seed != self.call.seed):
            return ["its seed"]
        saved = Loaded(stop, self.team.rank).content["data"]
        contents, description = data.describe()
        is_alike = contents == saved.contents and (description == saved.description or not stop.needs_same_paths)
        if all(self.team.gather(is_alike)) and data.has_first_batch(saved):
            return []
        return [traits.DATA]

    def _pass_over(self, stop: Stop, differences: list[str]) -> None:
        """The interrupted call may yet come, and then takes the warning back. So only the job's result shows that."""
        if self.call.names(stop.path):
            caveats.warn(f"the program resumes from {shown(stop.path)}, which may have been saved for another training")
        elif stop.is_periodic:
            return
        elif differences == [_ALIKE]:
            caveats.warn(self._unused(stop.path, _ALIKE))
        else:
            self.passed_over.add(self._unmatched(stop))
            caveats.add(*self.passed_over)
            if traits.LINES not in differences:
                text = f"this training is not the one that saved {shown(stop.path)}. It differs in "
                print(text + ", ".join(differences), file=sys.stderr)

    def _warn_of_unrecorded(self) -> None:
        if self.team.rank != 0:
            return
        for checkpoint in points.recorded()[1]:
            if not self.call.names(checkpoint):
                caveats.warn(self._unused(checkpoint, "nothing records which training it is of"))

    def _unmatched(self, stop: Stop) -> str:
        return self._unused(stop.path, "none was shown to be the one that was interrupted")

    def _unused(self, checkpoint: os.PathLike[str], reason: str) -> str:
        return (
            f"no training resumed from {checkpoint}, as {reason}. Each starts as the program says. "
            f"To resume from it, give it to the right one as {self.call.argument}="
        )
