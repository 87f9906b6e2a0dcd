"""The store through which a job's ranks meet. A process of its own serves it, so any rank may finish first."""

import gc
import os
import signal
import socket
import sys

import psutil

from orchestrate.runs.records import Job
from orchestrate.util import processes


def address_of_first_node(job: Job) -> str:
    """`hydra.launcher.master_addr` names a network interface, or is a text in which `HOST` stands for the node."""
    if job.size.nodes == 1:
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


def start(listener: socket.socket) -> int:
    listener.set_inheritable(True)
    fd = listener.fileno()
    if "torch" in sys.modules:
        return processes.fork(lambda: serve(fd))
    return processes.fork(lambda: _exec(fd))


def _exec(fd: int) -> None:
    command = processes.engine_command("store", fd)
    os.execv(command[0], command)  # Signals stay blocked: the store must outlast a stop.


def serve(fd: int) -> int:
    from torch.distributed import TCPStore

    with socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as listener:
        port = listener.getsockname()[1]
    _store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=fd)
    while True:
        signal.pause()


def main(listener: str) -> int:
    gc.disable()  # That makes the import of torch faster by a fifth.
    return serve(int(listener))
