"""Starts a job's guards on a node other than its supervisor's.

For each of them the supervisor has a child that stands for it, as srun does elsewhere. The two have one connection,
and each ends with the other.
"""

import contextlib
import functools
import hmac
import os
import signal
import socket
from collections.abc import Mapping
from typing import Any

from orchestrate.backends.held.messages import Peer
from orchestrate.job.guard import guard
from orchestrate.job.guard.service import guard as service_guard
from orchestrate.job.messages import Link
from orchestrate.job.supervisor import store
from orchestrate.job.supervisor.allocation import guard_command
from orchestrate.runs.records import Job
from orchestrate.util import processes, system

_CONNECT_S = 60
_MOST_STRANGERS = 200


def become_guard(job: Job, role: str, arguments: list[str]) -> int:
    """`role` is `guard` for a rank's, or `service`."""
    if job.settings.wrapper or job.settings.python:
        processes.become(guard_command(job.settings, *arguments, role=role), {**os.environ, **job.env})
    return guard.main(*arguments) if role == "guard" else service_guard.main(*arguments)


def stand_in(peer: Peer, role: str, arguments: list[str], variables: Mapping[str, str]) -> int:
    """Runs in the supervisor's child. Return when that guard has ended."""
    try:
        link = Link(socket.create_connection((peer.address, peer.port), _CONNECT_S))
    except OSError as error:
        fix = "If the nodes reach each other by another name or interface, set hydra.launcher.master_addr"
        print(f"cannot reach the job's node {peer.address} ({error}). {fix}")
        return 1
    link.send(token=peer.token, role=role, arguments=arguments, variables=dict(variables))
    code = 1
    while not link.is_closed:
        for message in link.receive(wait=True):
            code = message["code"]
    return code if code >= 0 else 128 - code


def answers(peer: Peer) -> bool:
    try:
        socket.create_connection((peer.address, peer.port), _CONNECT_S).close()
    except OSError:
        return False
    return True


class NodeServer:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._listener = socket.create_server(("", 0), backlog=4096)
        self.peer = Peer(store.address_of_first_node(job), self._listener.getsockname()[1], os.urandom(16).hex())
        self._guards: dict[Link, int] = {}
        self._strangers: list[Link] = []  # These have yet to show the token.

    def close(self) -> None:
        self._listener.close()
        for link in [*self._guards, *self._strangers]:
            link.socket.close()

    def serve(self) -> int:
        """The keeper kills this process when the job has ended. After a SIGTERM it ends with its last guard."""
        signals = processes.Signals(signal.SIGTERM, signal.SIGINT, *system.WARNINGS)
        freeze_watch = processes.FreezeWatch()
        system.adopt_orphans()
        self._listener.setblocking(False)
        is_leaving = False
        while self._guards or not is_leaving:
            links = [*self._guards, *self._strangers]
            received, _ = signals.wait(1, self._listener.fileno(), *(link.socket.fileno() for link in links))
            is_leaving |= signal.SIGTERM in received
            self._reap()
            self._accept()
            for link in list(self._strangers):
                self._hear(link)
            freeze_watch.check(self._guards.values())
        return 0

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            self._strangers.append(Link(self._listener.accept()[0]))
        if len(self._strangers) > _MOST_STRANGERS:
            self._strangers.pop(0).socket.close()

    def _hear(self, link: Link) -> None:
        """Anyone on the network can connect, but only the job's supervisor knows the token."""
        messages = link.receive()
        if not (messages or link.is_closed):
            return
        if messages and hmac.compare_digest(ascii(messages[0].get("token")), ascii(self.peer.token)):
            self._guards[link] = processes.fork(functools.partial(self._become_guard, messages[0]), system.ORPHANED)
        else:
            link.socket.close()
        self._strangers.remove(link)

    def _become_guard(self, order: dict[str, Any]) -> int:
        self.close()
        os.setsid()  # A program that signals its process group then reaches only itself and its guard.
        os.environ.update(order["variables"])
        return become_guard(self._job, order["role"], order["arguments"])

    def _reap(self) -> None:
        """What a guard has left must be gone before its stand-in ends, as the next attempt may then begin."""
        codes = processes.reap()
        for link, pid in list(self._guards.items()):
            link.receive()
            if pid in codes or link.is_closed:
                del self._guards[link]
                processes.end_descendants(spare=self._guards.values())
                link.send(code=codes.get(pid, 1))
                link.socket.close()
