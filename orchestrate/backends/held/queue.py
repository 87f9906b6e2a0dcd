"""The queue of a held allocation, on its first node: takes jobs from any number of commands, and gives them nodes.

It imports nothing of theirs. Each job runs in its own launch's Python, with that launch's copy of our package.
"""

import itertools
import math
import signal
import socket
import time
from collections.abc import Callable

from orchestrate.backends.held import granted, messages, placing
from orchestrate.backends.held.keepers import Keepers
from orchestrate.backends.held.launches import Launch, Line, never_started
from orchestrate.backends.held.messages import Order
from orchestrate.backends.held.starting import Phase, Place, PlacedJob
from orchestrate.backends.slurm import scheduler, stops
from orchestrate.runs import files, heartbeats, status
from orchestrate.runs.holds import HeldJob, Holding
from orchestrate.runs.settings import Settings
from orchestrate.util import channels, processes, system
from orchestrate.util.channels import Message
from orchestrate.util.errors import Refused
from orchestrate.util.system import ProcessId

_PAUSE_S = 0.5
_BEAT_S = 5
_ASK_LIMIT_S = 60
_BUSY_S = 1  # A node whose GPUs were found in use is tried again after this long.
_LEAVING_S = 5
_RUN_ENDED = "the run ended"
_ALLOCATION_ENDED = "its allocation ended"


def main(allocation: str) -> int:
    """Runs as a step in the user's own allocation, which lives on when this has ended."""
    listener = channels.listen(messages.socket_name(allocation))
    if listener:  # Otherwise another launch has just started one.
        HeldQueue(allocation, listener, Settings.idle_min).serve()
    return 0


class HeldQueue:
    def __init__(
        self, allocation: str, listener: socket.socket, idle_min: float, report: Callable[[Holding], bool] | None = None
    ) -> None:
        """`report` is given for a hold, and is called in each round. It returns whether the hold is still wanted."""
        self._signals = processes.Signals(signal.SIGTERM, signal.SIGINT, *system.WARNINGS)
        self._listener = listener
        self._granted = scheduler.once_it_answers(lambda: granted.of_job(allocation))
        self._idle_s = idle_min * 60
        self._report = report
        self._keepers = Keepers(self._granted)
        self._launches: list[Launch] = []
        self._placed: dict[PlacedJob, Line] = {}
        self._keys = itertools.count()
        self._busy_until: dict[str, float] = {}
        self._used_at = self._beat_at = self._asked_limit_at = time.time()
        self._ends_at = time.time() + (self._granted.seconds_left or math.inf)
        self.was_signalled = False

    def serve(self) -> None:
        """Return when the allocation has been idle for too long, or Slurm has ended it and its jobs have stopped."""
        while not self._is_over():
            if self._report and not self._report(self._holding()):
                self._idle_s = _BEAT_S
            readers = [keeper.channel.reader for keeper in self._keepers.all]
            readers += [launch.channel.reader for launch in self._launches if not launch.channel.is_closed]
            received, _ = self._signals.wait(_PAUSE_S, self._listener.fileno(), *readers)
            if received & {signal.SIGTERM, signal.SIGINT}:
                self._stop_all()
            self._step()
        self._leave()

    def _step(self) -> None:
        self._accept()
        for launch in self._launches:
            self._listen_to(launch)
        for keeper, message in self._keepers.listen():
            for placed in self._placed:
                if message.get("key") in (None, placed.key):
                    placed.hear(keeper, message)
        self._check_clock()
        self._clear_up()
        self._place_what_fits()
        for placed in self._placed:
            placed.advance()

    # Commands

    def _accept(self) -> None:
        if channel := channels.accept(self._listener):
            self._launches.append(Launch(channel))
            channel.send(queue=ProcessId.own())

    def _listen_to(self, launch: Launch) -> None:
        if launch.channel.is_closed:
            return
        for message in launch.channel.receive():
            self._obey(launch, message)
        if launch.channel.is_closed:
            launch.channel.close()
            if not launch.is_detached:
                self._stop(launch, signal.SIGTERM, _RUN_ENDED)

    def _obey(self, launch: Launch, message: Message) -> None:
        if "stop" in message:
            self._stop(launch, message["stop"], _RUN_ENDED)
        elif "detach" in message:
            launch.is_detached = True
            launch.channel.send(is_done=True)
        elif self.was_signalled:
            launch.channel.send(
                refusal=f"the allocation of Slurm job {self._granted.id} is ending. `hold` gets a new one."
            )
        else:
            try:
                launch.accept(files.decode(Order, message["order"]))
                launch.channel.send(is_done=True)
            except (OSError, Refused) as problem:
                launch.channel.send(refusal=f"{self._granted.first_node} cannot use the run folder: {problem}")

    def _stop(self, launch: Launch, signum: int, reason: str) -> None:
        launch.end_waiting(reason)
        for placed, line in self._placed.items():
            if line.launch is launch and placed.phase is Phase.RUNNING:
                placed.signal(signum)
            elif line.launch is launch and placed.phase is not Phase.OVER:
                placed.end()
                line.end(placed.job, never_started(reason))

    def _stop_all(self) -> None:
        self.was_signalled = True
        for launch in self._launches:
            self._stop(launch, signal.SIGTERM, _ALLOCATION_ENDED)

    # Jobs

    def _place_what_fits(self) -> None:
        """Take the launches in order, but do not let a job that must wait hold up a smaller one."""
        avoided = [node for node, until in self._busy_until.items() if time.time() < until]
        for launch in self._launches:
            blocked: list[Line] = []
            while lines := [line for line in launch.lines if line.jobs and line not in blocked]:
                line = min(lines, key=lambda line: line.jobs[0])
                if not self._try_place(line, avoided):
                    blocked.append(line)

    def _try_place(self, line: Line, avoided: list[str]) -> bool:
        """Return whether the line's first job has been dealt with."""
        if time.time() >= self._ends_at - line.needs.warning_s:
            line.end(line.jobs.popleft(), never_started("its allocation ran out of time"))
            return True
        own = sum(other.launch is line.launch for other in self._placed.values())
        running = [(placed.needs, placed.nodes) for placed in self._placed]
        nodes = placing.choose(line.needs, self._granted.nodes, running, avoided)
        if nodes is None and not own:
            self._explain_wait(line)
        if nodes is None or own >= line.needs.parallelism:
            return False
        job = line.jobs.popleft()
        places = []
        for node in nodes:
            seat = self._keepers.seat(line.conditions, node, line.order, job, line.needs.setup)
            places.append(Place(node, self._granted.nodes[node].gpus, seat))
        self._placed[PlacedJob(next(self._keys), job, line.needs, places)] = line
        line.launch.explain_wait("")
        return True

    def _explain_wait(self, line: Line) -> None:
        others = sorted({str(other.run.path) for other in self._placed.values()})
        who = ", ".join(others) or "another launch"
        line.launch.explain_wait(
            f"job {line.jobs[0][0]} waits for room in Slurm job {self._granted.id}, which has {who}"
        )

    def _clear_up(self) -> None:
        for placed in [placed for placed in self._placed if placed.phase is Phase.OVER]:
            line = self._placed.pop(placed)
            self._used_at = time.time()
            if placed.busy_node and line.launch.stopped_because:
                line.end(placed.job, never_started(line.launch.stopped_because))
            elif placed.busy_node:
                self._busy_until[placed.busy_node] = time.time() + _BUSY_S
                line.jobs.appendleft(placed.job)
            elif placed.problem and not self.was_signalled:  # Else Slurm has the cause.
                line.end(placed.job, status.lost(line.run, placed.problem))
        for launch in self._launches:
            launch.lines = [line for line in launch.lines if line.jobs or line in self._placed.values()]
        for launch in [launch for launch in self._launches if launch.channel.is_closed and not launch.lines]:
            self._launches.remove(launch)
            if launch.run and all(other.run is None or other.run.path != launch.run.path for other in self._launches):
                heartbeats.remove(launch.run, ProcessId.own())
        self._keepers.keep_only({line.conditions for launch in self._launches for line in launch.lines})

    # Time

    def _check_clock(self) -> None:
        now = time.time()
        if now >= self._beat_at + _BEAT_S:
            self._beat_at = now
            for launch in self._launches:
                launch.beat()
            self._keepers.beat()
        is_due = [placed for placed in self._placed if self._is_due_a_warning(placed)]
        if is_due or now >= self._asked_limit_at + _ASK_LIMIT_S:  # The limit may have been changed.
            self._asked_limit_at = now
            fields, left_s = stops.describe(self._granted.id)
            if left_s is not None:
                self._ends_at = now + left_s if scheduler.parse_minutes(fields["TimeLimit"]) else math.inf
        for placed in filter(self._is_due_a_warning, is_due):
            placed.was_warned = True
            placed.signal(signal.SIGUSR2)

    def _is_due_a_warning(self, placed: PlacedJob) -> bool:
        is_unwarned = placed.phase is Phase.RUNNING and not placed.was_warned
        return is_unwarned and time.time() >= self._ends_at - placed.needs.warning_s

    def _is_idle(self) -> bool:
        return not (self._placed or any(launch.waiting or launch.is_planning for launch in self._launches))

    def _is_over(self) -> bool:
        if self.was_signalled:
            return not self._placed
        if not self._is_idle():
            self._used_at = time.time()
            return False
        if time.time() < self._used_at + self._idle_s:
            return False
        if self._report and self._is_used_without_us():
            self._used_at = time.time()
            return False
        return True

    def _is_used_without_us(self) -> bool:
        try:
            return granted.has_other_steps(self._granted.id)
        except scheduler.Unreachable:  # An allocation is not ended on a guess.
            return True

    def _holding(self) -> Holding:
        jobs = [HeldJob(str(line.run.path), placed.job[0], placed.nodes) for placed, line in self._placed.items()]
        return Holding(
            size=str(self._granted),
            hosts=list(self._granted.nodes),
            ends_at=round(self._ends_at) if self._ends_at < math.inf else None,
            idle_ends_at=round(self._used_at + self._idle_s) if self._is_idle() else None,
            jobs=jobs,
            waiting=sum(launch.waiting for launch in self._launches),
        )

    def _leave(self) -> None:
        """If we ended before our keepers, Slurm would record their steps as cancelled."""
        self._listener.close()
        for launch in self._launches:
            if not launch.channel.is_closed:
                launch.channel.close()
            if launch.run:
                heartbeats.remove(launch.run, ProcessId.own())
        self._keepers.dismiss_all()
        deadline = time.monotonic() + _LEAVING_S
        while self._keepers.all and time.monotonic() < deadline:
            self._signals.wait(_PAUSE_S, *(keeper.channel.reader for keeper in self._keepers.all))
            self._keepers.listen()
