"""What the laptop makes of the output of a host's command, and of its end."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from orchestrate.console.screen import Screen
from orchestrate.remote import messages, ssh
from orchestrate.remote.messages import Console, Kind, Report
from orchestrate.runs.folder import RunFolder
from orchestrate.util.errors import Refused
from orchestrate.util.words import command_name

_OF_THE_TERMINAL = ("TERM", "NO_COLOR", "COLUMNS")


@dataclass(frozen=True)
class Output:
    """Where the command's stdout and stderr go: each into a buffer or, without one, to our own."""

    out: bytearray | None = None
    err: bytearray | None = None

    def console(self) -> Console:
        terminals = [fd for fd, buffer in ((1, self.out), (2, self.err)) if buffer is None and os.isatty(fd)]
        variables = {name: os.environ[name] for name in _OF_THE_TERMINAL if name in os.environ}
        variables["ORCHESTRATE_COMMAND"] = command_name()
        if 1 in terminals:
            variables["COLUMNS"] = str(shutil.get_terminal_size().columns)
        if 2 in terminals:
            variables["LINES"] = str(os.get_terminal_size(2).lines)
        is_merged = self.out is None and self.err is None and os.path.sameopenfile(1, 2)
        return Console(terminals, is_merged, variables, gives_advice=self.err is None)


@dataclass
class Ending:
    output: Output
    code: int = ssh.FAILED
    is_known: bool = False  # The host has said how the command ended.
    was_interrupted: bool = False
    refusal: str = ""
    result: Any = None

    def conclude(self, host: str, copy: RunFolder | None, has_live_run: bool) -> int:
        """Say what is left to say at the end of a command, and return its exit status."""
        if not self.is_known and has_live_run:
            Screen().say(self._after_a_loss(host, copy), alarm=True)
        elif not self.is_known:
            Screen().say(
                f"the connection to {host} was lost. Runs there keep running. Try the command again.", alarm=True
            )
        elif self.output.out and copy:  # `--detach` has printed the host's folder, and the user needs the copy's.
            _show(sys.stdout, os.fsencode(copy.path) + b"\n")
        return self.code

    def raise_unless_done(self, host: str, copy: RunFolder | None) -> None:
        """Raise as the API does on this machine, or else pass the warnings on."""
        said = (self.output.err or b"").decode(errors="backslashreplace")
        if self.was_interrupted:
            raise KeyboardInterrupt
        if not self.is_known:
            raise ConnectionError(self._after_a_loss(host, copy))
        if self.refusal:
            raise Refused(self.refusal)
        if self.code:
            raise RuntimeError(f"it has failed on {host}:\n{said}")
        sys.stderr.write(said)

    def _after_a_loss(self, host: str, copy: RunFolder | None) -> str:
        follow_it = f"{command_name()} logs -f"
        if copy:
            follow_it += f" {shlex.quote(str(copy))}"
        lost = f"the connection to {host} was lost."
        if self.was_interrupted:
            return f"{lost} The interrupt may not have arrived there. To see: {follow_it}"
        if copy:
            return f"{lost} The run continues there.\n  follow it: {follow_it}"
        return f"{lost} The launch may have started, so do not repeat it. To find out, and follow it: {follow_it}"


@dataclass
class Stream:
    """The stdout or the stderr of ssh."""

    name: str
    buffer: bytearray | None
    is_ready: bool = False
    preamble: bytearray = field(default_factory=bytearray)  # What came before the command was ready.
    unfinished: bytes = b""  # What may be the beginning of a report.
    has_ended: bool = False
    exit_status: int | None = None

    def take(self, data: bytes) -> Iterator[Report]:
        """Pass the output on, and yield the reports. No data means that the connection has ended."""
        self.has_ended = not data
        parts, self.unfinished = messages.split(self.unfinished + data)
        for part in parts:
            if isinstance(part, Report) and part.kind is Kind.EXIT:
                self.exit_status = part.value
                self.has_ended = True
            elif isinstance(part, Report):
                self.is_ready |= part.kind is Kind.READY
                yield part
            elif not self.is_ready:
                self.preamble += part
            elif self.buffer is not None:
                self.buffer += part
            elif part:
                _show(getattr(sys, self.name), part)


def _show(stream: Any, data: bytes) -> None:
    try:
        if hasattr(stream, "buffer"):
            stream.buffer.write(data)
        else:  # A notebook's stream takes only text.
            stream.write(data.decode(errors="backslashreplace"))
        stream.flush()
    except OSError:  # The reader has gone, as in `| head -1`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
