"""Messages between one user's processes, as lines of JSON, and the relay by which srun carries them to a node.

The listening end is a socket in the abstract namespace: it has no port that another host could reach, and no file that
could be left behind.
"""

import contextlib
import dataclasses
import json
import os
import select
import socket
import struct
import subprocess
from typing import IO, Any

Message = dict[str, Any]
_MARK = b"\x1eorchestrate "  # A site's task prolog may write to the same pipe.
_RETRY_S = 0.05
_CREDENTIALS = struct.Struct("3i")  # A process's id, its user and its group.


class Channel:
    def __init__(self, reader: int, writer: int) -> None:
        self.reader = reader
        self.writer = writer
        self.is_closed = False
        self._unread = bytearray()

    def send(self, **message: Any) -> None:
        data = memoryview(_MARK + json.dumps(message, default=dataclasses.asdict).encode() + b"\n")
        with contextlib.suppress(ConnectionError):  # `receive` will find the other side gone.
            while data:
                data = data[os.write(self.writer, data) :]

    def receive(self, timeout: float | None = 0) -> list[Message]:
        """Return the whole messages that have come within that time."""
        if self.is_closed or not select.select([self.reader], [], [], timeout)[0]:
            return []
        try:
            data = os.read(self.reader, 1 << 20)
        except ConnectionError:
            data = b""
        self.is_closed = not data
        self._unread += data
        if b"\n" not in data:
            return []
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line.partition(_MARK)[2]) for line in lines if _MARK in line]

    def close(self) -> None:
        self.is_closed = True
        for fd in {self.reader, self.writer}:
            os.close(fd)


def listen(name: str) -> socket.socket | None:
    """Return None if another process has that name."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(f"\0{name}")
    except OSError:
        listener.close()
        return None
    listener.listen(128)
    listener.setblocking(False)
    return listener


def accept(listener: socket.socket) -> Channel | None:
    """Return a caller that waits, unless it is another user. The listener must then speak first."""
    try:
        connection, _ = listener.accept()
    except (BlockingIOError, ConnectionError):
        return None
    if not _is_own(connection):
        connection.close()
        return None
    connection.setblocking(True)
    fd = connection.detach()
    return Channel(fd, fd)


def _is_own(connection: socket.socket) -> bool:
    """Any user of the host can take a name, or connect to it."""
    found = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    user: int = _CREDENTIALS.unpack(found)[1]
    return user == os.geteuid()


def relay(name: str) -> int:
    """Runs on the listener's host, and passes bytes between that and its own input and output."""
    connection = _connect(name)
    if connection is None:
        return 0
    ends = {0: connection.fileno(), connection.fileno(): 1}
    while True:
        for fd in select.select(list(ends), [], [])[0]:
            try:
                data = os.read(fd, 1 << 16)
                with open(ends[fd], "wb", closefd=False) as other:
                    other.write(data)
            except ConnectionError:
                return 0
            if not data:
                return 0


def _connect(name: str) -> socket.socket | None:
    """Return a connection on which the listener has spoken, or None if our input has ended first."""
    has_said_so = False
    while True:
        connection = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(ConnectionError):  # Nobody listens, or has just stopped.
            connection.connect(f"\0{name}")
            if _is_own(connection) and connection.recv(1, socket.MSG_PEEK):
                return connection
        connection.close()
        if not has_said_so:
            has_said_so = True
            Channel(0, 1).send(nobody_listens=True)
        if select.select([0], [], [], _RETRY_S)[0]:
            return None


def hang_up(relay: "subprocess.Popen[bytes]") -> None:
    """A relay leaves when its input has ended. If we killed its srun, Slurm would record the step as cancelled."""
    try:
        relay.communicate(timeout=2)
    except subprocess.TimeoutExpired:
        relay.terminate()


def said_in(log: IO[bytes]) -> list[str]:
    """Return the lines of an srun's stderr, without its remark on our --cpu-bind at a site that binds nothing."""
    text = os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).decode(errors="replace")
    return [line for line in text.splitlines() if "lacks support for cpu binding" not in line]
