"""Runs in an allocation's queue: its keepers, and which of them serves each launch on each node."""

import contextlib
import itertools
import subprocess
import tempfile
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

from orchestrate.backends.held import keeper_start
from orchestrate.backends.held.granted import Granted
from orchestrate.backends.held.messages import Order
from orchestrate.backends.held.node_watch import NodeWatch
from orchestrate.runs import files
from orchestrate.runs.folder import RunFolder
from orchestrate.util import channels, system
from orchestrate.util.channels import Channel, Message
from orchestrate.util.words import how_ended

_LAST_LINES = 12


class Keeper:
    """The srun that stands for a keeper."""

    def __init__(self, granted: Granted, node: str, order: Order, job: list[int], setup: list[str]) -> None:
        self.node = node
        self.is_ready = False
        self._is_lost = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - It lasts as long as the keeper.
        self._srun = subprocess.Popen(
            [*granted.srun(node), *keeper_start.command(order, job, setup)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=order.cwd,
            env=order.env,
            umask=order.umask,
            preexec_fn=lambda: system.set_soft_limits(order.limits),  # srun passes its own on.
        )
        assert self._srun.stdin
        assert self._srun.stdout
        self.channel = Channel(self._srun.stdout.fileno(), self._srun.stdin.fileno())

    def send(self, **message: Any) -> None:
        if self._srun.stdin and not self._srun.stdin.closed:
            self.channel.send(**message)

    def dismiss(self) -> None:
        """A keeper ends with its input."""
        assert self._srun.stdin
        self.is_ready = False
        with contextlib.suppress(OSError):
            self._srun.stdin.close()

    def give_up(self) -> None:
        """Its node is lost, which its srun would never notice."""
        self._is_lost = True
        self.is_ready = False
        self._srun.kill()

    def output(self) -> list[str]:
        return channels.said_in(self._log)

    def finish(self) -> str:
        """Call this once its output has ended. Return how it has, with its last words."""
        self.dismiss()
        self._srun.wait()
        assert self._srun.stdout
        self._srun.stdout.close()
        said = self.output()[-_LAST_LINES:]
        self._log.close()
        if self._is_lost:
            return f"its node {self.node} no longer answers"
        return "\n  ".join(
            [f"the step that starts its processes on {self.node} {how_ended(self._srun.returncode)}", *said]
        )


@dataclass(eq=False)
class Seat:
    """A launch's place on one node. It has its keeper once that is ready, or else a problem."""

    id: int
    run: RunFolder
    new: Keeper | None  # The launch's own, until it is known whether an older one will do.
    setting: Message = field(default_factory=dict)
    asked: Keeper | None = None  # An older keeper, which is making up its mind.
    keeper: Keeper | None = None
    problem: str = ""


class Keepers:
    def __init__(self, granted: Granted) -> None:
        self._granted = granted
        self.all: list[Keeper] = []  # The oldest comes first.
        self._seats: dict[tuple[Hashable, str], Seat] = {}
        self._ids = itertools.count()
        self._watches: dict[str, NodeWatch] = {}

    def seat(self, launch: Hashable, node: str, order: Order, job: list[int], setup: list[str]) -> Seat:
        """All jobs of a launch that have the same `setup` share it."""
        seat = self._seats.get((launch, node))
        if seat is None or seat.problem:
            seat = self._seats[launch, node] = Seat(next(self._ids), RunFolder(order.run), None)
            try:
                seat.new = Keeper(self._granted, node, order, job, setup)
                self.all.append(seat.new)
                self._watch(node)
            except OSError as error:
                seat.problem = f"srun cannot be started on {self._granted.first_node}: {error}"
        return seat

    def _watch(self, node: str) -> None:
        if node != self._granted.first_node and node not in self._watches:
            self._watches[node] = NodeWatch(self._granted.id, node)

    def listen(self) -> list[tuple[Keeper, Message]]:
        """Return the messages about jobs. A keeper that has ended has a last one, with `is_gone`."""
        found = []
        for keeper in list(self.all):
            for message in keeper.channel.receive():
                if "key" in message:
                    found.append((keeper, message))
                else:
                    self._note(keeper, message)
            if keeper.channel.is_closed:
                self.all.remove(keeper)
                problem = keeper.finish()
                self._note_end(keeper, problem)
                found.append((keeper, {"is_gone": problem}))
        return found

    def _note(self, keeper: Keeper, message: Message) -> None:
        for seat in self._seats.values():
            if seat.new is keeper and "setting" in message:
                seat.setting = message["setting"]
                self._offer(seat)
            elif seat.asked is keeper and message.get("offer") == seat.id:
                self._take_answer(seat, message["serves"])
            elif seat.new is keeper and "ready" in message:
                keeper.is_ready = True
                seat.keeper = keeper
                seat.new = None

    def _offer(self, seat: Seat) -> None:
        assert seat.new
        if said := seat.new.output():  # The `setup` lines have printed this.
            files.append(seat.run.queue_log, "\n".join(said))
        older = [each for each in self.all if each.node == seat.new.node and each.is_ready]
        if older:
            seat.asked = older[-1]
            seat.asked.send(offer=seat.id, setting=seat.setting)
        else:
            seat.new.send(stay=seat.id)

    def _take_answer(self, seat: Seat, serves: bool) -> None:
        if seat.new and serves:
            seat.keeper = seat.asked
            seat.new.dismiss()
            seat.new = None
        elif seat.new:
            seat.new.send(stay=seat.id)
        seat.asked = None

    def _note_end(self, keeper: Keeper, problem: str) -> None:
        for seat in self._seats.values():
            if seat.asked is keeper:
                self._take_answer(seat, serves=False)
            elif keeper in (seat.new, seat.keeper):
                seat.new = seat.keeper = None
                seat.problem = problem

    def keep_only(self, launches: Collection[Hashable]) -> None:
        """Dismiss each keeper that none of these launches needs, other than the latest of its node."""
        for key in [key for key in self._seats if key[0] not in launches]:
            seat = self._seats.pop(key)
            if seat.keeper:
                seat.keeper.send(forget=seat.id)
        needed = {each for seat in self._seats.values() for each in (seat.new, seat.asked, seat.keeper)}
        newcomers = {seat.new.node for seat in self._seats.values() if seat.new and seat.setting and not seat.asked}
        latest = {each.node: each for each in self.all if each.is_ready and each.node not in newcomers}
        for keeper in self.all:
            if keeper not in needed and latest.get(keeper.node) is not keeper:
                keeper.dismiss()

    def beat(self) -> None:
        for keeper in self.all:
            if keeper.is_ready:
                keeper.send(is_alive=True)
        self._check_nodes()

    def _check_nodes(self) -> None:
        for node, watch in list(self._watches.items()):
            watch.beat()
            for keeper in self.all:
                if keeper.node == node and watch.node_is_lost:
                    keeper.give_up()
            if watch.node_is_lost or watch.has_ended:
                self._watches.pop(node).close()
        for keeper in self.all:
            if keeper.is_ready:
                with contextlib.suppress(OSError):
                    self._watch(keeper.node)

    def dismiss_all(self) -> None:
        for keeper in self.all:
            keeper.dismiss()
        for watch in self._watches.values():
            watch.close()
