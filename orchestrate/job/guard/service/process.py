"""Runs in a service's guard: starts its command, tells when that is ready and when it has died, and ends it.

The guard adopts orphans. So a server that puts itself in the background is still watched, and still ended.
"""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from orchestrate.job.guard import descendants
from orchestrate.job.guard.deadlines import IDLE_PROCESSES_S, ExitTimeout
from orchestrate.job.guard.service import ports, shield
from orchestrate.job.guard.service.readiness import HttpTest, LogTest
from orchestrate.job.rank import executable
from orchestrate.runs.service_settings import Service
from orchestrate.util import processes, system
from orchestrate.util.clock import Backoff
from orchestrate.util.words import how_ended

_REPLACEMENT_S = 10  # Once the process that listened has died, its parent has this long to start another.
_LISTENER_SEARCH_S = 5
_CPU_SHARE = 0.05  # A search for listeners reads all of /proc, which takes a while on a busy node.
_MOST_PORTS_NAMED = 4


@dataclass(frozen=True)
class Command:
    service: Service  # Its command has its addresses by now.
    env: Mapping[str, str]  # `HOST` and `PORT` are among them.
    cwd: str
    log: Path
    is_shielded: bool = False


@dataclass(frozen=True)
class Death:
    what: str  # The words that follow the service's name.
    code: int | None = None
    advice: str = ""


class ServiceProcess:
    def __init__(self, command: Command, log: int) -> None:
        """`log` is the descriptor for its output. The caller must have no other thread yet."""
        self._service = command.service
        self._host = command.env["HOST"]
        self._port = int(command.env["PORT"])
        self._kind, _, argument = command.service.ready.partition(":")
        self._http_test = HttpTest(self._host, self._port, argument)
        self._log_test = LogTest(command.log, argument if self._kind == "log" else "")
        self._codes: dict[int, int] = {}
        self._servers: list[psutil.Process] = []  # The processes that were last seen to listen on the port.
        self._servers_died_at = math.inf
        self._searched_at = -math.inf
        self._search_cpu_s = 0.0
        self._backoff = Backoff(longest_s=0.5, shortest_s=0.01, share=0.03)
        self.is_ready = False
        self.pid = processes.fork(lambda: _become_service(command, log))

    @property
    def has_listened(self) -> bool:
        return bool(self._servers)

    def pause_s(self) -> float:
        """Return how soon `check` should be called again, if no child ends before."""
        if self.is_ready:
            return 1
        return max(self._backoff.pause_s(), self._search_cpu_s / _CPU_SHARE)

    def check(self) -> Death | None:
        """Bring `is_ready` up to date, and return the service's death if it has come."""
        self._codes |= processes.reap()
        death = self._death()
        if death or self.is_ready:
            return death
        self.is_ready = self._passes_test()
        if self.is_ready:
            self.is_listening()
        elif self._backoff.waited_s() > self._service.ready_timeout_s:
            return Death(f"was not ready after {self._service.ready_timeout_s:g} s", advice=self.why_not_ready())
        return None

    def is_listening(self) -> bool:
        began = time.thread_time()
        servers = [each.process for each in ports.listeners() if each.serves(self._host, self._port)]
        self._search_cpu_s = time.thread_time() - began
        self._searched_at = time.monotonic()
        if servers:
            self._servers = servers
            self._servers_died_at = math.inf
        return bool(servers)

    def why_not_ready(self) -> str:
        if self._kind == "log":
            return f"No line of its output matches {self._service.ready.removeprefix('log:')!r}."
        if self.is_listening():
            return f"GET {self._service.ready.removeprefix('http:')} {self._http_test.answer}."
        text = f"No process of it listens on $HOST:$PORT, which is {self._host}:{self._port}."
        others = sorted({f"{each.host}:{each.port}" for each in ports.listeners()})
        if others:
            text += f" It listens on {', '.join(others[:_MOST_PORTS_NAMED])}."
        return text

    def _passes_test(self) -> bool:
        if self._kind == "none":
            return True
        if self._kind == "log":
            return self._log_test.has_passed()
        return self.is_listening() and (self._kind == "port" or self._http_test.has_passed())

    def _death(self) -> Death | None:
        code = self._codes.get(self.pid)
        if code:
            return Death(how_ended(code), code)
        has_lost_server = self._has_lost_server()
        if code == 0 and (has_lost_server or not (self._servers or descendants.of_the_program())):
            self._codes |= processes.reap()
            in_background = [self._codes[each.pid] for each in self._servers if each.pid in self._codes]
            last_code = in_background[0] if in_background else list(self._codes.values())[-1]
            return Death(how_ended(last_code), last_code)
        if has_lost_server and time.monotonic() > self._servers_died_at + _REPLACEMENT_S:
            return Death("has lost the process that listened on its port")
        return None

    def _has_lost_server(self) -> bool:
        """A server may close its port and work on. Only the end of its process proves a death."""
        if not self._servers:
            if self.is_ready and time.monotonic() > self._searched_at + _LISTENER_SEARCH_S:
                self.is_listening()
            return False
        if any(map(_lives, self._servers)) or self.is_listening():
            return False
        self._servers_died_at = min(self._servers_died_at, time.monotonic())
        return True


def _lives(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _become_service(command: Command, log: int) -> None:
    os.setsid()  # A script's `kill 0` then spares the guard.
    system.redirect(0, os.devnull)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(command.cwd)
    os.environ.clear()
    os.environ.update(command.env)
    if command.is_shielded:
        shield.put_up()
    executable.become_shell(command.service.command)


def end_all(grace_s: float, wait: Callable[[float], bool]) -> str:
    """Ask all the guard's descendants to end, and wait while they work on that. Return those that had to be killed.

    `wait` sleeps for some seconds, and returns true to cut the grace short.
    """
    left = descendants.of_the_program() if grace_s else []
    for process in left:  # A shell would pass no signal on.
        processes.send(process.pid, signal.SIGTERM)
        processes.send(process.pid, signal.SIGCONT)
    timeout = ExitTimeout(IDLE_PROCESSES_S, grace_s)
    while left and not (timeout.has_run_out() or wait(0.1)):
        processes.reap()
        left = descendants.of_the_program()
    killed = descendants.names(left)
    processes.end_descendants()
    return killed
