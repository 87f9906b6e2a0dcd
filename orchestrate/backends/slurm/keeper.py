"""Runs as a Slurm task: imports the program's libraries once, and forks the guards of each attempt from that.

Slurm starts one task for each rank, as it does for cold ranks. A node's other tasks hand what Slurm has given them to
its first task, and end. So each rank has the variables and the cores of a real task, and all share one import.
"""

import contextlib
import functools
import importlib
import math
import os
import signal
import sys
import time
from dataclasses import dataclass, replace
from multiprocessing import AuthenticationError, reduction
from multiprocessing.connection import Client, Connection, Listener

from orchestrate.util import environment, gpus, processes, system

SHARED = "shared"
ALONE = "alone"
_PASSED_ON = (signal.SIGTERM, signal.SIGINT, *system.WARNINGS)
_MPI_SOCKET = "PMI_FD"
_BLAME_S = 5  # The other guards outlive a lost one by up to this long, so that the supervisor can tell which it was.


@dataclass(frozen=True)
class _Task:
    env: dict[str, str]
    cpus: set[int]

    @classmethod
    def own(cls) -> "_Task":
        return cls(dict(os.environ), os.sched_getaffinity(0))


def main(run: str, job: str, tasks_on_node: str, gpus_on_node: str, mode: str) -> int:
    """Each line of input orders an attempt: its number, and where its supervisor listens."""
    signal.pthread_sigmask(signal.SIG_BLOCK, system.WARNINGS)  # One would end us while we import.
    # Where Slurm has bound each task to its own GPU or memory, a process forked from another task could not reach it.
    is_bound = len(gpus.named(os.environ) or []) < int(gpus_on_node) or "SLURM_MEM_BIND" in os.environ
    is_shared = mode == SHARED and not is_bound
    if is_shared and os.environ["SLURM_LOCALID"] != "0":
        if order := _read_order():
            _hand_over(_Task.own(), key=order)
        return 0
    from orchestrate.backends.preload import preload
    from orchestrate.backends.protocol import WarmStart
    from orchestrate.runs.folder import RunFolder

    importlib.import_module("orchestrate.job.guard.guard")  # Or each guard of each attempt would.
    folder = RunFolder(run)
    preload(WarmStart.of(folder, folder.job(int(job))))
    tasks = [_Task.own()]
    order = _read_order()
    if order and is_shared:
        tasks += _take_over(int(tasks_on_node) - 1, key=order)
    return _serve(run, job, tasks, order)


def _serve(run: str, job: str, tasks: list[_Task], order: str) -> int:
    signals = processes.Signals(*_PASSED_ON)
    freeze_watch = processes.FreezeWatch()
    system.adopt_orphans()
    guards: set[int] = set()
    is_open = bool(order)
    fails_at = math.inf
    while (guards or is_open) and time.monotonic() < fails_at:
        if order:
            guards |= {processes.fork(functools.partial(_become_guard, run, job, task, order)) for task in tasks}
        received, ready = signals.wait(1, *([0] if is_open else []))
        for pid in guards:
            for signum in received.intersection(_PASSED_ON):  # With cgroups, Slurm may have signalled only us.
                processes.send(pid, signum)
        order = _read_order() if ready else ""
        if ready and not order:
            is_open = False
        for pid, code in processes.reap().items():
            if code and pid in guards:
                processes.end_descendants(spare=guards)
                is_open = False
                fails_at = min(fails_at, time.monotonic() + _BLAME_S)
            guards.discard(pid)
        freeze_watch.check(guards)
    return int(fails_at < math.inf)  # At a failure, srun ends the job's other tasks.


def _become_guard(run: str, job: str, task: _Task, order: str) -> int:
    from orchestrate.job.guard import guard
    from orchestrate.job.messages import REMOTE

    attempt, _, supervisor = order.partition(" ")
    os.setsid()  # A program that signals its process group then reaches only itself and its guard.
    os.sched_setaffinity(0, task.cpus)
    os.environ.clear()
    os.environ.update(task.env | {environment.SUPERVISOR: supervisor, "SLURM_TASK_PID": str(os.getpid())})
    return guard.main(run, job, attempt, "SLURM_PROCID", REMOTE)


def _read_order() -> str:
    """Read past no line's end, and past Python's buffer, which a rank would inherit."""
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as orders:
        return orders.readline().decode().strip()


def _address() -> str:
    return "\0orchestrate-{SLURM_JOB_ID}-{SLURM_STEP_ID}-{SLURM_NODEID}".format_map(os.environ)


def _hand_over(task: _Task, key: str) -> None:
    """If the first task dies before it listens, srun ends this one."""
    while True:
        with contextlib.suppress(ConnectionRefusedError), Client(_address(), authkey=key.encode()) as connection:
            connection.send(task)
            if _MPI_SOCKET in task.env:
                reduction.send_handle(connection, int(task.env[_MPI_SOCKET]), 0)
            return
        time.sleep(0.02)


def _take_over(count: int, key: str) -> list[_Task]:
    """Only the job's own tasks know the key, which holds the supervisor's token."""
    tasks: list[_Task] = []
    with Listener(_address(), backlog=count + 1, authkey=key.encode()) as listener:
        while len(tasks) < count:
            with contextlib.suppress(AuthenticationError, EOFError), listener.accept() as connection:
                tasks.append(_receive(connection))
    return tasks


def _receive(connection: Connection) -> _Task:
    task: _Task = connection.recv()
    if _MPI_SOCKET not in task.env:
        return task
    os.set_inheritable(fd := reduction.recv_handle(connection), True)
    return replace(task, env=task.env | {_MPI_SOCKET: str(fd)})
