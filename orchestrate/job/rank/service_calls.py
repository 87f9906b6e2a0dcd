"""Runs in a rank of a job with services: knows when it last called each.

A rank that polls a service is mostly asleep, so its guard would never find it blocked on that.
"""

import contextlib
import ctypes
import json
import os
import socket
import struct
import sys
import time
from typing import Any

from orchestrate.runs import addresses
from orchestrate.util import environment, system

_LAST_DATA_SENT = struct.Struct("44xI")  # Milliseconds ago, in `struct tcp_info`.
_PEER = struct.Struct("!2xH4s8x")  # `struct sockaddr_in`

_services: addresses.Addresses = {}
_connected_at: dict[str, float] = {}


def watch() -> None:
    """A connection may last for just one call, so each is noted as it is made."""
    _services.update(json.loads(os.environ[environment.SERVICES]))

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.connect" and isinstance(arguments[1], tuple):
            with contextlib.suppress(TypeError, ValueError):  # The program will get its own error for that address.
                host, port = arguments[1][:2]
                if name := addresses.name_at(host, port, _services):
                    _connected_at[name] = time.monotonic()

    sys.addaudithook(note)


def seconds_since() -> dict[str, float]:
    """Return for how long the rank has neither connected nor sent to each service that it is known to have called."""
    found = {name: time.monotonic() - then for name, then in list(_connected_at.items())}
    if not _services:
        return found
    for fd in map(int, os.listdir("/proc/self/fd")):
        # A socket object would change the descriptor's blocking mode, which belongs to the program.
        peer = ctypes.create_string_buffer(_PEER.size)
        info = ctypes.create_string_buffer(_LAST_DATA_SENT.size)
        if system.libc.getpeername(fd, peer, _size_of(peer)):
            continue
        port, host = _PEER.unpack(peer.raw)
        name = addresses.name_at(socket.inet_ntoa(host), port, _services)
        if name and not system.libc.getsockopt(fd, socket.IPPROTO_TCP, socket.TCP_INFO, info, _size_of(info)):
            seconds = _LAST_DATA_SENT.unpack(info.raw)[0] / 1000
            found[name] = min(seconds, found.get(name, seconds))
    return found


def _size_of(buffer: Any) -> Any:
    return ctypes.byref(ctypes.c_uint(len(buffer)))
