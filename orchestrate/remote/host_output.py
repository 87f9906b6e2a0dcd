"""The stdout and stderr of a command that runs on the host for a laptop. Both are pipes to sshd."""

import contextlib
import io
import os
import select
import signal
import sys
import threading
from collections.abc import Iterator
from typing import TextIO

from orchestrate.remote.messages import Console
from orchestrate.util import system

_UNREAD_S = 30
_LEFT_OUT = b"\nsome output was left out, as it was not read. `logs` has it\n"


class _Pipe(io.FileIO):
    """A pipe that counts as a terminal where it leads to one, so that colours and live lines are as on the laptop."""

    def __init__(self, fd: int, is_terminal: bool) -> None:
        super().__init__(fd, "w", closefd=False)
        self._is_terminal = is_terminal

    def isatty(self) -> bool:
        return self._is_terminal


class _DispensablePipe(_Pipe):
    """A pipe that never fails or holds its writer up for long. A search must go on while the laptop sleeps."""

    has_left_out = False

    def write(self, data: memoryview) -> int:  # type: ignore[override]
        has_room = select.select([], [self], [], 0 if self.has_left_out else _UNREAD_S)[1]
        if not has_room:
            self.has_left_out = True
            return len(data)
        try:
            self.admit_gap()
            return os.write(self.fileno(), data[: select.PIPE_BUF])  # A pipe with room takes so much at once.
        except OSError:  # The laptop has gone.
            return len(data)

    def admit_gap(self) -> None:
        if self.has_left_out:
            self.has_left_out = False
            os.write(2, _LEFT_OUT)


@contextlib.contextmanager
def like_laptops(console: Console, outlives_connection: bool) -> Iterator[None]:
    """Write as to the laptop's console. A command that does not outlive the connection is interrupted at its end."""
    os.environ.update(console.variables)
    if console.is_merged:
        os.dup2(1, 2)
    kind = _DispensablePipe if outlives_connection else _Pipe
    out = kind(1, 1 in console.terminals)
    err = kind(2, 2 in console.terminals)
    sys.stdout = _as_text(out, sys.stdout, line_buffering=out.isatty())
    sys.stderr = _as_text(err, sys.stderr, line_buffering=True)
    if not outlives_connection:
        threading.Thread(target=_interrupt_at_hangup, args=(os.dup(1),), daemon=True).start()
    try:
        yield
    finally:
        system.flush_output()
        for pipe in (out, err):
            if isinstance(pipe, _DispensablePipe):
                with contextlib.suppress(OSError):
                    pipe.admit_gap()


def _as_text(pipe: _Pipe, before: TextIO, line_buffering: bool) -> TextIO:
    return io.TextIOWrapper(io.BufferedWriter(pipe), before.encoding, before.errors, line_buffering=line_buffering)


def _interrupt_at_hangup(fd: int) -> None:
    """Without a terminal, sshd sends no signal when the connection ends. It only closes the pipes."""
    poller = select.poll()
    poller.register(fd, 0)  # Errors and hang-ups are reported unasked.
    poller.poll()
    os.killpg(0, signal.SIGINT)
