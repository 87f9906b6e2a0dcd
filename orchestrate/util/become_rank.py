"""Every helper imports this as it starts, so it imports nothing of ours."""

from typing import Any


class BecomeRank(BaseException):
    """Carries a rank up to the top of engine.py, so that Python itself runs and ends the user's program.

    On its way it passes the frames that the rank has inherited from the queue, the supervisor and the guard. So no
    `with` or `finally` that undoes anything may enclose the start of a supervisor, a guard or a rank.
    """

    def __init__(self, rank: Any) -> None:
        self.rank = rank
