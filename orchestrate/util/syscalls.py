"""What a thread of a descendant is blocked in, by its system call. Where /proc does not say, it is blocked in none."""

import contextlib
import os
import re
import struct
from pathlib import Path

_NUMBERS = {
    "x86_64": {
        "one": (0, 1, 19, 20, 42, 44, 45, 46, 47),  # read, write, readv, writev, connect, send* and recv*
        "poll": (7, 271),
        "select": (23, 270),
        "epoll": (232, 281, 441),
        "others": (61, 202, 247),  # wait4, futex and waitid
    },
    "aarch64": {
        "one": (63, 64, 65, 66, 203, 206, 207, 211, 212),
        "poll": (73,),
        "select": (72,),
        "epoll": (22, 441),
        "others": (95, 98, 260),
    },
}
_KINDS = {str(number): kind for kind, numbers in _NUMBERS.get(os.uname().machine, {}).items() for number in numbers}
_POLL_ENTRY = struct.Struct("ihh")
_MOST_DESCRIPTORS = 1 << 16


def awaited_descriptors(pid: int, thread: int) -> set[int]:
    with contextlib.suppress(OSError, struct.error):
        kind, arguments = _call(pid, thread)
        if kind == "one":
            return {arguments[0]}
        if kind == "poll":
            entries = _memory(pid, arguments[0], min(arguments[1], _MOST_DESCRIPTORS) * _POLL_ENTRY.size)
            return {fd for fd, _, _ in _POLL_ENTRY.iter_unpack(entries)}
        if kind == "select":
            count = min(arguments[0], _MOST_DESCRIPTORS)
            masks = [int.from_bytes(_memory(pid, at, count // 8 + 1), "little") for at in arguments[1:3] if at]
            return {fd for fd in range(count) for mask in masks if mask >> fd & 1}
        if kind == "epoll":
            listed = Path(f"/proc/{pid}/fdinfo/{arguments[0]}").read_text()
            return set(map(int, re.findall(r"(?m)^tfd:\s*(\d+)", listed)))
    return set()


def waits_for_thread_or_child(pid: int) -> bool:
    """Return whether the main thread waits for a lock, another thread, or a child's end or output."""
    with contextlib.suppress(OSError):
        if _call(pid, pid)[0] == "others":
            return True
        targets = [os.readlink(f"/proc/{pid}/fd/{fd}") for fd in awaited_descriptors(pid, pid) if fd >= 0]
        return any(target.startswith("pipe:") for target in targets)
    return False


def _call(pid: int, thread: int) -> tuple[str | None, list[int]]:
    number, *arguments = Path(f"/proc/{pid}/task/{thread}/syscall").read_text().split()
    return _KINDS.get(number), [int(argument, 16) for argument in arguments]


def _memory(pid: int, address: int, size: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)
