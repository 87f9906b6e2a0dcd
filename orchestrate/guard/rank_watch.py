"""Runs in the guard: tells whether its rank makes progress, and what it is doing."""

import contextlib
import json
import operator
import os
import select
import time
from collections.abc import Callable
from typing import Any

import psutil

from orchestrate.rank import probe
from orchestrate.runs.records import Collective, Sample
from orchestrate.util import processes, stacks, system
from orchestrate.util.stacks import Frame

_BUSY_CPU_SHARE = 0.1  # Idle ranks and workers poll, at a few percent at most.
_BUSY_AWAKE_SHARE = 0.8  # On a crowded machine, work mostly waits for a core.
_BUSY_BYTES = 32_768


class RankWatch:
    def __init__(self, pid: int, connection: int, dumps: int, log_sizes: Callable[[], list[int]]) -> None:
        """`connection` leads to the probe; the rank and its workers write faulthandler's dumps to `dumps`."""
        self._pid, self._connection, self._dumps, self._log_sizes = pid, connection, dumps, log_sizes
        self._seen: dict[str, Any] = {}
        self._usage: dict[int, tuple[float, float, int]] = {}
        self._checked = time.monotonic()
        self._probe_cpu = 0.0

    def progressed(self) -> bool:
        """Since the last call. The cheapest evidence is tried first, so a healthy rank is hardly disturbed."""
        rank_busy, children_busy = self._busy()
        if self._changed("output", self._log_sizes()):
            return True
        if children_busy or (answer := self.ask(probe.QUICK)) is None:
            return rank_busy or children_busy
        if self._changed("position", (answer["position"], answer["collectives"])):
            return True
        nccl = (answer["collectives"].get("nccl") or {}).values()
        if rank_busy and all(g["last_enqueued_collective"] == g["last_completed_collective"] for g in nccl):
            return True
        if (answer := self.ask(probe.FULL, 1.0)) is None or "counters" not in answer:
            return rank_busy
        spins = answer["open"] and answer["open"]["nccl"]  # Waiting in NCCL burns a core.
        return self._changed("counters", answer["counters"]) or (rank_busy and not spins)

    def sample(self, look: int) -> Sample:
        if system.is_frozen(self._pid):
            return Sample(look, frozen=True, stacks="suspended by a signal")
        answer = self.ask(probe.FULL, 1.0) or {}
        if "threads" in answer:
            *others, stack = [[Frame(*frame) for frame in s] for s in (*answer["threads"], answer["stack"])]
        else:  # C code holds the GIL.
            *others, stack = self._dump(self._pid) or [[]]
        sections = [("main thread", stack), *(("another thread", other) for other in others)]
        call = stacks.distributed_call(stack)
        collective = Collective(call) if call else None
        if opened := answer.get("open"):
            collective = Collective(opened["name"], opened["number"], opened["group"])
        worker, worker_where = None, ""
        if stacks.waits_for_worker(stack):
            worker, pid = answer.get("worker") or (0, None)
            if pid and system.is_frozen(pid):
                worker_where = "a standstill: it is suspended by a signal (SIGSTOP)"
            elif pid and (threads := self._dump(pid)):
                worker_where = stacks.where(threads[-1])
                sections.append((f"loader worker {worker}", threads[-1]))
        return Sample(
            look,
            where=stacks.where(stack),
            stacks="\n".join(f"{title}:\n{stacks.render(frames)}" for title, frames in sections),
            debugged=stacks.in_debugger(stack) or system.is_traced(self._pid),
            joined=answer.get("joined", True),
            joining=call == "init_process_group",
            collective=collective,
            finished_collectives=opened["finished"] if opened else None,
            worker=worker,
            worker_where=worker_where,
            passes=answer.get("passes", 0),
            batches=answer.get("batches", 0),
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
            while not answer.endswith(b"\n") and (more := _read(self._connection, timeout)):
                answer += more
            found: dict[str, Any] = json.loads(answer.rstrip().rpartition(b"\n")[2])
            self._probe_cpu = found["own_cpu"]
            return found
        return None

    def _dump(self, pid: int) -> list[list[Frame]]:
        if not system.catches(pid, system.DUMP_STACK):  # The signal would kill it.
            return []
        _read(self._dumps, 0)
        processes.send(pid, system.DUMP_STACK)
        text = _read(self._dumps, 1.0)
        while more := _read(self._dumps, 0.1):
            text += more
        return stacks.parse_dump(text.decode(errors="replace"))

    def _changed(self, name: str, value: Any) -> bool:
        before, self._seen[name] = self._seen.get(name), value
        return bool(before != value)

    def _busy(self) -> tuple[bool, bool]:
        """Return whether the rank, and whether anything that it started, has computed or moved data."""
        before, self._usage = self._usage, {}
        elapsed, self._checked = time.monotonic() - self._checked, time.monotonic()
        busy, enough = set(), (_BUSY_CPU_SHARE * elapsed, _BUSY_AWAKE_SHARE * elapsed, _BUSY_BYTES)
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                io = process.io_counters()
                cpu = sum(process.cpu_times()[:4]) - (self._probe_cpu if process.pid == self._pid else 0)
                now = cpu, system.seconds_awake(process.pid), io.read_chars + io.write_chars
                self._usage[process.pid] = now
                changes = map(operator.sub, now, before.get(process.pid, (0, 0, 0)))
                if any(map(operator.gt, changes, enough)) or process.status() == psutil.STATUS_DISK_SLEEP:
                    busy.add(process.pid)
        return self._pid in busy, bool(busy - {self._pid})


def _read(fd: int, timeout: float) -> bytes:
    with contextlib.suppress(ConnectionError):
        if select.select([fd], [], [], timeout)[0]:
            return os.read(fd, 1 << 20)
    return b""
