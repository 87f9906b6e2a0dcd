"""The messages between a guard and its supervisor, and the connection that carries them as lines of JSON.

Both ends run the same copy of this package, so the messages are free to change.
Files would not do: on NFS they show late, and a thousand guards that poll would swamp the server.
"""

import contextlib
import dataclasses
import json
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from orchestrate.runs.records import Stop

REMOTE = "remote"  # The option by which a guard knows that a scheduler has started it.
# The options of a service's guard.
OWN_NODE = "own-node"  # No process of ours is above it on its node.
SHIELDED = "shielded"  # The scheduler signals every process, and the service is to be spared.

_LONGEST_MESSAGE = 1 << 24


@dataclass(frozen=True)
class Instruction:
    """What the supervisor wants of all guards by now. Each instruction replaces the one before."""

    stop: Stop | None = None
    abort: bool = False  # The attempt has failed. A rank whose program has ended may still finish its exit.
    kill: bool = False  # Not even such a rank is waited for.
    request: int = 0  # The supervisor raises this number to ask for a Sample.
    profile_s: float = 0  # With this, the answer is a Profile over that many seconds.
    services: dict[str, list[str]] | None = None  # Their addresses, once all are ready. The ranks start then.
    secret: str = ""  # A password that the attempt's ranks and services share.


@dataclass(frozen=True)
class Collective:
    """A call in which a rank waits for others."""

    name: str
    number: int | None = None
    group: str = ""
    members: list[int] = field(default_factory=list)  # Empty for all the job's ranks.
    peer: int | None = None  # Only a send or a receive has one.
    sizes: str = ""  # Set only where the ranks must agree in them.
    batch: list[tuple[str, int]] = field(default_factory=list)  # The call is one of these sends and receives.

    @property
    def route(self) -> str:
        """Return the key by which a rank counts its sends or receives of this kind."""
        return f"{self.name} {self.peer} {self.group}"


@dataclass(frozen=True)
class Sample:
    """A guard's report of what its rank is doing now."""

    request: int = 0  # The `Instruction.request` that it answers.
    where: str = ""  # The innermost line of the user's code.
    stacks: str = ""
    frozen: bool = False
    debugged: bool = False
    joined: bool = False
    joining: bool = False
    collective: Collective | None = None
    finished_collectives: int | None = None
    entered: dict[str, int] = field(default_factory=dict)  # The latest collective's number in each group.
    transfers: dict[str, int] = field(default_factory=dict)  # Sends or receives so far, by `Collective.route`.
    is_computing: bool = False
    worker: int | None = None  # The loader worker that the rank waits for.
    worker_where: str = ""
    epochs: int = 0  # How often the rank has read a loader to its end.
    batches: int = 0  # The batches in the latest of those epochs.
    lock_file: str = ""  # The rank waits until another process's build of an extension removes this file.
    builds_extension: bool = False
    blocked_import: str = ""  # The rank waits for a helper while it imports this file, and the helper for the import.
    services: list[str] = field(default_factory=list)  # The rank is blocked on its connections to these.
    service_calls: dict[str, float] = field(default_factory=dict)  # Seconds since it last called each service.


@dataclass(frozen=True)
class ProgressReport:
    """A guard's report of how its rank has fared since the one before."""

    has_advanced: bool  # The main thread has, or what that waits for.
    has_worked: bool  # There was any sign of work at all.
    waited_s: float = 0  # How long the rank has waited for other ranks at one place.
    collective: Collective | None = None


@dataclass(frozen=True)
class ServiceFailure:
    """A guard's report that its service has died, or was never ready."""

    time: float
    what: str  # The words that follow the service's name.
    code: int | None = None  # Its exit code, if it has ended.
    last_lines: str = ""
    advice: str = ""
    is_lost: bool = False  # The guard itself is gone.


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.is_closed = False
        self._unread = b""
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @property
    def peer(self) -> str:
        """Return the other side's IP address, or nothing if it is gone."""
        with contextlib.suppress(OSError):
            return str(self.socket.getpeername()[0])
        return ""

    def send(self, **message: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` will find the other side gone.
            self.socket.sendall(json.dumps(message, default=dataclasses.asdict).encode() + b"\n")

    @contextlib.contextmanager
    def using_files(self) -> Iterator[None]:
        """Tell the supervisor, which could not otherwise tell a stalled file system from a dead node."""
        self.send(is_using_files=True)
        try:
            yield
        finally:
            self.send(is_using_files=False)

    def wait_until_closed(self) -> None:
        """To close with a message unread would reset the link, and lose our last one."""
        while not self.is_closed:
            self.receive(wait=True)

    def receive(self, wait: bool = False) -> list[dict[str, Any]]:
        """Return the messages that are whole. Anything else than ours closes the link."""
        try:
            data = self.socket.recv(1 << 16, 0 if wait else socket.MSG_DONTWAIT)
            *lines, self._unread = (self._unread + data).split(b"\n")
            self.is_closed = not data or len(self._unread) > _LONGEST_MESSAGE
            return [dict(json.loads(line)) for line in lines]
        except BlockingIOError:
            return []
        except (OSError, ValueError, TypeError, RecursionError):
            self.is_closed = True
            return []
