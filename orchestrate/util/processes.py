"""Starts, signals, reaps and ends child processes."""

import contextlib
import os
import select
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import NoReturn

import psutil

from orchestrate.util import procfs, system
from orchestrate.util.become_rank import BecomeRank


def engine_command(*args: object, package: Path | None = None) -> list[str]:
    """Return the command line of a helper process; see engine.py. By default it runs the same copy as this one."""
    folder = package or package_in_use()
    return [sys.executable, "-u", os.path.join(folder, "engine.py"), *map(str, args)]


def own_search_path() -> list[str]:
    """Return the `sys.path` with which this helper's Python began. engine.py has put one entry before it."""
    return sys.path[1:]


def package_in_use() -> Path:
    """Return the folder from which this process now imports our package."""
    return Path(sys.modules["orchestrate"].__path__[0])


def switch_to_copy(package: Path) -> None:
    """Take whatever this process has yet to import of our package from that copy of it."""
    for name, module in list(sys.modules.items()):
        parts = name.split(".")
        if parts[0] == "orchestrate" and getattr(module, "__path__", None):
            module.__path__ = [str(package.joinpath(*parts[1:]))]


def unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def fork(main: Callable[[], int | None], on_parent_death: int | None = signal.SIGKILL) -> int:
    """Run `main` in a child, which starts with all signals blocked and unblocks them when it is ready."""
    system.flush_output()
    parent = os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with warnings.catch_warnings():
        # Python warns about threads, but our callers know which they have.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pid
    code = 1
    try:
        if on_parent_death:
            system.die_with_parent(on_parent_death)
        if os.getppid() == parent or not on_parent_death:
            Signals.uninstall()
            code = main() or 0
    except BecomeRank:
        raise
    except BaseException:
        with contextlib.suppress(OSError, ValueError):  # stderr is full, or closed.
            traceback.print_exc()
    system.flush_output()
    os._exit(code)


def fork_detached(main: Callable[[], None]) -> None:
    """Run `main` in a process that is no child of ours, so that `os.wait()` does not see it. The guard adopts it."""
    wait_for(fork(lambda: 0 if fork(main, on_parent_death=None) else 1))


def wait_for(child: int) -> None:
    with contextlib.suppress(ChildProcessError):  # The child has been reaped, as by a program's handler for SIGCHLD.
        os.waitpid(child, 0)


def become(command: list[str], env: Mapping[str, str] | None = None) -> NoReturn:
    unblock_signals()
    os.execvpe(command[0], command, os.environ if env is None else env)


def send(pid: int, signum: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signum)


def reap() -> dict[int, int]:
    """Return the exit code of each child that has ended. It is negative for a signal."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            ended[pid] = os.waitstatus_to_exitcode(status)
            if ended[pid] < 0:
                remove_leftovers(pid)
    return ended


def end_descendants(spare: Collection[int] = ()) -> None:
    """Kill and reap everything below this process, except the children in `spare` and theirs."""
    deadline = time.monotonic() + 5  # A process inside a stuck driver cannot be killed.
    while time.monotonic() < deadline and has_children():
        children = [child for child in psutil.Process().children() if child.pid not in spare]
        if not children:
            return
        for child in children:  # Their own children come to us, and go in the next round.
            with contextlib.suppress(psutil.Error):
                child.kill()
        for child in children:
            with contextlib.suppress(ChildProcessError):
                while not os.waitpid(child.pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                    time.sleep(0.002)
            remove_leftovers(child.pid)


def has_children() -> bool:
    """Ask the kernel, because listing the children would read all of /proc."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def private_folder() -> str:
    """Return a temporary folder that `remove_leftovers` finds if this process is killed."""
    return tempfile.mkdtemp(prefix=_folder_prefix(os.getpid()))


def _folder_prefix(pid: int) -> str:
    return f"orchestrate-{os.stat('/proc/self/ns/pid').st_ino}-{pid}-"  # Containers may share /tmp.


def remove_leftovers(pid: int) -> None:
    """Clear up after a killed process. torch names each shared segment for an instant, and a kill may come then."""
    for path in Path(system.SHARED_MEMORY).glob(f"torch_{pid}_*"):
        with contextlib.suppress(OSError):
            path.unlink()
    for path in Path(tempfile.gettempdir()).glob(f"{_folder_prefix(pid)}*"):
        shutil.rmtree(path, ignore_errors=True)


class FreezeWatch:
    """Continues helper processes that were left stopped: nothing would watch the job otherwise."""

    def __init__(self) -> None:
        self._frozen: set[int] = set()
        self._next = 0.0

    def check(self, pids: Iterable[int]) -> None:
        if time.monotonic() < self._next:
            return
        self._next = time.monotonic() + 2
        frozen = set(filter(procfs.is_frozen, pids))
        for pid in frozen & self._frozen:  # Frozen twice in a row, so not with a whole job that was suspended.
            send(pid, signal.SIGCONT)
        self._frozen = frozen


class Signals:
    """Turns signals into events for a single-threaded loop."""

    _installed: "Signals | None" = None

    def __init__(self, *signums: int) -> None:
        self._signums = (*signums, signal.SIGCHLD)
        self._read, self._write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        for signum in self._signums:
            signal.signal(signum, lambda *_: None)
        signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)
        Signals._installed = self
        unblock_signals()

    def wait(self, timeout: float, *fds: int) -> tuple[set[int], list[int]]:
        """Sleep until something happens. Returns the signals received and the readable `fds`."""
        ready = select.select([self._read, *fds], [], [], timeout)[0]
        received = set(os.read(self._read, 65536)) if self._read in ready else set()
        return received, [fd for fd in ready if fd != self._read]

    @classmethod
    def uninstall(cls) -> None:
        self = cls._installed
        if self is None:
            return
        cls._installed = None
        signal.set_wakeup_fd(-1)
        os.close(self._read)
        os.close(self._write)
        for signum in self._signums:
            signal.signal(signum, signal.SIG_DFL)
