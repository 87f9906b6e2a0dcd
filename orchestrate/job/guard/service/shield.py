"""Keeps the signals of Slurm's step daemon from a service, so that it outlives the ranks' save.

Where Slurm tracks processes without cgroups, a preemption sends SIGTERM to each of them. A server such as Redis sets
its own handler, so to ignore the signal beforehand does nothing, and to block it would keep the server from ending its
own children. So a small process traces the service as a debugger would, and drops just those signals.
"""

import contextlib
import ctypes
import os
import signal
import sys

import psutil

from orchestrate.util import processes, system

_SENDER = "slurmstepd"
_DROPPED = (signal.SIGTERM, *system.WARNINGS)
_JOB_CONTROL = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)

# From <sys/ptrace.h>, <sys/prctl.h> and <sys/wait.h>.
_PTRACE_CONT = 7
_PTRACE_GETSIGINFO = 0x4202
_PTRACE_SEIZE = 0x4206
_PTRACE_LISTEN = 0x4208
_PTRACE_EVENT_STOP = 128
_FOLLOW_FORKS_AND_THREADS = 0x2 | 0x4 | 0x8
_PR_SET_PTRACER = 0x59616D61
_WALL = 0x40000000
_SIGINFO_BYTES = 128


class _SignalInfo(ctypes.Structure):
    """The start of `siginfo_t`, for a signal that a process has sent."""

    _fields_ = (("numbers", ctypes.c_int * 4), ("sender", ctypes.c_int), ("rest", ctypes.c_byte * _SIGINFO_BYTES))


def put_up() -> None:
    """Runs in the process that is about to become the service. The guard adopts the tracer."""
    service = os.getpid()
    system.libc.prctl(_PR_SET_PTRACER, ctypes.c_ulong(os.getppid()), 0, 0, 0)  # Yama admits only ancestors otherwise.
    attached, attaching = os.pipe()
    processes.fork_detached(lambda: _trace(service))
    os.close(attaching)
    os.read(attached, 1)  # The pipe ends when the tracer closes its descriptors.


def _trace(service: int) -> None:
    """All of this process's signals stay blocked. It ends when nothing is left to trace."""
    system.name_own_thread("shield")
    os.setsid()
    if _ptrace(_PTRACE_SEIZE, service, _FOLLOW_FORKS_AND_THREADS):
        print(
            "warning: at a preemption, this Slurm will end the service at once, and not after the ranks' save. To "
            f"prevent that takes ptrace, which this node refuses ({os.strerror(ctypes.get_errno())})",
            file=sys.stderr,
        )
        return
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    with contextlib.suppress(ChildProcessError):
        while True:
            thread, status = os.waitpid(-1, _WALL)
            if os.WIFSTOPPED(status):
                _resume(thread, os.WSTOPSIG(status), event=status >> 16)


def _resume(thread: int, signum: int, event: int) -> None:
    if event == _PTRACE_EVENT_STOP and signum in _JOB_CONTROL:
        _ptrace(_PTRACE_LISTEN, thread, 0)  # The process has been suspended, and stays so until it is continued.
    elif event or (signum in _DROPPED and _is_from_slurm(thread)):
        _ptrace(_PTRACE_CONT, thread, 0)
    else:
        _ptrace(_PTRACE_CONT, thread, signum)


def _is_from_slurm(thread: int) -> bool:
    info = _SignalInfo()
    _ptrace(_PTRACE_GETSIGINFO, thread, ctypes.addressof(info))
    with contextlib.suppress(psutil.Error, ValueError):
        return psutil.Process(info.sender).name() == _SENDER
    return False


def _ptrace(request: int, thread: int, data: int) -> int:
    return int(system.libc.ptrace(request, thread, None, ctypes.c_void_p(data)))
