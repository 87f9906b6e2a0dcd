"""Runs in the supervisor: starts the sender for an attempt, and waits a limited time for it at the end."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job, State
from orchestrate.util import environment, processes

_LAST_WAIT_S = 60
_LAST_WAIT_IF_INTERRUPTED_S = 8  # The scheduler will not wait long, and a next attempt sends what is left.


class Sending:
    """The supervisor's handle on the sender. A job without a tracker has no sender."""

    def __init__(self, run: RunFolder, job: Job, job_dir: Path) -> None:
        self._run = run
        self._job = job
        self._job_dir = job_dir
        self._process: subprocess.Popen[bytes] | None = None
        self.warnings: list[str] = []

    @property
    def pids(self) -> list[int]:
        return [self._process.pid] if self._process else []

    def start(self) -> None:
        if self._job.settings.tracker:
            self._process = subprocess.Popen(
                processes.engine_command("send", self._run.path, self._job.number),
                env={**os.environ, **self._job.env, environment.JOB_DIR: str(self._job_dir)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # The clients' messages may hold a password.
                bufsize=0,
                start_new_session=True,
            )

    def finish(self, state: State, signals: processes.Signals) -> None:
        """Notify the sender of how the attempt has ended, and take its warnings. The caller then ends it."""
        if not (self._process and self._process.stdin and self._process.stdout):
            return
        with self._process.stdin as orders, self._process.stdout as answers:
            with contextlib.suppress(BrokenPipeError):
                orders.write(f"{state.value}\n".encode())
            wait_s = _LAST_WAIT_S if state in (State.COMPLETED, State.FAILED) else _LAST_WAIT_IF_INTERRUPTED_S
            has_answer = _wait_for(answers.fileno(), wait_s, signals)
            answer = answers.read(1 << 16).decode(errors="replace") if has_answer else ""
        late = f"{self._job.settings.tracker} may lack its last metrics, as the sending did not end in time"
        self.warnings = list(filter(None, (answer or late).splitlines()))


def _wait_for(fd: int, seconds: float, signals: processes.Signals) -> bool:
    """A request to stop ends the wait. It is sent again, as it also concerns any restart."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        received, ready = signals.wait(left, fd)
        requests = received - {signal.SIGCHLD}
        for signum in requests:
            signal.raise_signal(signum)
        if ready or requests:
            return bool(ready)
    return False
