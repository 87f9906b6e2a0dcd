"""Serves one ssh session on the host: takes the project in, runs the command, and tells of runs.

The command is a child that never sees the connection. So a launch goes on when the laptop is gone.
"""

import contextlib
import dataclasses
import fcntl
import os
import queue
import select
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import tty
from pathlib import Path
from typing import IO

from orchestrate.backends import control, stage_status
from orchestrate.launch.request import LaunchRequest
from orchestrate.remote import copy_state, receiving, wire
from orchestrate.remote.project import checksum
from orchestrate.remote.wire import Kind, Message
from orchestrate.runs import files, find
from orchestrate.runs.folder import RunFolder
from orchestrate.util.errors import Refused, refusal_of
from orchestrate.util.words import plain

_POLL_S, _PATIENCE_S = 0.1, 30
_MOST_WAITING = 64  # So many frames may wait for the laptop to take them.
_MOST_NAMED = 6
_GAP = wire.frame(Kind.ERR, b"\nsome output was left out, as it was not read. `logs` has it\n")


class Agent:
    def __init__(self) -> None:
        self._from, self._to = sys.stdin.buffer, os.dup(1)
        os.dup2(2, 1)
        self._lock: IO[str] | None = None
        self._outbox: queue.Queue[bytes] = queue.Queue(_MOST_WAITING)
        self._is_behind = False

    def serve(self) -> None:
        threading.Thread(target=self._write, daemon=True).start()
        self._outbox.put(wire.GREETING)
        try:
            asked = wire.read_message(self._from)
            self._folder = receiving.Folder(Path(os.path.realpath(Path.home() / asked["folder"])))
            {"look": self._look, "recall": self._recall, "run": self._run}[asked["to"]](asked)
        except EOFError:  # The laptop has gone before anything was started.
            return
        except Refused as refusal:
            self._outbox.put(wire.message(refusal=str(refusal)))
        except OSError as error:
            self._outbox.put(wire.message(refusal=str(refusal_of(error))))
        self._let_go()
        self._outbox.join()

    def _write(self) -> None:
        while True:
            data = memoryview(self._outbox.get())
            with contextlib.suppress(OSError):  # The laptop has gone.
                while data:
                    data = data[os.write(self._to, data) :]
            self._outbox.task_done()

    def _look(self, asked: Message) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.chdir(self._folder.root / asked["cwd"])
        runs = []
        for word in asked["runs"]:
            found = find.matching(word)
            runs.append(self._about(found[0], with_jobs=True) if found else None)
        facts = {"project": str(self._folder.root), "command": sys.argv[0], "has_slurm": bool(shutil.which("sbatch"))}
        self._outbox.put(wire.message(runs=runs, **facts))

    def _recall(self, asked: Message) -> None:
        """Say which run a launch has made. One that is still planning holds the lock, and is waited for."""
        self._take_lock()
        run = self._run_of(asked["token"])
        self._outbox.put(wire.message(run=run and self._about(run)))

    def _run_of(self, token: str) -> RunFolder | None:
        answer = self._folder.answer(token)
        return RunFolder(os.fsdecode(files.read_bytes(answer))) if files.is_listed(answer) else None

    def _about(self, run: RunFolder, with_jobs: bool = False) -> Message:
        about: Message = {"path": str(run.path), "project": str(self._folder.root), "record": None}
        if not run.is_gone():
            if with_jobs:
                about["may_grow"] = control.may_grow(run)  # This comes first, or the last jobs could be added unseen.
                about["standing"] = [found.state, found.note] if (found := stage_status.of(run)) else None
                about["jobs"] = list(map(copy_state.Sighting.of, control.survey(run)))
            about["stage"], about["record"] = run.waiting_stage(), run.read()
        return about

    def _take_lock(self) -> None:
        note = f"waiting for another launch in {self._folder.root}"
        self._lock = self._folder.lock(lambda: self._outbox.put(wire.message(note=note)))

    def _let_go(self) -> None:
        if self._lock:
            self._lock.close()

    def _run(self, asked: Message) -> None:
        order, token = asked["order"], asked.get("token")
        if unknown := order.get("request", {}).keys() - {field.name for field in dataclasses.fields(LaunchRequest)}:
            self._outbox.put(wire.message(is_too_old=", ".join(sorted(unknown))))
            return
        for path, created in order.get("created", {}).items():  # The folder may hold another run by now.
            if RunFolder(path).is_gone() or RunFolder(path).read().created != created:
                self._outbox.put(wire.message(is_gone=path))
                return
        cwd = self._folder.root / asked["cwd"]
        if "files" in asked:
            self._folder.root.mkdir(asked.get("mode", 0o777) & 0o777 | 0o700, parents=True, exist_ok=True)
            cwd.mkdir(parents=True, exist_ok=True)
            os.chdir(cwd)
            is_first = self._folder.is_new()
            self._receive(asked["files"])
            if is_first:
                self._tell_of_missing(asked["left_out"], "only code and configs are sent, and not")
            self._tell_of_missing(asked.get("withheld", []), "what git ignores or only you can read is not sent:")
        if token:
            sent = [str(self._folder.root / name) for name in asked["files"]]
            order["request"]["origin"] |= {"sent": sent, "answer": str(self._folder.answer(token))}
        else:
            self._let_go()
        self._outbox.put(wire.message(is_ready=True))
        signal.alarm(_PATIENCE_S)  # A laptop that has fallen silent must not keep the lock.
        terminal = wire.read_message(self._from)
        signal.alarm(0)
        # `python launch.py` runs the package and the conf/ beside it, so the same must hold for their copies.
        program = [str(self._folder.root / asked["launcher"])] if asked.get("launcher") else sys.orig_argv[1:-1]
        with tempfile.TemporaryFile(buffering=0) as shared:
            shared.write(files.encode(order))
            command = [sys.executable, *program, wire.ORDER, str(shared.fileno())]
            child, outputs = _start(command, cwd if cwd.is_dir() else Path.home(), terminal, shared.fileno())
            threading.Thread(target=self._listen, args=(child, asked["outlives"]), daemon=True).start()
            self._pass_output_on(child, outputs, token, may_skip=asked["outlives"])
            shared.seek(0)
            refusal = os.fsdecode(shared.read()) if child.returncode == 2 else ""
        code = child.returncode if child.returncode >= 0 else 128 - child.returncode
        self._let_go()
        if self._is_behind:
            self._outbox.put(_GAP)
        self._outbox.put(wire.message(code=code, refusal=refusal))

    def _receive(self, wanted: receiving.Listing) -> None:
        """Nothing changes until all has arrived. The lock is not held meanwhile, as the laptop may fall silent."""
        contents: dict[str, bytes] = {}
        while True:
            self._take_lock()
            update = self._folder.plan(wanted)
            needed = [name for name in update.added + update.replaced if wanted[name][0] not in contents]
            if not needed:
                self._folder.apply(update, wanted, contents)
                return
            self._let_go()
            self._outbox.put(wire.message(needed=needed))
            for _ in needed:
                data = wire.read(self._from)[1]
                contents[checksum(data)] = data

    def _tell_of_missing(self, names: list[str], opening: str) -> None:
        if missing := [name for name in names if not os.path.lexists(self._folder.root / name)]:
            shown = plain(", ".join(missing[:_MOST_NAMED])) + ", ..." * (len(missing) > _MOST_NAMED)
            fix = f"If your jobs read that, copy it to {self._folder.root}"
            self._outbox.put(wire.message(note=f"{opening} {shown}. {fix}"))

    def _listen(self, child: "subprocess.Popen[bytes]", outlives: bool) -> None:
        assert child.stdin
        with contextlib.suppress(EOFError, OSError):
            while True:
                kind, data = wire.read(self._from)
                with contextlib.suppress(OSError, ValueError):  # The command has ended, or reads no more.
                    if kind is Kind.SIGNAL:
                        _send(child, signal.Signals[data.decode()])
                    elif data:
                        child.stdin.write(data)
                    else:
                        child.stdin.close()
        child.stdin.close()
        if not outlives:
            _send(child, signal.SIGINT)

    def _pass_output_on(
        self, child: "subprocess.Popen[bytes]", outputs: dict[int, Kind], token: str | None, may_skip: bool
    ) -> None:
        """The laptop hears of a launch's run once that has its snapshot, once it has jobs, and at the end."""
        told: Message = {}
        while True:
            has_ended = child.poll() is not None  # Its own children may keep the pipes open, so it ends the loop.
            pause = _POLL_S if outputs else _POLL_S / 20
            ready = select.select(list(outputs), [], [], 0 if has_ended else pause)[0]
            is_last = has_ended and not ready
            has_jobs = told.get("record") and told["record"].jobs
            may_have_news = is_last or not told or (ready and not has_jobs)
            if token and may_have_news and (run := self._run_of(token)):
                self._let_go()
                if (about := self._about(run)) != told:
                    self._outbox.put(wire.message(run=(told := about)))
            if is_last:
                return
            for fd in ready:
                data = b""
                with contextlib.suppress(OSError):  # A terminal's end is an error.
                    data = os.read(fd, 1 << 16)
                if data:
                    self._show(wire.frame(outputs[fd], data), may_skip)
                else:
                    del outputs[fd]

    def _show(self, frame: bytes, may_skip: bool) -> None:
        """A laptop that sleeps takes nothing, and must not hold up a search, which its launcher steers."""
        if self._is_behind and self._outbox.empty():
            self._is_behind = False
            self._outbox.put(_GAP)
        if not self._is_behind:
            try:
                self._outbox.put(frame, timeout=_PATIENCE_S if may_skip else None)
            except queue.Full:
                self._is_behind = True


def _send(child: "subprocess.Popen[bytes]", signum: int) -> None:
    """A terminal sends Ctrl-C to all that the command has started in its group."""
    if signum != signal.SIGINT:
        child.send_signal(signum)
    elif child.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signum)


def _start(
    command: list[str], cwd: Path, terminal: Message, shared: int
) -> tuple["subprocess.Popen[bytes]", dict[int, Kind]]:
    out = _output(terminal["sizes"].get(Kind.OUT.name))
    err = out if terminal["is_merged"] else _output(terminal["sizes"].get(Kind.ERR.name))
    child = subprocess.Popen(
        command,
        bufsize=0,
        cwd=cwd,
        env=os.environ | terminal["variables"] | {"PWD": str(cwd)},
        stdin=subprocess.PIPE,
        stdout=out[1],
        stderr=err[1],
        pass_fds=[shared],
        start_new_session=True,
    )
    for fd in {out[1], err[1]}:
        os.close(fd)
    return child, {err[0]: Kind.ERR, out[0]: Kind.OUT}


def _output(size: list[int] | None) -> tuple[int, int]:
    """Return the two ends of a terminal of that size, or else of a pipe."""
    if size is None:
        return os.pipe()
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))
    return ours, theirs
