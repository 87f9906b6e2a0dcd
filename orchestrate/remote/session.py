"""One command on a host, as the laptop runs it: starts it over ssh, gives it its order, and passes its output on."""

import contextlib
import os
import pickle
import re
import selectors
import shlex
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from orchestrate import __version__
from orchestrate.cli.main import FROM_LAPTOP
from orchestrate.console.screen import Screen
from orchestrate.remote import installing, messages, rsync, ssh
from orchestrate.remote.laptop_output import Ending, Output, Stream
from orchestrate.remote.messages import Console, Kind, Order, Report, RunReport
from orchestrate.runs import files
from orchestrate.util import interrupts
from orchestrate.util.errors import Refused

_INTERRUPTED = 130
_MOST_SIGNALS = 2  # At the next, we leave without the host, which may be out of reach.

# ssh starts no login shell, and sites put Slurm and Python on the PATH only in one. That shell starts the command
# itself, as `sh` would drop exported functions such as `module`. Its rc files must not read our input, or wait for it.
# The exit status is reported, as ssh's own comes only once all that an rc file or a program left running has ended.
_START = """
cd; folder={folder}; case $folder in /*) ;; *) folder=$PWD/$folder;; esac
export ORCHESTRATE_FIRST= ORCHESTRATE_LAST="$PATH"
[ -e "$folder/.venv/bin/orchestrate" ] && ORCHESTRATE_FIRST=$folder/.venv/bin:
start='exec env PATH="$ORCHESTRATE_FIRST""$PATH":"$ORCHESTRATE_LAST" orchestrate {flag}'
case $SHELL in
*csh) "$SHELL" -c "if (-r /etc/csh.login) source /etc/csh.login
if (-r ~/.login) source ~/.login
$start";;
*) "${{SHELL:-sh}}" -l -c "$start <&3 3<&-" 3<&0 </dev/null;;
esac
report='{mark}["exit", '$?']'; echo "$report" >&2; echo "$report"
"""
# Runs ssh, and ends it when the pipe closes. Should we be killed, the host's command then sees its connection end.
_UNTIL_WE_DIE = '{{ read -r _ </dev/fd/{fd}; kill 0; }} >/dev/null 2>&1 & exec "$@"'


class Session:
    """Entering waits until the command is ready for its order. If that fails, nothing has started."""

    def __init__(self, place: ssh.Place, output: Output | None = None, may_prompt: bool = True) -> None:
        output = output or Output()
        self._place = place
        self._output = output
        self._connection = ssh.connect(place.host, may_prompt)
        self._out = Stream("stdout", output.out)
        self._err = Stream("stderr", output.err)
        self._ending = Ending(output)
        self._signals = 0
        reader, self._lifeline = os.pipe()
        # In a session of its own, ssh does not get the terminal's Ctrl-C, which is ours to pass on.
        self._ssh = subprocess.Popen(
            ["sh", "-c", _UNTIL_WE_DIE.format(fd=reader), "sh", *self._command(FROM_LAPTOP + __version__)],
            pass_fds=[reader],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        os.close(reader)
        assert self._ssh.stdin
        self._input: IO[bytes] = self._ssh.stdin
        self._reports = self._read_reports()

    def _command(self, flag: str) -> list[str]:
        script = _START.format(folder=shlex.quote(self._place.folder), flag=flag, mark=messages.MARK.decode())
        return [*self._connection, ssh.for_any_shell(script)]

    def __enter__(self) -> "Session":
        try:
            ready = next(self._reports, None)
            if ready is None:
                raise self._why_not_ready()
        except BaseException:
            self.__exit__()
            raise
        self._node, self._pid = ready.value
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # ssh has ended by itself.
            os.killpg(self._ssh.pid, signal.SIGKILL)
        self._ssh.__exit__(None, None, None)
        os.close(self._lifeline)

    def _why_not_ready(self) -> ssh.Unreachable:
        said = "".join(f"\n  {line}" for line in self._err.preamble.decode(errors="replace").splitlines()[-3:])
        if not self._ending.is_known:
            return ssh.Unreachable(f"cannot reach {self._place.host}.{said}")
        asked = subprocess.run(self._command("--version"), stdin=subprocess.DEVNULL, capture_output=True)
        found = re.search(rb"(\d+\.\d+\.[\w.+-]+)\n" + re.escape(messages.MARK), asked.stdout)
        return installing.refusal(self._place, found[1].decode() if found else None, said)

    def _read_reports(self) -> Iterator[Report]:
        """Yield stdout's reports, until the command has ended on both streams or the connection has."""
        assert self._ssh.stdout
        assert self._ssh.stderr
        with selectors.DefaultSelector() as selector:
            selector.register(self._ssh.stdout, selectors.EVENT_READ, self._out)
            selector.register(self._ssh.stderr, selectors.EVENT_READ, self._err)
            while selector.get_map():
                for key, _ in selector.select():
                    stream = key.data
                    for report in stream.take(os.read(key.fd, 1 << 16)):
                        if stream is self._out:  # Those on stderr only mark its beginning and its end.
                            yield report
                    if stream.has_ended:
                        selector.unregister(key.fd)
        if self._out.exit_status is not None:
            self._ending.code = self._out.exit_status
            self._ending.is_known = True

    def ask(self, order: Order, contents: Mapping[str, bytes] | None = None) -> Any:
        """Return the answer to a question. `contents` has each file of the order's manifest, by its checksum."""
        self._start(order, Console(), contents or {})
        if not self._ending.is_known:
            raise ssh.Dropped(self._place.host)
        if self._ending.code:
            raise Refused(f"orchestrate has failed on {self._place.host}, with status {self._ending.code}.")
        return self._ending.result

    def run(
        self,
        order: Order,
        contents: Mapping[str, bytes] | None = None,
        reads_input: bool = False,
        on_run: Callable[[RunReport], None] = lambda _: None,
    ) -> Ending:
        """Run a launch, a subcommand or a method to its end. If this raises `Refused`, nothing has started."""
        ending = self._ending
        with contextlib.suppress(EOFError, KeyboardInterrupt), interrupts.handled_by(self._on_signal):
            self._start(order, self._output.console(), contents or {})
            if reads_input:
                threading.Thread(target=self._pass_input_on, daemon=True).start()
            else:
                self._input.close()
            for kind, value in self._reports:
                if kind is Kind.RUN:
                    on_run(files.decode(RunReport, value))
                elif kind is Kind.RESULT:
                    ending.result = value
                elif kind is Kind.REFUSAL:
                    ending.refusal = value
        if ending.was_interrupted and not ending.is_known:
            ending.code = _INTERRUPTED
        return ending

    def _start(self, order: Order, console: Console, contents: Mapping[str, bytes]) -> None:
        """Send the order and the files that the host lacks. Return when the command starts, or has ended."""
        host = self._place.host
        self.send(pickle.dumps((self._place.folder, order, console), protocol=5))
        for kind, value in self._reports:
            if kind is Kind.STARTED:
                return
            if kind is Kind.REFUSAL:
                raise Refused(f"on {host}: {value}")
            if kind is Kind.GONE:
                raise ssh.Unreachable(f"{host} no longer has the run in {value}.")
            if kind is Kind.RESULT:
                self._ending.result = value
            elif kind is Kind.NEEDED:
                folder, checksums = value
                self._push(folder, {checksum: contents[checksum] for checksum in checksums})

    def _push(self, folder: str, contents: Mapping[str, bytes]) -> None:
        try:
            rsync.push(self._connection, ssh.Place(self._place.host, folder), contents)
        except Refused as problem:
            if not self._ending.was_interrupted:  # Otherwise the Ctrl-C has ended rsync.
                raise Refused(f"{problem}\nNothing was started.") from None
        if self._ending.was_interrupted:
            self._input.close()
        else:
            self.send(b"sent\n")

    def send(self, data: bytes) -> None:
        with contextlib.suppress(OSError, ValueError):  # The next read finds the connection gone.
            while data:
                data = data[self._input.write(data) :]

    def _pass_input_on(self) -> None:
        with contextlib.suppress(OSError):  # There is no input.
            while data := os.read(0, 1 << 16):
                self.send(data)
        self._input.close()

    def _on_signal(self, signum: int, _: object) -> None:
        if signum == signal.SIGHUP:  # A closed terminal counts as a dropped connection.
            raise EOFError
        self._ending.was_interrupted = True
        self._signals += 1
        if self._signals > _MOST_SIGNALS:
            raise KeyboardInterrupt
        threading.Thread(target=self._kill, args=(signum,), daemon=True).start()

    def _kill(self, signum: int) -> None:
        """Signal the command. As from a terminal, Ctrl-C goes to its whole group."""
        kill = f"kill -INT -{self._pid}" if signum == signal.SIGINT else f"kill -TERM {self._pid}"
        # A new connection may lead to another login node, where that pid is another process.
        script = f'[ "$(uname -n)" = {shlex.quote(self._node)} ] || exit {ssh.FAILED}; {kill}'
        command = [*self._connection, ssh.for_any_shell(script)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True)
        if done.returncode == ssh.FAILED:
            Screen().say(f"warning: the interrupt has not reached {self._place.host}. `cancel` stops a run.")
