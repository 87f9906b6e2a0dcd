"""The store through which a job's ranks meet. A process of its own serves it, so any rank may finish first."""

import os
import signal
import socket
import sys
from collections.abc import Callable

import psutil

from orchestrate.job.patches import torch_store
from orchestrate.runs.records import Job
from orchestrate.util import processes


def address_of_first_node(job: Job) -> str:
    """`hydra.launcher.master_addr` names a network interface, or is a text in which `HOST` stands for the node."""
    if job.size.all_nodes == 1:
        return "127.0.0.1"
    chosen = job.settings.master_addr
    if not chosen:
        return socket.gethostname()
    for address in psutil.net_if_addrs().get(chosen, []):
        if address.family == socket.AF_INET:
            return address.address
    return chosen.replace("HOST", socket.gethostname().partition(".")[0])


def reserve_port(nodes: int, ranks: int) -> socket.socket:
    """The port stays bound from the moment it is chosen, so no other job can take it."""
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(("127.0.0.1" if nodes == 1 else "", 0))
    if ranks > 1:  # A lone task may start ranks of its own, which then listen on the port themselves.
        listener.listen(4096)
    return listener


class Server:
    """The process that serves a job's stores. One that had to load torch stays for the job's next attempt."""

    def __init__(self) -> None:
        self.kept_pid = 0
        self._listeners: socket.socket | None = None  # The kept process gets each attempt's listener through this.

    def serve(self, listener: socket.socket) -> int:
        """Return the process that now serves a new, empty store on that port."""
        if "torch" in sys.modules:
            return processes.fork(lambda: _serve_for_ever(listener.fileno()))
        if not self._hand_over(listener):
            self._start()
            self._hand_over(listener)
        return self.kept_pid

    def forget(self) -> None:
        """Call this when the kept process has been reaped."""
        self.kept_pid = 0
        self._listeners = None

    def close(self) -> None:
        if self.kept_pid:
            processes.send(self.kept_pid, signal.SIGKILL)
            processes.wait_for(self.kept_pid)

    def _hand_over(self, listener: socket.socket) -> bool:
        if self._listeners is None:
            return False
        try:
            socket.send_fds(self._listeners, [b"."], [listener.fileno()])
        except ConnectionError:
            return False
        return True

    def _start(self) -> None:
        self._listeners, theirs = socket.socketpair()
        theirs.set_inheritable(True)
        command = processes.engine_command("store", theirs.fileno())
        # Signals stay blocked: the store must outlast a stop.
        self.kept_pid = processes.fork(lambda: os.execv(command[0], command))
        theirs.close()


def _open(store_class: Callable[..., object], fd: int) -> object:
    with socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as listener:
        port = listener.getsockname()[1]
    return store_class("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=fd)


def _serve_for_ever(fd: int) -> int:
    from torch.distributed import TCPStore

    _store = _open(TCPStore, fd)
    while True:
        signal.pause()


def main(channel: str) -> int:
    store_class = torch_store.load()
    listeners = socket.socket(fileno=int(channel))
    while True:
        _, fds, _, _ = socket.recv_fds(listeners, 1, 1)
        if not fds:
            return 0
        _store = _open(store_class, fds[0])  # The store of the attempt before is freed here, and its port with it.
