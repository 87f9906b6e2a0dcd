"""Runs in a service's guard: chooses its ports, and finds out where its processes listen.

A port cannot be kept bound until the service takes it, as most servers could then not bind it. So it is taken from
below the range that the kernel hands out, and all jobs of a host, whoever's they are, keep off each other's.
"""

import contextlib
import random
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from orchestrate.job.guard import descendants
from orchestrate.runs.addresses import PORTS_EACH

# Ray's workers have the ports below these, and torchrun's usual ones lie above. Round numbers are people's favourites.
_FIRST_PORTS = range(20_003, 29_000, PORTS_EACH)
_EVERYWHERE = ("0.0.0.0", "::")


class Claim:
    """A block of ports. The claim is a name among the host's abstract sockets, and so ends with its holder."""

    def __init__(self) -> None:
        low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
        candidates = [port for port in _FIRST_PORTS if port + PORTS_EACH <= low or port > high] or list(_FIRST_PORTS)
        random.SystemRandom().shuffle(candidates)  # Guards are forked from one process, and share its generator.
        for port in candidates:
            self.port = port
            self._name = socket.socket(socket.AF_UNIX)
            with contextlib.suppress(OSError):
                self._name.bind(f"\0orchestrate-port-{port}")
                if all(map(is_free, range(port, port + PORTS_EACH))):
                    return
            self._name.close()
        raise OSError(f"no ports are free between {_FIRST_PORTS.start} and {_FIRST_PORTS.stop}")


def is_free(port: int, despite_old_connections: bool = False) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, despite_old_connections)
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True


@dataclass(frozen=True)
class Listener:
    process: psutil.Process
    host: str
    port: int

    def serves(self, host: str, port: int) -> bool:
        return self.port == port and self.host in (host, *_EVERYWHERE)


def listeners() -> list[Listener]:
    """Return the sockets on which the guard's own descendants listen. A stranger's is never among them."""
    found = []
    for process in descendants.of_the_program():
        with contextlib.suppress(psutil.Error):
            for each in process.net_connections("tcp"):
                if each.status == psutil.CONN_LISTEN:
                    found.append(Listener(process, each.laddr.ip.removeprefix("::ffff:"), each.laddr.port))
    return found
