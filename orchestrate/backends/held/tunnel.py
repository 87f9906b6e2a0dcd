"""A command's connection to an allocation's queue, through a relay that srun runs on its first node."""

import subprocess
import tempfile
import time
import weakref
from typing import Any

from orchestrate.backends.held import messages
from orchestrate.backends.held.granted import Granted
from orchestrate.backends.slurm import scheduler
from orchestrate.runs import files
from orchestrate.util import channels, processes
from orchestrate.util.channels import Channel, Message
from orchestrate.util.errors import Refused
from orchestrate.util.system import ProcessId

_ANSWER_S = 120


class Tunnel:
    def __init__(self, granted: Granted) -> None:
        self._granted = granted
        self._queue: ProcessId | None = None
        self._queues_srun: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - Both sruns write their complaints here.
        self._unread: list[Message] = []
        self._srun = self._start("relay", messages.socket_name(granted.id), subprocess.PIPE)
        assert self._srun.stdin
        assert self._srun.stdout
        self._channel = Channel(self._srun.stdout.fileno(), self._srun.stdin.fileno())
        self.close = weakref.finalize(self, channels.hang_up, self._srun)

    def _start(self, role: str, argument: str, pipes: int) -> "subprocess.Popen[bytes]":
        granted = self._granted
        return subprocess.Popen(
            [*granted.srun(granted.first_node), "--chdir=/", *processes.engine_command(role, argument)],
            stdin=pipes,
            stdout=pipes,
            stderr=self._log,
            env=scheduler.clean_environment(),
            start_new_session=True,  # Ctrl-C and a hang-up are the command's to pass on.
        )

    @property
    def is_open(self) -> bool:
        self._unread += self._channel.receive()
        return not self._channel.is_closed

    def queue(self) -> ProcessId:
        """Wait until the queue has answered, and start one if the allocation has none."""
        while self._queue is None:
            message = self._answer()
            if "queue" in message:
                self._queue = files.decode(ProcessId, message["queue"])
            elif self._granted.is_ours:
                raise Refused(
                    f"Slurm job {self._granted.id} takes no launches: it runs jobs of its own, or it is a hold that "
                    "is ending, or that another version of Orchestrate has made. `hold` gets an allocation that does."
                )
            else:  # Of two that are started at once, one ends again.
                self._queues_srun = self._start("held", self._granted.id, subprocess.DEVNULL)
        return self._queue

    def send(self, **message: Any) -> None:
        self._channel.send(**message)

    def ask(self, **message: Any) -> None:
        """Return once the queue has acted on the message."""
        self.send(**message)
        if refusal := self._answer().get("refusal"):
            raise Refused(refusal)

    def _answer(self) -> Message:
        deadline = time.monotonic() + _ANSWER_S
        while not self._unread:
            self._unread += self._channel.receive(timeout=0.5)
            has_failed = self._queues_srun and self._queues_srun.poll()
            if not self._unread and (self._channel.is_closed or has_failed or time.monotonic() > deadline):
                raise Refused(self._complaint())
        return self._unread.pop(0)

    def _complaint(self) -> str:
        text = f"cannot reach the nodes of Slurm job {self._granted.id}. If it has ended, `hold` gets a new allocation."
        return "\n  ".join([text, *channels.said_in(self._log)])
