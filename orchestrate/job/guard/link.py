"""The connection between a guard and its supervisor. Each message is a line of JSON.

Files would not do: on NFS they show late, and a thousand guards that poll would swamp the server.
"""

import contextlib
import dataclasses
import json
import socket
from collections.abc import Iterator
from typing import Any

_LONGEST_MESSAGE = 1 << 24


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self.socket, self.is_closed = connection, False
        self._unread = b""
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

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
