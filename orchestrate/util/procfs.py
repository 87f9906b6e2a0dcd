"""What Linux knows of a process or a thread: its state, its signals, its work and its memory.

psutil answers where it can, and takes a thread's id for a pid. Each function that reads /proc itself says why.
A process that has ended counts as one that has done nothing.
"""

import contextlib
import ctypes
import io
import os
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from orchestrate.util import system

_MADV_COLLAPSE = 25
_SYSTEM_CALLS = {"x86_64": ("202", "288"), "aarch64": ("98", "242"), "ppc64le": ("221", "344")}
_FUTEX, _ACCEPT = _SYSTEM_CALLS.get(os.uname().machine, ("", ""))
_PRIVATE_WAITS = (0x80, 0x89, 0x189)  # FUTEX_WAIT, and FUTEX_WAIT_BITSET on either clock, with FUTEX_PRIVATE_FLAG.


def is_running(pid: int) -> bool:
    return _state(pid) == psutil.STATUS_RUNNING


def is_frozen(pid: int) -> bool:
    return _state(pid) == psutil.STATUS_STOPPED


def _state(pid: int) -> str | None:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status()
    return None


def catches(pid: int, signum: int) -> bool:
    return _has_signal(_status_field(pid, "SigCgt"), signum)


def has_pending_signal(pid: int, signum: int) -> bool:
    return _has_signal(_status_field(pid, "ShdPnd"), signum)


def _has_signal(mask: str, signum: int) -> bool:
    return bool(int(mask, 16) >> (signum - 1) & 1)


def is_traced(pid: int) -> bool:
    return _status_field(pid, "TracerPid") != "0"


def _status_field(pid: int, field: str) -> str:
    """psutil has neither the masks of signals nor the tracer."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines():
            if line.startswith(f"{field}:"):
                return line.split()[1]
    return "0"


def seconds_awake(pid: int) -> float:
    """Return how long the main thread has run or waited for a core. psutil lacks the wait, as do some kernels."""
    with contextlib.suppress(OSError):
        running_ns, waiting_ns, *_ = Path(f"/proc/{pid}/schedstat").read_text().split()
        return (int(running_ns) + int(waiting_ns)) / 1e9
    return 0.0


def main_thread_bytes(pid: int) -> int:
    """Return how many bytes the main thread has read and written. psutil has only the sum over all threads."""
    with contextlib.suppress(OSError):
        text = Path(f"/proc/{pid}/task/{pid}/io").read_text()
        return sum(map(int, re.findall(r"(?m)^[rw]char: (\d+)", text)))
    return 0


def wake_ups(thread: int) -> int:
    """Return how often a thread has gone to sleep, and so how often it has woken."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(thread).num_ctx_switches().voluntary
    return 0


def native_threads(pid: int | str = "self") -> set[int]:
    """psutil's `threads` leaves out a thread whose times it cannot read, and reads a file for each."""
    return {int(name) for name in os.listdir(f"/proc/{pid}/task")}


def has_running_thread(name: str) -> bool:
    """Return whether a thread of this process with that name runs, or waits for a core."""
    for thread in native_threads():
        with contextlib.suppress(psutil.Error):
            if psutil.Process(thread).name() == name and is_running(thread):
                return True
    return False


def can_see_deadlocks() -> bool:
    """Some sandboxes do not show which system call a thread is in."""
    return bool(_FUTEX) and os.access("/proc/self/syscall", os.R_OK)


def deadlocked_threads(pid: int) -> dict[int, int]:
    """Return how often each of a child's threads has been scheduled, if nothing can wake any of them. Else nothing."""
    found = {}
    try:
        if not _waits_for_ever(_system_call(pid, pid)):  # A healthy process costs only this one read.
            return {}
        for id in native_threads(pid):
            thread = psutil.Process(id)
            switches = sum(thread.num_ctx_switches())
            state = thread.status()
            call = _system_call(pid, id)
            if id != pid and thread.name() == system.HELPER_THREAD and call[0] in (_FUTEX, _ACCEPT):
                continue  # Our own thread is idle, or waits for the GIL, which has a timeout.
            if not (_waits_for_ever(call) and state == psutil.STATUS_SLEEPING):
                return {}
            found[id] = switches
    except (OSError, psutil.Error):  # The process has ended, or we may not read it.
        return {}
    return found


def _system_call(pid: int, thread: int) -> list[str]:
    """Return the call's number and its arguments, or ["running"]. psutil lacks them."""
    with open(f"/proc/{pid}/task/{thread}/syscall") as file:
        return file.read().split()


def _waits_for_ever(call: list[str]) -> bool:
    """Return whether this is a wait without a timeout, which only a thread of the same process can end."""
    return len(call) > 4 and call[0] == _FUTEX and int(call[2], 16) in _PRIVATE_WAITS and int(call[4], 16) == 0


def memory_share(process: psutil.Process) -> int:
    """Return the bytes that a process holds, with each shared page divided among those that share it."""
    with contextlib.suppress(psutil.Error):
        return process.memory_full_info().pss
    return 0


def kills_for_memory() -> int:
    """Return how many processes the kernel has killed for memory, at a cgroup's limit too. psutil lacks the count."""
    with contextlib.suppress(OSError):  # A sandbox may lack the file.
        if found := re.search(r"(?m)^oom_kill (\d+)", Path("/proc/vmstat").read_text()):
            return int(found[1])
    return 0


def _own_maps() -> bytes:
    """psutil's `memory_maps` lacks offsets, and counts every page, which is slow once torch is loaded."""
    with io.FileIO("/proc/self/maps") as maps:  # While Python finalizes, `open` is gone.
        return maps.readall()


@dataclass(frozen=True)
class SharedMapping:
    """A range of this process's memory in which it sees the writes of other processes."""

    start: int
    end: int
    is_writable: bool
    file: str | None  # None if no path leads to the file any more, or ever did.
    offset: int


def shared_mappings() -> list[SharedMapping]:
    found = []
    maps = os.fsdecode(_own_maps())
    for start, end, write, offset, path in re.findall(r"(?m)^(\w+)-(\w+) .(.).s (\w+) \S+ \d+ *(.*)", maps):
        file = path if os.path.isfile(path) else None  # The kernel adds " (deleted)" to the path of a replaced file.
        found.append(SharedMapping(int(start, 16), int(end, 16), write == "w", file, int(offset, 16)))
    return found


def libraries() -> set[bytes]:
    """Return the files whose code this process has mapped."""
    return set(re.findall(rb" r-xp [^/\n]*(/.*)", _own_maps()))


def has_opened_a_gpu() -> bool:
    """Return whether this process has mapped a GPU's memory, as any library does that computes on one."""
    return bool(re.search(rb"/dev/(nvidia-uvm|nvidia\d|kfd|dxg)", _own_maps()))


def use_huge_pages() -> None:
    """Ask the kernel to merge this process's heap into huge pages, so that a fork copies far fewer table entries."""
    for span in re.findall(rb"(?m)^(\w+)-(\w+) rw-p 0+ 00:00 0 *(?:\[heap\])?$", _own_maps()):
        start, end = (int(address, 16) for address in span)
        system.libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)  # From Linux 6.1 on.
