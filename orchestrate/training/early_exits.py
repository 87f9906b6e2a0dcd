"""What a loader knows of epochs that the program leaves early, as with `islice` or `break`.

The loader cannot see the program's limit, which would count anew from a resume. So it goes by the earlier epochs,
and checks against the later ones that it was right.
"""

import os
import warnings
from dataclasses import dataclass, field

from orchestrate.training import fingerprints, group
from orchestrate.util import environment

WHOLE = None  # In place of a length: the epoch ran to its end.


@dataclass
class EarlyExits:
    lengths: list[int | None] = field(default_factory=list)  # Where epochs have ended. Two different ones are enough.
    _resumed_at: int | None = None  # The position from which the resumed epoch ran.
    _limit: int | None = None
    _is_taken_as_ended: bool = False
    _since_resume: list[tuple[int, int | None]] = field(default_factory=list)  # Each epoch's position and length.

    def resume(self, position: int, is_taken_as_ended: bool) -> None:
        self._resumed_at = position
        self._is_taken_as_ended = is_taken_as_ended
        self._since_resume = []
        self._limit = None
        if position and len(self.lengths) == 1 and self.lengths[0] is not WHOLE and position <= self.lengths[0]:
            self._limit = self.lengths[0]

    def has_reached_limit(self, position: int) -> bool:
        """Return whether the resumed epoch must end here, as all epochs before it did."""
        return self._limit is not None and not self._since_resume and position >= self._limit

    def note_end(self, position: int, is_whole: bool) -> None:
        length = WHOLE if is_whole else position
        if length not in self.lengths:
            self.lengths = [*self.lengths[:1], length]
        if self._resumed_at is not None:
            self._since_resume.append((position, length))
        if self._is_taken_as_ended and is_whole:
            self._fail("the checkpoint was saved after a `break`, and the rest of that epoch was skipped")
        self._is_taken_as_ended = False

    def check(self) -> None:
        """Call it when another epoch is under way. Until then, the last one may have been cut by the training's end."""
        if not self._resumed_at or len(self._since_resume) < 2:
            return
        (position, resumed), (_, following) = self._since_resume[:2]
        if self._limit is not None:
            is_wrong = following != self._limit
        else:
            has_counted_anew = resumed is WHOLE or position - self._resumed_at == following
            is_wrong = following is not WHOLE and position > following and has_counted_anew
        self._resumed_at = None
        if is_wrong:
            self._fail("the program leaves epochs early, and the resumed one did not end where it would have")

    def _fail(self, reason: str) -> None:
        differs(f"{reason}; save between epochs, or before leaving the loop")


def differs(reason: str) -> None:
    """Fail the job. Outside a launch nothing could overrule that, so there it is a warning."""
    if environment.JOB_DIR in os.environ:
        fingerprints.require_same([f"the place in the data ({reason})"], None)
    elif group.position()[0] == 0:
        warnings.warn(f"this loader's batches differ from an uninterrupted job's: {reason}.", stacklevel=2)
