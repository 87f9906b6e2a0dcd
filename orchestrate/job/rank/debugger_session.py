"""Runs in a paused process: pdb's input and output, which lead to whoever has attached."""

import bdb
import contextlib
import hashlib
import io
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrate.job.rank import stop_signal
from orchestrate.runs import files, pauses
from orchestrate.runs.pauses import Pause
from orchestrate.util import channels, environment, patching, stacks, system
from orchestrate.util.channels import Channel

_POLL_S = 0.1
_LISTING_S = 0.5
_ENDING = {signal.SIGINT, signal.SIGTERM}
_sessions: dict[tuple[int, int], "Session"] = {}


class Session(io.TextIOBase):
    """One thread's, from its first pause on. A user who has typed `continue` may still be there at the next."""

    def __init__(self) -> None:
        wait_s, _, record = os.environ[environment.DEBUGGER].partition(" ")
        self.error: BaseException | None = None  # The pause is a post-mortem of this.
        self._wait_s = float(wait_s)
        self._record = Path(record)
        self._socket = "orchestrate-" + hashlib.sha256(os.environb[environment.SOCKETS.encode()]).hexdigest()[:32]
        self._listener: socket.socket | None = None
        self._user: Channel | None = None
        self._debugger: Any = None
        self.place = ""
        self._is_in_interact = False
        self._output = ""
        self._signals = -1
        self._is_on_record = False
        self._listed_at = 0.0
        self._is_ending = False
        self._interruption: BaseException | None = None

    @classmethod
    def of_this_thread(cls) -> "Session":
        key = os.getpid(), threading.get_ident()
        if key not in _sessions:
            _sessions[key] = cls()
        return _sessions[key]

    def write(self, text: str) -> int:
        self._output += text
        return len(text)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        """pdb has just written its prompt. Its `interact` ends only with its input."""
        line = self._next_line()
        if line is None:
            return "" if self._is_in_interact else "continue\n"
        return line

    def _next_line(self) -> str | None:
        """Return None if the program is to run on without the user's word."""
        said, newline, prompt = self._output.rpartition("\n")
        self._output = ""
        if self._is_ending or self._interruption or stop_signal.has_arrived():
            return None
        try:
            return self._ask(said + newline, prompt)
        except KeyboardInterrupt as interrupt:  # pdb would swallow it, and ask again.
            self._is_ending = True
            self._interruption = interrupt
            return None

    @contextlib.contextmanager
    def serving(self, debugger: Any, called_at: str) -> Iterator[None]:
        """Learn of signals meanwhile, whoever handles them, and let pdb's `interact` read from here."""
        self._debugger = debugger
        self.place = called_at
        self._signals, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        interact = debugger.do_interact

        def do_interact(argument: str) -> None:
            with (
                patching.patched(sys, "stdin", self),
                contextlib.redirect_stdout(self),
                contextlib.redirect_stderr(self),
            ):
                self._is_in_interact = True
                interact(argument)
                self._is_in_interact = False

        with contextlib.ExitStack() as stack:
            stack.callback(os.close, writer)
            stack.callback(os.close, self._signals)
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
            debugger.do_interact = do_interact
            stack.callback(delattr, debugger, "do_interact")
            yield
        self._debugger = None

    def resume(self, may_stop_again: bool, has_quit: bool) -> None:
        if self._listener:
            with contextlib.suppress(OSError):
                self._record.unlink()
            self._listener.close()
            self._listener = None
        if self._user:
            self._user.send(text=self._output, has_resumed=True, may_stop_again=may_stop_again, has_quit=has_quit)
        self._output = ""
        self.error = None

    def take_interruption(self) -> BaseException | None:
        """Return the error that the program is to get, as the pause has not ended by the user's wish."""
        error = self._interruption
        self._interruption = None
        return error

    def _ask(self, text: str, prompt: str) -> str | None:
        system.flush_output()
        self.place = self.place or _place_of(self._debugger)
        if self._user:
            self._user.send(text=text, prompt=prompt)
        deadline = time.monotonic() + self._wait_s
        while self._user or time.monotonic() < deadline:
            self._announce()
            if self._is_asked_to_stop():
                self.write("The job has been asked to stop, so this rank continues.\n")
                return None
            if self._listener and (newcomer := channels.accept(self._listener)):
                self._greet(newcomer, prompt)
            if self._user:
                deadline = time.monotonic() + self._wait_s
                for message in self._user.receive():
                    return str(message["line"]) + "\n"
                if self._user.is_closed:
                    self._user.close()
                    self._user = None
                    if self._is_in_interact:
                        return None
        if self.error is None:
            what = f"waited {self._wait_s:g} s at the breakpoint at {self.place}, and nobody attached"
            self.fail(what, "Remove it, or run `attach` while it waits. hydra.launcher.debugger_wait_s sets how long.")
            self._interruption = bdb.BdbQuit()
        return None

    def fail(self, what: str, fix: str = "") -> None:
        """The job fails even if the program catches the error, or if this is only one of its threads or children."""
        files.try_write(self._record.with_suffix(f".{pauses.ABANDONED}"), pauses.Abandoned(what, fix))

    def _announce(self) -> None:
        """Of a rank's threads and workers, one at a time has the socket's name, and with it the rank's record."""
        if self._listener:
            return
        self._listener = channels.listen(self._socket)
        if self._listener:
            rank = int(self._record.name.partition(".")[0])
            error = stacks.message_of(self.error).splitlines()[0][:500] if self.error else None
            node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
            pause = Pause(rank, time.time(), self.place, error, system.ProcessId.own(), node, self._socket)
            self._is_on_record = files.try_write(self._record, pause)

    def _is_asked_to_stop(self) -> bool:
        """Sleep until something happens. A program that is told to save must get to do that."""
        listened = [self._signals]
        if self._listener:
            listened.append(self._listener.fileno())
        if self._user:
            listened.append(self._user.reader)
        ready = select.select(listened, [], [], _POLL_S)[0]
        received = set(os.read(self._signals, 4096)) if self._signals in ready else set()
        self._is_ending = bool(received & _ENDING) or self._has_lost_record()
        return self._is_ending or bool(received.intersection(system.WARNINGS))

    def _has_lost_record(self) -> bool:
        """No signal reaches a thread or a loader worker, so the supervisor tells of a stop by removing the record."""
        if not (self._listener and self._is_on_record) or time.monotonic() < self._listed_at + _LISTING_S:
            return False
        self._listed_at = time.monotonic()
        return not files.is_listed(self._record)

    def _greet(self, newcomer: Channel, prompt: str) -> None:
        """The latest `attach` wins, as the one before may be stuck behind a dropped connection."""
        if self._user:
            self._user.send(text="Another `attach` has taken this rank over.\n", is_paused=True)
            self._user.close()
        self._user = newcomer
        debugger = self._debugger
        if self.error:
            self.write(stacks.render_exception(self.error) + "\n")
        debugger.print_stack_entry(debugger.stack[debugger.curindex])
        if not stacks.is_users(debugger.curframe.f_code.co_filename):
            self.write(f"`up` leads towards {self.place}\n")
        newcomer.send(text=self._output, prompt=prompt)
        self._output = ""


def _place_of(debugger: Any) -> str:
    return stacks.where([stacks.describe(frame)._replace(line=line) for frame, line in debugger.stack])
