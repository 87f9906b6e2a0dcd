"""Runs in the guard: judges its rank's progress by two standards.

A job is reported when its main threads have not *advanced*. It is ended only when there is no sign of *work* at all.
Every sign is one of work. Which signs are an advance depends on the main thread's situation.
"""

import time
from collections.abc import Callable
from enum import Enum, Flag, auto
from typing import Any

from orchestrate.job.guard import loops
from orchestrate.job.guard.descendants import BUSY_BYTES, BUSY_CPU_SHARE, Usage
from orchestrate.job.guard.loops import Loop
from orchestrate.job.guard.rank_watch import RankWatch, collective_of
from orchestrate.job.messages import Link, ProgressReport
from orchestrate.job.rank import probe
from orchestrate.util import procfs, stacks
from orchestrate.util.stacks import Frame

_BUSY_SOCKET_BYTES_PER_S = 4096  # The store's own traffic stays below this.


class Sign(Flag):
    """Something that has happened since the last report."""

    NONE = 0
    MAIN_MOVES_ON = auto()  # The main thread has printed, logged, left its line, or gone round a loop that counts.
    MAIN_COMPUTES = auto()
    MAIN_MOVES_DATA = auto()
    MAIN_ASSIGNS = auto()  # The main thread has gone round a loop that may be a poll.
    THREAD_MOVES_ON = auto()
    RANK_COMPUTES = auto()
    RANK_MOVES_DATA = auto()
    RANK_USES_NETWORK = auto()
    CHILD_WORKS = auto()
    OUTPUT = auto()


class Situation(Enum):
    AMONG_THREADS = auto()
    ALONE = auto()  # With no other thread, it can only be waiting for its own children and sockets, as in os.system.
    AWAITS_HELPERS = auto()  # The main thread waits for a pool, a queue, a process or a socket.
    UNSEEN = auto()  # C code holds the GIL, or the program is not Python.


_OF_THE_MAIN_THREAD = Sign.MAIN_MOVES_ON | Sign.MAIN_COMPUTES | Sign.MAIN_MOVES_DATA
_OF_HELPERS = Sign.THREAD_MOVES_ON | Sign.RANK_COMPUTES | Sign.RANK_USES_NETWORK | Sign.CHILD_WORKS
_ADVANCES = {
    Situation.AMONG_THREADS: _OF_THE_MAIN_THREAD,
    Situation.ALONE: _OF_THE_MAIN_THREAD | Sign.RANK_USES_NETWORK | Sign.CHILD_WORKS,
    Situation.AWAITS_HELPERS: _OF_THE_MAIN_THREAD | _OF_HELPERS,
    Situation.UNSEEN: Sign.MAIN_COMPUTES | Sign.RANK_MOVES_DATA | Sign.CHILD_WORKS | Sign.OUTPUT,
}


class Progress:
    def __init__(self, watch: RankWatch, link: Link, log_sizes: Callable[[], list[int]], interval_s: float) -> None:
        self._watch = watch
        self._link = link
        self._log_sizes = log_sizes
        self._interval_s = interval_s
        self._seen: dict[str, Any] = {}
        self._usage = Usage()
        self._checked = time.monotonic()
        self._waited_s = 0.0
        self.is_computing = False

    def report(self) -> ProgressReport:
        """Compare with the last call. A rank that finishes collectives is asked only the quick question."""
        now = time.monotonic()
        elapsed = now - self._checked
        self._checked = now
        waited_s = self._waited_s + min(elapsed, self._interval_s + 0.5)
        self._waited_s = 0.0
        signs = self._signs_from_outside(elapsed)
        self.is_computing = Sign.MAIN_COMPUTES in signs

        answer = self._watch.ask(probe.QUICK)
        if answer and self._changed("collectives", answer["collectives"]):
            return ProgressReport(has_advanced=True, has_worked=True)
        answer = answer and self._watch.ask(probe.FULL, 1.0)
        if not answer or "facts" not in answer:
            return ProgressReport(bool(signs & _ADVANCES[Situation.UNSEEN]), bool(signs))

        if self._changed("latest call", answer["facts"].get("latest_call")):
            return ProgressReport(has_advanced=True, has_worked=True)
        stack = [Frame(*frame) for frame in answer["stack"]]
        collective = collective_of(answer, stack)
        signs |= self._signs_from_inside(answer, stack, elapsed, is_waiting=collective is not None)
        if collective:
            stands_still = Sign.MAIN_MOVES_ON not in signs
            if collective.number is not None or stands_still:
                self._waited_s = waited_s
            uses_nccl = any(group.startswith("nccl") for group in answer["collectives"])
            if (uses_nccl and stands_still) or (self.is_computing and stacks.distributed_call(stack)):
                signs &= ~(Sign.RANK_COMPUTES | Sign.MAIN_COMPUTES)  # NCCL spins while it waits or connects.
        has_advanced = signs & _ADVANCES[_situation(stack, has_threads=bool(answer["threads"]))]
        return ProgressReport(bool(has_advanced), bool(signs), self._waited_s, collective)

    def _signs_from_outside(self, elapsed: float) -> Sign:
        """Return what the kernel and the logs show."""
        rank = self._watch.pid
        computing, moving = self._usage.measure({rank: self._watch.probe_cpu})
        awake = procfs.seconds_awake(rank)
        moved = procfs.main_thread_bytes(rank)
        return _those_shown(
            {
                Sign.MAIN_COMPUTES: self._growth("awake", awake) > BUSY_CPU_SHARE * elapsed and rank in computing,
                Sign.MAIN_MOVES_DATA: self._growth("moved", moved) > BUSY_BYTES,
                Sign.RANK_COMPUTES: rank in computing,
                Sign.RANK_MOVES_DATA: rank in moving,
                Sign.CHILD_WORKS: bool((computing | moving) - {rank}),
                Sign.OUTPUT: self._changed("output", self._log_sizes()),
            }
        )

    def _signs_from_inside(self, answer: dict[str, Any], stack: list[Frame], elapsed: float, is_waiting: bool) -> Sign:
        """Return what the probe's answer shows. A thread that waits for other ranks may wake, but goes nowhere."""
        # To find the loop takes parsing each file on the stack, and a thread that computes has advanced in any.
        loop = self._loop_that_woke(self._watch.pid, [] if self.is_computing or is_waiting else stack)
        others = zip(answer["thread_ids"], answer["threads"], strict=True)
        their_loops = [self._loop_that_woke(id, [Frame(*frame) for frame in frames]) for id, frames in others]
        carried = self._growth("sockets", answer["socket_bytes"])
        return _those_shown(
            {
                Sign.MAIN_MOVES_ON: self._changed("position", answer["position"]) or loop is Loop.COUNTS,
                Sign.MAIN_ASSIGNS: loop is Loop.STORES,
                Sign.THREAD_MOVES_ON: Loop.COUNTS in their_loops,
                Sign.RANK_USES_NETWORK: carried > _BUSY_SOCKET_BYTES_PER_S * elapsed,
            }
        )

    def _loop_that_woke(self, thread: int | None, stack: list[Frame]) -> Loop | None:
        """Return the kind of loop in which a thread stands, if it has woken since the last report."""
        if thread and self._changed(f"wake-ups of {thread}", procfs.wake_ups(thread)):
            with self._link.using_files():  # The program's source is read.
                return loops.innermost(stack)
        return None

    def _changed(self, name: str, value: Any) -> bool:
        before = self._seen.get(name)
        self._seen[name] = value
        return bool(before != value)

    def _growth(self, name: str, value: float) -> float:
        before = self._seen.get(name, 0)
        self._seen[name] = value
        return float(abs(value - before))


def _those_shown(candidates: dict[Sign, bool]) -> Sign:
    return Sign(sum(sign.value for sign, is_shown in candidates.items() if is_shown))


def _situation(stack: list[Frame], has_threads: bool) -> Situation:
    if stacks.waits_for_helpers(stack):
        return Situation.AWAITS_HELPERS
    return Situation.AMONG_THREADS if has_threads else Situation.ALONE
