"""One talk with the agent on a host: starts it, asks it things, and passes a command's output and signals on."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any

from orchestrate.remote import installing, ssh, wire
from orchestrate.remote.wire import Kind, Message
from orchestrate.util import interrupts
from orchestrate.util.errors import Refused
from orchestrate.util.words import command_name

DROPPED, INTERRUPTED = 255, 130  # The first is ssh's own exit status for a lost connection.
_ATOMIC_BYTES = 500  # No other write to a pipe can come between so few bytes, on any system.
_OF_THE_TERMINAL = ("TERM", "NO_COLOR", "COLUMNS")

# ssh starts no login shell, and sites put Slurm and Python on the PATH only in one. That shell starts the agent itself,
# as `sh` would drop exported functions such as `module`. Its rc files must not read our input, or wait for it.
_START = """
echo; echo {reached}
cd; folder={folder}; case $folder in /*) ;; *) folder=$PWD/$folder;; esac
export ORCHESTRATE_FIRST= ORCHESTRATE_LAST="$PATH"
[ -e "$folder/.venv/bin/orchestrate" ] && ORCHESTRATE_FIRST=$folder/.venv/bin:
start='exec env PATH="$ORCHESTRATE_FIRST""$PATH":"$ORCHESTRATE_LAST" orchestrate {agent}'
case $SHELL in *csh) exec "$SHELL" -c "if (-r /etc/csh.login) source /etc/csh.login
if (-r ~/.login) source ~/.login
$start";; esac
exec "${{SHELL:-sh}}" -l -c "$start <&3 3<&-" 3<&0 </dev/null
"""


class Dropped(ssh.Unreachable):
    """The connection ended before the agent had answered."""


@dataclass
class Ending:
    code: int = DROPPED
    refusal: str = ""
    was_interrupted: bool = False
    is_known: bool = False  # The host has said how the command ended.
    kept: dict[Kind, bytes] = field(default_factory=dict)


class Session:
    def __init__(self, place: ssh.Place, may_prompt: bool = True) -> None:
        self.place = place
        script = _START.format(reached=ssh.REACHED, folder=shlex.quote(place.folder), agent=wire.AGENT)
        command = [*ssh.connect(place.host, may_prompt), ssh.for_any_shell(script)]
        self._said = tempfile.TemporaryFile()  # noqa: SIM115 - A banner is shown only where it may explain a failure.
        # In a session of its own, ssh does not get the terminal's Ctrl-C, which is ours to pass on.
        self._ssh = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._said, start_new_session=True
        )
        assert self._ssh.stdin and self._ssh.stdout
        self._to: IO[bytes] = self._ssh.stdin
        self._from: IO[bytes] = self._ssh.stdout

    def __enter__(self) -> "Session":
        try:
            self._await_greeting()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        """ssh is not left to end by itself, as it would wait for whatever an rc file has left running."""
        with contextlib.suppress(ProcessLookupError, PermissionError):  # It has ended.
            os.killpg(self._ssh.pid, signal.SIGKILL)
        self._ssh.wait()
        for stream in (self._to, self._from, self._said):
            with contextlib.suppress(BrokenPipeError):
                stream.close()

    def _await_greeting(self) -> None:
        before = b""
        while not before.endswith(wire.GREETING) and (line := self._from.readline()):
            before += line
        if before.endswith(wire.GREETING):
            return
        if ssh.REACHED.encode() not in before or self._ssh.wait() == DROPPED:
            raise ssh.Unreachable(f"cannot reach {self.place.host}.{self._last_words()}")
        raise installing.refusal(self.place, self._last_words())

    def _last_words(self) -> str:
        self._said.seek(0)
        return "".join(f"\n  {line}" for line in self._said.read().decode(errors="replace").splitlines()[-3:])

    def send(self, frame: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # The next read finds the connection gone.
            self._to.write(frame)
            self._to.flush()

    def ask(self, **fields: Any) -> Message:
        self.send(wire.message(**fields, folder=self.place.folder))
        return self.answer()

    def answer(self) -> Message:
        while True:
            try:
                found = wire.read_message(self._from)
            except EOFError:
                raise Dropped(f"the connection to {self.place.host} was lost.{self._last_words()}") from None
            if "refusal" in found:
                raise Refused(f"on {self.place.host}: {found['refusal']}")
            if "is_too_old" in found:
                raise installing.refusal(self.place, f"\n  It does not know {found['is_too_old']}.")
            if "is_gone" in found:
                raise ssh.Unreachable(f"{self.place.host} no longer has the run in {found['is_gone']}.")
            if "note" not in found:
                return found
            print(found["note"], file=sys.stderr)

    def relay(
        self, on_run: Callable[[Message], None] = lambda _: None, keep: tuple[Kind, ...] = (), reads_input: bool = False
    ) -> Ending:
        """Start the command that the agent has ready, and show its output, or `keep` that, until it ends."""
        ending = Ending(kept=dict.fromkeys(keep, b""))
        with contextlib.suppress(EOFError, KeyboardInterrupt), self._signals_passed_on(ending):
            self.send(wire.message(**_terminal(keep)))
            if reads_input:
                threading.Thread(target=self._pass_input_on, daemon=True).start()
            else:
                self.send(wire.frame(Kind.INPUT, b""))
            while not ending.is_known:
                kind, data = wire.read(self._from)
                if kind in keep:
                    ending.kept[kind] += data
                elif kind is not Kind.MESSAGE:
                    show(kind, data)
                elif "run" in (found := json.loads(data)):
                    on_run(found["run"])
                else:
                    ending.code, ending.refusal, ending.is_known = found["code"], found["refusal"], True
        if ending.was_interrupted and not ending.is_known:
            ending.code = INTERRUPTED
        return ending

    def _signals_passed_on(self, ending: Ending) -> contextlib.AbstractContextManager[None]:
        """A hang-up is not passed on, but counts as a dropped connection."""
        received = []

        def handle(signum: int, _: object) -> None:
            if signum == signal.SIGHUP:
                raise EOFError
            received.append(signum)
            ending.was_interrupted = True
            self._send_at_once(Kind.SIGNAL, signal.Signals(signum).name.encode())
            if len(received) > 2:  # The host may be out of reach.
                raise KeyboardInterrupt

        return interrupts.handled_by(handle)

    def _pass_input_on(self) -> None:
        with contextlib.suppress(OSError):  # There is no input.
            while data := os.read(0, _ATOMIC_BYTES):
                self._send_at_once(Kind.INPUT, data)
        self._send_at_once(Kind.INPUT, b"")

    def _send_at_once(self, kind: Kind, data: bytes) -> None:
        with contextlib.suppress(OSError, ValueError):  # The connection has been lost, or closed.
            os.write(self._to.fileno(), wire.frame(kind, data))


def _terminal(keep: tuple[Kind, ...]) -> Message:
    """Describe our output, so that the command there writes to it as it would here."""
    sizes = {}
    for fd, kind in ((1, Kind.OUT), (2, Kind.ERR)):
        if kind not in keep and os.isatty(fd):
            sizes[kind.name] = tuple(os.get_terminal_size(fd))
    variables = {name: os.environ[name] for name in _OF_THE_TERMINAL if name in os.environ}
    variables["ORCHESTRATE_COMMAND"] = command_name()
    return {"sizes": sizes, "is_merged": not keep and os.path.sameopenfile(1, 2), "variables": variables}


def show(kind: Kind, data: bytes) -> None:
    stream = sys.stdout if kind is Kind.OUT else sys.stderr
    try:
        stream.buffer.write(data)
        stream.flush()
    except OSError:  # The reader has gone, as in `| head -1`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
