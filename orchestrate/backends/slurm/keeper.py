"""Runs in a Slurm task: imports the program's libraries once, and forks the guards of each attempt from that."""

import functools
import math
import os
import signal
import time

from orchestrate.backends.preload import preload
from orchestrate.backends.protocol import WarmStart
from orchestrate.backends.slurm import handover
from orchestrate.backends.slurm.handover import Task
from orchestrate.job.guard import guard
from orchestrate.job.messages import REMOTE
from orchestrate.runs.folder import RunFolder
from orchestrate.util import environment, processes, system

_PASSED_ON = (signal.SIGTERM, signal.SIGINT, *system.WARNINGS)
_BLAME_S = 5  # The other guards outlive a lost one by up to this long, so that the supervisor can tell which it was.


def main(run: str, job: str, other_tasks: int) -> int:
    """The keeper also stands for that many other tasks of its node."""
    folder = RunFolder(run)
    preload(WarmStart.of(folder, folder.job(int(job))))
    tasks = [Task.own()]
    order = handover.read_order()
    if order and other_tasks:
        tasks += handover.take(other_tasks, key=order)
    return _serve(run, job, tasks, order)


def _serve(run: str, job: str, tasks: list[Task], order: str) -> int:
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
        order = handover.read_order() if ready else ""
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


def _become_guard(run: str, job: str, task: Task, order: str) -> int:
    attempt, _, supervisor = order.partition(" ")
    os.setsid()  # A program that signals its process group then reaches only itself and its guard.
    os.sched_setaffinity(0, task.cpus)
    os.environ.clear()
    os.environ.update(task.env | {environment.SUPERVISOR: supervisor, "SLURM_TASK_PID": str(os.getpid())})
    return guard.main(run, job, attempt, "SLURM_PROCID", REMOTE)
