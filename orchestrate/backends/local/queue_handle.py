"""The launcher's handle on the queue process. Light to import, so that the queue can start first."""

import contextlib
import os
import pickle
import signal
import subprocess
import tempfile
import weakref
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from orchestrate.backends.local.sizing import Needs
from orchestrate.backends.protocol import WarmStart
from orchestrate.util import environment, file_descriptors, processes, system


class Order(NamedTuple):
    """The jobs of one submission, as the queue is told of them. The environment travels by pipe, never by file."""

    run: str
    package: Path
    env: dict[str, str]
    set_later: list[str]  # A callback or a sweeper has set these variables, of which the queue's imports knew nothing.
    jobs: list[tuple[int, int, Needs]]  # Each job's number and first attempt.


class QueueHandle:
    def __init__(self, wanted: WarmStart | None) -> None:
        self._opening = wanted and wanted.opening()
        self._is_in_use = False
        self._was_signalled = False
        self.known_variables = dict(os.environ)  # The queue has these, or its scouts see the program set them.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - The queue writes here until there is a run folder.
        carrier = file_descriptors.memory_file()
        os.pwrite(carrier, pickle.dumps(wanted), 0)
        reader, writer = os.pipe()
        self.process = subprocess.Popen(
            processes.engine_command("queue", carrier),
            stdin=reader,
            stdout=self._log,
            stderr=self._log,
            env=environment.without_stale(os.environ),
            pass_fds=[carrier],
            start_new_session=True,  # Ctrl-C and a hang-up are the launcher's to pass on.
        )
        os.close(carrier)
        os.close(reader)
        self.id = system.ProcessId.of(self.process.pid)
        self._connection = Connection(writer, readable=False)
        self.close = weakref.finalize(self, _close, self.process, self._connection)

    def suits(self, wanted: WarmStart | None) -> bool:
        """A queue that was told to stop is never replaced, or a trial that was being planned meanwhile would run on."""
        if self._was_signalled:
            return True
        return self.process.poll() is None and (self._is_in_use or self._opening == (wanted and wanted.opening()))

    def submit(self, run: Path, package: Path, jobs: list[tuple[int, int, Needs]]) -> None:
        self._is_in_use = True
        set_later = [name for name, _ in os.environ.items() - self.known_variables.items()]
        self.send(Order(str(run), package, dict(os.environ), set_later, jobs))

    def send(self, message: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # The console finds the queue dead, and says so.
            self._connection.send(message)

    def detach(self) -> None:
        self.send("detach")
        self.close.detach()

    def signal(self, signum: int) -> None:
        self._was_signalled = True
        self.process.send_signal(signum)
        self.process.send_signal(signal.SIGCONT)

    def early_output(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip()


def _close(process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    connection.close()
    process.terminate()
    process.send_signal(signal.SIGCONT)
    with contextlib.suppress(subprocess.TimeoutExpired):  # Jobs that are saving have their grace.
        process.wait(2)
