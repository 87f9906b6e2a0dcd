"""Runs in the driver: one loop over its steps, with one log and one heartbeat.

A step that runs the user's program leaves it imported, so the driver then starts over in a new interpreter. It keeps
its process id, and with that its heartbeat and its jobs. All else that it needs is in the run folder.
"""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from orchestrate.console.screen import Screen
from orchestrate.driver.notifying import Notifying
from orchestrate.driver.stage_start import StageStart
from orchestrate.driver.steps import Feeding, Step, SweepEnd
from orchestrate.launch import drivers
from orchestrate.launch.request import LaunchRequest
from orchestrate.runs import heartbeats, locks
from orchestrate.runs.folder import RunFolder
from orchestrate.util import interrupts, processes, system
from orchestrate.util.errors import Refused, RefusedExit, exit_on_refusal
from orchestrate.util.system import ProcessId

_IDLE_PAUSE_S = 60
_GONE = "gone"  # In the place of a message: the command has closed the connection.


def main(first_step: str, path: str = "") -> int:
    interrupts.note_them()
    driver = drivers.this_process = Driver(Connection(os.dup(0)))
    system.redirect(0, os.devnull)
    Screen.gives_advice = False
    if first_step == drivers.SEARCH:
        driver.run_program(driver.launch_search, then=drivers.WATCH)
    driver.attach(RunFolder(path), system.PACKAGE)
    if first_step == drivers.STAGE:
        driver.wait_for_stage()
    driver.loop(message=first_step)
    return 0


class Driver:
    def __init__(self, command: Connection) -> None:
        self.id = ProcessId.own()
        self._command = command
        self._run: RunFolder | None = None  # A new search has none at first.
        self._package = system.PACKAGE
        self._steps: list[Step] = []
        self._runs_program = False

    def attach(self, run: RunFolder, package: Path) -> None:
        """Begin to work for the run. Whatever a dead driver has left undone is now this one's."""
        if self._run:
            return
        self._run = run
        self._package = package
        processes.switch_to_copy(package)
        heartbeats.beat(self._write_heartbeat(run), until=threading.Event())
        for dead in heartbeats.dead_drivers(run):
            heartbeats.remove(run, dead)
        self._steps = [Feeding(run, package), Notifying(run), SweepEnd(run)]

    def _write_heartbeat(self, run: RunFolder) -> Path:
        return heartbeats.add(run, heartbeats.Heartbeat(self.id, is_driver=True, runs_program=self._runs_program))

    def wait_for_stage(self) -> None:
        assert self._run
        with exit_on_refusal():
            self._steps.append(StageStart(self._run, is_attached=False))
        self._answer(None)

    def loop(self, message: str | None) -> None:
        assert self._run
        while not self._run.is_gone():
            self.tend(everything=message in (drivers.CATCH_UP, _GONE))
            for step in self._steps:
                if step.program:
                    then = drivers.CATCH_UP if message == drivers.CATCH_UP else drivers.WATCH
                    self.run_program(step.program, then)
            if message == drivers.CATCH_UP:
                self._answer(None)
            pauses = [step.backoff.pause_s() for step in self._steps if step.has_work]
            if self._command.closed and not pauses:
                break
            message = self._listen(min(pauses, default=_IDLE_PAUSE_S))
        heartbeats.remove(self._run, self.id)

    def tend(self, everything: bool = False) -> None:
        """Advance each step that is due. A search calls this too, between its own decisions."""
        for step in self._steps:
            if step.has_work and (everything or step.is_due()):
                step.advance_safely()

    def wake(self) -> None:
        for step in self._steps:
            step.wake()

    def catch_up(self) -> None:
        self.wake()
        self.tend(everything=True)

    def let_go(self) -> None:
        """Nothing to do: the loop ends when its steps have."""

    def _listen(self, seconds: float) -> str | None:
        """Sleep, and return the command's message if one comes."""
        if self._command.closed:
            time.sleep(seconds)
            return None
        if not self._command.poll(seconds):
            return None
        self.wake()
        try:
            return str(self._command.recv())
        except (EOFError, OSError):  # The command has ended, perhaps just after it has submitted more.
            self._command.close()
            return _GONE

    def _answer(self, answer: Path | Refused | None) -> None:
        with contextlib.suppress(OSError):  # The command has gone.
            self._command.send(answer)

    def run_program(self, action: Callable[[], None], then: str) -> NoReturn:
        """Python ends the program as it ends any other, and our handler, which is the last, then starts over."""
        atexit.register(self._start_over, then)
        self._runs_program = True
        if self._run:
            self._write_heartbeat(self._run)
        action()
        raise SystemExit(0)

    def _start_over(self, first_step: str) -> None:
        if self._run is None:
            return
        locks.release_own(self._run, locks.Role.SWEEP)
        self._leave_command(self._run, answer=None)  # A search may have failed before its command could return.
        if not self._command.closed:  # Otherwise the input stays empty, which reads as a command that has ended.
            os.dup2(self._command.fileno(), 0)
        processes.become(processes.engine_command("driver", first_step, self._run.path, package=self._package))

    def launch_search(self) -> None:
        from orchestrate.launch import start

        request: LaunchRequest
        sys.path[:], request = self._command.recv()
        try:
            with exit_on_refusal(os_errors=False):
                start.launch(request)
        except RefusedExit as refusal:
            self._answer(Refused(refusal.message))
            raise

    def announce(self, run: RunFolder) -> None:
        self._leave_command(run, answer=run.path)

    def _leave_command(self, run: RunFolder, answer: Path | None) -> None:
        """Only a search's driver begins on its command's terminal, and only until this is first called."""
        system.flush_output()
        if os.getsid(0) != os.getpid():
            os.setsid()
            for fd in (1, 2):
                system.redirect(fd, run.driver_log)
            self._answer(answer)
