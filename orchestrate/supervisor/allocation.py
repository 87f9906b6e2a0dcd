"""What the supervisor needs from the backend on which its job runs."""

import socket
from abc import ABC, abstractmethod

from orchestrate.runs.folder import AttemptFolder
from orchestrate.runs.records import Stop


class Allocation(ABC):
    job_id: str
    time_limit_s: float | None = None  # The supervisor has to enforce it.
    guards_are_children = False  # Then a signal can tell them of a new instruction at once.

    @abstractmethod
    def start(self, folder: AttemptFolder, listener: socket.socket) -> dict[int, list[int]]:
        """Start the guards. Return each child process, with the ranks that end with it."""

    def settle(self, stop: Stop) -> tuple[Stop, bool]:
        """Return the true reason for a stop, and whether the job will be started again."""
        return stop, False

    def requeue(self) -> None:
        """This is called once the verdict is on record, if `settle` said that the job starts again."""
        return
