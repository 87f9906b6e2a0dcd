"""Runs in an allocation's queue: one job, from the choice of its nodes to its end.

The job's further nodes lease their GPUs first. Only then does its first node start the supervisor, so that a job which
finds a GPU in use has done nothing yet, and can wait again.
"""

import signal
from dataclasses import dataclass
from enum import Enum, auto

from orchestrate.backends.held.keepers import Keeper, Seat
from orchestrate.backends.held.messages import Needs, Part, Peer
from orchestrate.runs import files
from orchestrate.util.channels import Message


class Phase(Enum):
    """A job only moves down this list."""

    WAITING_FOR_KEEPERS = auto()
    LEASING = auto()
    RUNNING = auto()
    OVER = auto()


@dataclass(frozen=True)
class Place:
    node: str
    gpus_on_node: int
    seat: Seat


class PlacedJob:
    def __init__(self, key: int, job: list[int], needs: Needs, places: list[Place]) -> None:
        self.key = key
        self.job = job
        self.needs = needs
        self.nodes = [place.node for place in places]
        self.phase = Phase.WAITING_FOR_KEEPERS
        self.busy_node: str | None = None  # The job has to wait again, as GPUs of this node are in use.
        self.problem = ""
        self.was_warned = False
        self._places = places
        self._keepers: list[Keeper] = []
        self._peers: dict[int, Peer] = {}

    def advance(self) -> None:
        if self.phase is Phase.WAITING_FOR_KEEPERS:
            self._lease_if_ready()
        if self.phase is Phase.LEASING and len(self._peers) == len(self._places) - 1:
            self.phase = Phase.RUNNING
            self._start(0, [self._peers[index] for index in sorted(self._peers)])

    def _lease_if_ready(self) -> None:
        seats = [place.seat for place in self._places]
        if problems := [seat.problem for seat in seats if seat.problem]:
            self.problem = problems[0]
            self.end()
        elif all(seat.keeper for seat in seats):
            self._keepers = [seat.keeper for seat in seats if seat.keeper]
            self.phase = Phase.LEASING
            for index in range(1, len(seats)):
                self._start(index, None)

    def _start(self, index: int, peers: list[Peer] | None) -> None:
        place = self._places[index]
        gpus = self.needs.gpus[index]
        part = Part(self.key, place.seat.id, self.job, gpus, self.needs.sharers, place.gpus_on_node, peers)
        self._keepers[index].send(start=part)

    def hear(self, keeper: Keeper, message: Message) -> None:
        """Once the job runs, its supervisor finds out by itself what has become of its other nodes."""
        if keeper not in self._keepers or self.phase is Phase.OVER:
            return
        index = self._keepers.index(keeper)
        if "peer" in message:
            self._peers[index] = files.decode(Peer, message["peer"])
        elif index == 0 or self.phase is Phase.LEASING:
            self.problem = message.get("problem") or message.get("is_gone") or ""
            if "is_busy" in message:
                self.busy_node = keeper.node
            elif "has_ended" in message and index:
                self.problem = f"the process that was to start its ranks on {keeper.node} was killed"
            self.end()

    def signal(self, signum: int) -> None:
        self._keepers[0].send(key=self.key, signal=signum)

    def end(self) -> None:
        self.phase = Phase.OVER
        for keeper in self._keepers[1:]:
            keeper.send(key=self.key, signal=signal.SIGKILL)
