"""How a node's other tasks give their keeper what Slurm has given them."""

import contextlib
import os
import sys
import time
from dataclasses import dataclass, replace
from multiprocessing import AuthenticationError, reduction
from multiprocessing.connection import Client, Connection, Listener

_MPI_SOCKET = "PMI_FD"
_RETRY_S = 0.005


@dataclass(frozen=True)
class Task:
    env: dict[str, str]
    cpus: set[int]

    @classmethod
    def own(cls) -> "Task":
        return cls(dict(os.environ), os.sched_getaffinity(0))


def read_order() -> str:
    """Each line of input orders an attempt: its number, and where its supervisor listens.

    Read past no line's end, and past Python's buffer, which a rank would inherit.
    """
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as orders:
        return orders.readline().decode().strip()


def _address() -> str:
    return "\0orchestrate-{SLURM_JOB_ID}-{SLURM_STEP_ID}-{SLURM_NODEID}".format_map(os.environ)


def give() -> None:
    """If the first task dies before it listens, srun ends this one."""
    task = Task.own()
    key = read_order()
    while key:
        with contextlib.suppress(ConnectionRefusedError), Client(_address(), authkey=key.encode()) as connection:
            connection.send(task)
            if _MPI_SOCKET in task.env:
                reduction.send_handle(connection, int(task.env[_MPI_SOCKET]), 0)
            return
        time.sleep(_RETRY_S)


def take(count: int, key: str) -> list[Task]:
    """Only the job's own tasks know the key, which holds the supervisor's token."""
    tasks: list[Task] = []
    with Listener(_address(), backlog=count + 1, authkey=key.encode()) as listener:
        while len(tasks) < count:
            with contextlib.suppress(AuthenticationError, EOFError), listener.accept() as connection:
                tasks.append(_receive(connection))
    return tasks


def _receive(connection: Connection) -> Task:
    task: Task = connection.recv()
    if _MPI_SOCKET not in task.env:
        return task
    os.set_inheritable(fd := reduction.recv_handle(connection), True)
    return replace(task, env=task.env | {_MPI_SOCKET: str(fd)})
