"""Runs in an allocation's queue: one command that has connected, and its jobs that have yet to start."""

import contextlib
import os
import time
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrate.backends.held.messages import Needs, Order
from orchestrate.runs import files, heartbeats, ledger
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State, Verdict
from orchestrate.util.channels import Channel
from orchestrate.util.errors import Refused
from orchestrate.util.system import ProcessId

_PLANNING_S = 300  # A command that has connected keeps the allocation for this long, though it has no job there yet.


@dataclass(eq=False)
class Line:
    """Jobs of one submission that need the same."""

    launch: "Launch"
    order: Order
    needs: Needs
    jobs: deque[list[int]]

    @property
    def run(self) -> RunFolder:
        assert self.launch.run
        return self.launch.run

    @property
    def conditions(self) -> tuple[object, ...]:
        """Return what decides whether two lines may have the same keepers."""
        return self.launch, self.order.package, tuple(self.needs.setup), frozenset(self.order.env.items())

    def end(self, job: list[int], verdict: Verdict) -> None:
        """This does nothing to a job that has its verdict."""
        with contextlib.suppress(OSError, Refused):  # The disk is full, or the run folder is gone.
            ledger.end_own(self.run, self.run.submitted(*job), verdict)


class Launch:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.run: RunFolder | None = None
        self.lines: list[Line] = []
        self.is_detached = False
        self.stopped_because = ""
        self._heartbeat: Path | None = None
        self._explained = ""
        self._connected_at = time.monotonic()

    @property
    def is_planning(self) -> bool:
        is_recent = time.monotonic() < self._connected_at + _PLANNING_S
        return self.run is None and is_recent and not self.channel.is_closed

    @property
    def waiting(self) -> int:
        return sum(len(line.jobs) for line in self.lines)

    def accept(self, order: Order) -> None:
        self.run = self.run or RunFolder(order.run)  # A command has one run.
        self._heartbeat = heartbeats.add(self.run, heartbeats.Heartbeat(ProcessId.own(), is_driver=False))
        bare = replace(order, groups=[])
        self.lines += [Line(self, bare, group.needs, deque(group.jobs)) for group in order.groups]
        if self.stopped_because:  # A trial was being planned meanwhile.
            self.end_waiting(self.stopped_because)

    def beat(self) -> None:
        if self._heartbeat:
            with contextlib.suppress(OSError):
                os.utime(self._heartbeat)

    def explain_wait(self, text: str) -> None:
        """The console shows the text. An empty one says that the wait is over."""
        if self.run and text != self._explained:
            self._explained = text
            with contextlib.suppress(OSError):
                files.write_bytes(self.run.waiting, os.fsencode(text))

    def end_waiting(self, reason: str) -> None:
        self.stopped_because = reason
        for line in self.lines:
            while line.jobs:
                line.end(line.jobs.popleft(), never_started(reason))


def never_started(reason: str) -> Verdict:
    return Verdict(State.CANCELLED, note=f"{reason} before it started")
