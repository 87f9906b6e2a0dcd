"""Runs in the guard: asks the rank what it is doing, through its probe or by a signal."""

import contextlib
import json
import os
import select
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from orchestrate.job.messages import Collective, Sample
from orchestrate.job.rank import probe
from orchestrate.runs import files
from orchestrate.util import processes, procfs, stacks, system
from orchestrate.util.stacks import Frame


class RankWatch:
    def __init__(self, pid: int, connection: int, dumps: int) -> None:
        """`connection` leads to the probe; the rank and its workers write faulthandler's dumps to `dumps`."""
        self.pid = pid
        self._connection = connection
        self._dumps = dumps
        self.probe_cpu = 0.0
        os.set_blocking(connection, False)  # A few hundred unread questions fill it, and must not block the guard.

    def sample(self, request: int, is_computing: bool) -> Sample:
        if procfs.is_frozen(self.pid):
            return Sample(request, frozen=True, stacks="suspended by a signal")
        answer = self.ask(probe.FULL, 1.0) or {}
        if "threads" in answer:
            *others, stack = [[Frame(*frame) for frame in s] for s in (*answer["threads"], answer["stack"])]
        else:  # C code holds the GIL.
            *others, stack = self._dump(self.pid) or [[]]
        sections = [("main thread", stack), *(("another thread", other) for other in others)]
        worker = None
        worker_where = ""
        if stacks.waits_for_worker(stack):
            worker, pid, trouble = answer.get("worker") or (0, None, "")
            worker_stack: Sequence[Frame] = []
            if pid and procfs.is_frozen(pid):
                worker_where = "a standstill: it is suspended by a signal (SIGSTOP)"
            elif pid and (threads := self._dump(pid)):
                worker_stack = stacks.after_fork(threads[-1])
                worker_where = stacks.where(worker_stack)
                sections.append((f"loader worker {worker}", list(worker_stack)))
            if trouble and not stacks.is_fetching_a_batch(worker_stack):
                worker_where = f"a new start, as the worker before it {trouble}"
        return replace(
            files.decode(Sample, answer.get("facts", {"joined": True})),
            request=request,
            where=stacks.where(stack),
            stacks="\n".join(f"{title}:\n{stacks.render(frames)}" for title, frames in sections),
            debugged=stacks.in_debugger(stack) or procfs.is_traced(self.pid),
            joining=stacks.distributed_call(stack) == "init_process_group",
            collective=collective_of(answer, stack),
            worker=worker,
            worker_where=worker_where,
            is_computing=is_computing,
            builds_extension=stacks.builds_extension(stack),
            blocked_import=stacks.blocked_import(stack, others),
        )

    def crash_stack(self) -> str:
        """Return where the rank stood when a fatal signal struck."""
        text = _read(self._dumps, 0).decode(errors="replace").partition("Fatal Python error")[2]
        current = stacks.parse_dump(text[text.find("Current thread") :])
        stack = current[0] if current else (stacks.parse_dump(text) or [[]])[-1]
        return f"Stack (most recent call last):\n{stacks.render(stack)}" if stack else ""

    def ask(self, question: bytes, timeout: float = 0.3) -> dict[str, Any] | None:
        _read(self._connection, 0)  # Drop an answer that came too late.
        with contextlib.suppress(OSError, ValueError):  # The rank has ended, or does not answer.
            os.write(self._connection, question)
            answer = b""
            while not answer.endswith(b"\n"):
                more = _read(self._connection, timeout)
                if not more:
                    break
                answer += more
            found: dict[str, Any] = json.loads(answer.rstrip().rpartition(b"\n")[2])
            self.probe_cpu = found["own_cpu"]
            return found
        return None

    def _dump(self, pid: int) -> list[list[Frame]]:
        if not procfs.catches(pid, system.DUMP_STACK):  # The signal would kill it.
            return []
        _read(self._dumps, 0)
        processes.send(pid, system.DUMP_STACK)
        text = _read(self._dumps, 1.0)
        while more := _read(self._dumps, 0.1):
            text += more
        return stacks.parse_dump(text.decode(errors="replace"))


def collective_of(answer: dict[str, Any], stack: list[Frame]) -> Collective | None:
    """Return what the rank waits in: by the probe's full answer, or else by the function that it is in."""
    if recorded := answer.get("facts", {}).get("collective"):
        return files.decode(Collective, recorded)
    call = stacks.distributed_call(stack)
    return Collective(call) if call else None


def _read(fd: int, timeout: float) -> bytes:
    with contextlib.suppress(ConnectionError):
        if select.select([fd], [], [], timeout)[0]:
            return os.read(fd, 1 << 20)
    return b""
