"""`attach`: this terminal, or this command's input, as that of pdb in a paused rank."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from enum import Enum, auto

from orchestrate import backends
from orchestrate.backends import control
from orchestrate.console.screen import Screen
from orchestrate.runs import pauses
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.pauses import Pause
from orchestrate.runs.records import State
from orchestrate.runs.status import JobStatus
from orchestrate.util import channels, processes
from orchestrate.util.channels import Channel, Message
from orchestrate.util.errors import Refused
from orchestrate.util.words import numbered

_NEXT_PAUSE_S = 1  # After `continue`, a breakpoint in a loop is often reached again at once.
_POLL_S = 0.2


class End(Enum):
    RESUMED = auto()
    STILL_PAUSED = auto()
    QUIT = auto()
    GONE = auto()


def choose(run: RunFolder, jobs: list[int] | None, rank: int | None) -> tuple[JobStatus, Pause]:
    """Return the pause that `attach` means. Of several, that is the earliest."""
    running = [each for each in control.survey(run, jobs) if each.state is State.RUNNING and each.is_running]
    found = [(each, pause) for each in running for pause in of_job(each)]
    wanted = [(each, pause) for each, pause in found if rank in (None, pause.rank)]
    if found and not wanted:
        raise Refused(f"rank {rank} is not paused. These are: {_described(found)}.")
    if not running:
        raise Refused(f"no job of {run} is running. `status` shows its state.")
    if not wanted:
        raise Refused(f"no rank of {run} is paused. Put breakpoint() in the program, or launch it with --debug.")
    if len(wanted) > 1:
        Screen().say(f"paused: {_described(wanted)}. --job and --rank choose one")
    return min(wanted, key=lambda pair: pair[1].time)


def of_job(found: JobStatus) -> list[Pause]:
    return pauses.of_attempt(found.attempts[-1], found.attempts[-1].names())


def _described(found: list[tuple[JobStatus, Pause]]) -> str:
    ranks: dict[int, list[int]] = {}
    for each, pause in found:
        ranks.setdefault(each.job.number, []).append(pause.rank)
    return "; ".join(f"{numbered('rank', some)} of job {number}" for number, some in ranks.items())


def attach(found: JobStatus, pause: Pause, at_end_of_input: str | None = None, idle: Callable[[], object] = int) -> End:
    """Serve the rank until it runs on, or the input ends.

    `at_end_of_input` is a last command, without which the rank stays paused. `idle` is called before each prompt.
    """
    if found.attempts[-1].record.stat().st_uid != os.geteuid():
        raise Refused("this run is another user's, and only its owner can attach to it.")
    command = processes.engine_command("relay", pause.socket)
    if pause.process.host != socket.gethostname():
        command = [*backends.create(found.job.backend).command_on(found, pause.node), *command]
    with _connected(command) as (channel, complaint):
        Screen().say(f"attached to rank {pause.rank} of job {found.job.number}, on {pause.node}")
        return _Conversation(channel, complaint, at_end_of_input, idle).run()


@contextlib.contextmanager
def _connected(command: list[str]) -> Iterator[tuple[Channel, Callable[[], str]]]:
    pipe = subprocess.PIPE
    with tempfile.TemporaryFile() as log:
        relay = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, start_new_session=True)
        assert relay.stdin
        assert relay.stdout
        try:
            yield Channel(relay.stdout.fileno(), relay.stdin.fileno()), lambda: "\n".join(channels.said_in(log))
        finally:
            channels.hang_up(relay)


class _RankHasLeft(Exception):
    pass


class _Conversation:
    def __init__(
        self, channel: Channel, complaint: Callable[[], str], at_end_of_input: str | None, idle: Callable[[], object]
    ) -> None:
        self._channel = channel
        self._complaint = complaint
        self._at_end_of_input = at_end_of_input
        self._idle = idle
        self._unread: list[Message] = []

    def run(self) -> End:
        message = self._next(None)
        if message is None or "nobody_listens" in message:
            if said := self._complaint():
                raise Refused(f"cannot reach the rank: {said}")
            return End.GONE
        while message:
            print(message["text"], end="", flush=True)
            if "is_paused" in message:
                return End.STILL_PAUSED
            if message.get("has_quit"):
                return End.QUIT
            if "has_resumed" in message:
                message = self._next(None if message["may_stop_again"] else _NEXT_PAUSE_S)
                if message is None:
                    return End.RESUMED
                continue
            with contextlib.suppress(_RankHasLeft):
                line = self._read_line(message["prompt"])
                if line is None:
                    return End.STILL_PAUSED
                self._channel.send(line=line)
            message = self._next(None)
        return End.GONE

    def _next(self, timeout_s: float | None) -> Message | None:
        """Return None if the rank has gone, or says nothing for so long."""
        began = time.monotonic()
        while not (self._unread or self._channel.is_closed):
            self._unread += self._channel.receive(_POLL_S)
            self._idle()
            if timeout_s is not None and time.monotonic() > began + timeout_s:
                break
        return self._unread.pop(0) if self._unread else None

    def _read_line(self, prompt: str) -> str | None:
        if sys.stdin is None or sys.stdin.closed:
            return self._at_end_of_input
        if sys.stdin.isatty():
            import readline  # noqa: F401 - It gives `input` a history.

        try:
            with self._unless_the_rank_leaves():
                line = input(prompt)
        except EOFError:
            print(flush=True)
            return self._at_end_of_input
        except _RankHasLeft:
            print(flush=True)
            raise
        return line

    @contextlib.contextmanager
    def _unless_the_rank_leaves(self) -> Iterator[None]:
        """A stop ends the pause while we wait for a line. Only an exception from a signal's handler ends that wait."""

        def check(*_: object) -> None:
            self._unread += self._channel.receive()
            if self._unread or self._channel.is_closed:
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise _RankHasLeft

        earlier = signal.signal(signal.SIGALRM, check)
        signal.setitimer(signal.ITIMER_REAL, _POLL_S, _POLL_S)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, earlier)
