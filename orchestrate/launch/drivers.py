"""Starts a run's driver, and talks to it. `driver/loop.py` is the other end.

A command starts one driver at most, which inherits its environment, as the jobs that it submits must. The driver stays
at least for as long as the command keeps the connection, so it cannot leave just as the command submits more.
"""

import contextlib
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

from orchestrate.launch.request import LaunchRequest
from orchestrate.runs import files, heartbeats
from orchestrate.runs.folder import RunFolder
from orchestrate.util import processes
from orchestrate.util.errors import Refused, RefusedExit
from orchestrate.util.system import ProcessId

WATCH, STAGE, SEARCH = "watch", "stage", "search"  # What a driver begins with.
WAKE = "wake"  # There are new jobs.
CATCH_UP = "catch up"  # The same, and the command waits for an answer, which comes after one round of all steps.


class Driver(Protocol):
    id: ProcessId

    def wake(self) -> None: ...

    def tend(self) -> None:
        """Called in each round of a process that follows the jobs."""

    def catch_up(self) -> None:
        """Return once all that is due has been done."""

    def let_go(self) -> None:
        """Called when this process needs the driver no more."""


class ThisProcess(Driver, Protocol):
    def attach(self, run: RunFolder, package: Path) -> None: ...

    def announce(self, run: RunFolder) -> None:
        """Let the command return, which has been waiting for a search to get under way."""


this_process: ThisProcess | None = None  # Set in a driver, which launches a stage or a search itself.
_started: dict[Path, "Started"] = {}


def start(run: RunFolder, package: Path) -> Driver:
    """Return this command's driver for the run, which is started if there is none yet."""
    if this_process:
        this_process.attach(run, package)
        return this_process
    if run.path not in _started:
        _started[run.path] = Started(run, package, WATCH, os.environ)
    _started[run.path].tend()
    return _started[run.path]


def of(run: RunFolder) -> Driver | None:
    return this_process or _started.get(run.path)


class Started:
    """A driver in a process of its own."""

    def __init__(self, run: RunFolder, package: Path, first_step: str, env: Mapping[str, str]) -> None:
        self._run = run
        self._package = package
        self._env = dict(env)
        self._start(first_step)

    def _start(self, first_step: str) -> None:
        command = processes.engine_command("driver", first_step, self._run.path, package=self._package)
        with self._run.driver_log.open("a") as log:
            self._process, self._connection = _spawn(
                command, stdout=log, stderr=log, env=self._env, start_new_session=True
            )
        self.id = ProcessId.of(self._process.pid)
        heartbeats.add(self._run, heartbeats.Heartbeat(self.id, is_driver=True))

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # The driver has died, which `tend` and `status` notice.
            self._connection.send(WAKE)

    def tend(self) -> None:
        """Replace a driver that was killed. One that has crashed would only crash again."""
        if (self._process.poll() or 0) < 0:
            self._connection.close()
            self._start(WATCH)

    def catch_up(self) -> None:
        self.tend()
        with contextlib.suppress(OSError, EOFError):
            self._connection.send(CATCH_UP)
            self._connection.recv()

    def wait_until_ready(self) -> None:
        """A stage's driver answers once it holds the sweep lock."""
        try:
            self._connection.recv()
        except (OSError, EOFError):
            raise Refused(
                f"nothing waits to start {self._run}: {files.tail(self._run.driver_log)}\nTry `resume`."
            ) from None

    def let_go(self) -> None:
        self._connection.close()
        _started.pop(self._run.path, None)


def start_search(request: LaunchRequest) -> RunFolder:
    """Have a driver launch a search, which needs the program to its end. Return once the first trials are submitted.

    Until then the driver has our terminal, and gets its Ctrl-C.
    """
    process, connection = _spawn(processes.engine_command("driver", SEARCH), stdout=sys.stderr)
    with connection, contextlib.suppress(OSError, EOFError):
        connection.send(([os.path.abspath(entry) for entry in sys.path], request))
        answer = connection.recv()
        if isinstance(answer, Refused):
            raise RefusedExit(str(answer))
        if answer is None:  # The driver has printed its error, and stays for the trials that it has submitted.
            raise SystemExit(1)
        return RunFolder(answer)
    raise SystemExit(process.wait())


def _spawn(command: list[str], **options: Any) -> "tuple[subprocess.Popen[bytes], Connection]":
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        return subprocess.Popen(command, stdin=theirs.fileno(), **options), ours
