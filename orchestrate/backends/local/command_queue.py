"""The queue process of a local launch. It gets its jobs from the command, through a pipe."""

import contextlib
import os
import pickle
import select
import signal
import time
from collections import deque
from multiprocessing.connection import Connection

from orchestrate.backends.local import leases
from orchestrate.backends.local.queue import Entry, LocalAllocation, ProcessTable, Queue
from orchestrate.backends.local.queue_handle import Order
from orchestrate.backends.local.sizing import Needs
from orchestrate.backends.preload import preload, prepare_for
from orchestrate.job.rank import warm
from orchestrate.job.supervisor import supervisor
from orchestrate.runs import files, ledger
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job, State, Verdict
from orchestrate.util import processes, system

_NEVER_STARTED = Verdict(State.CANCELLED, note="the run ended before it started")
_LISTING_S = 0.5


def main(carrier: str) -> int:
    """`carrier` is the descriptor of a file that has the `WarmStart`, or None."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    preload(pickle.loads(os.pread(int(carrier), os.fstat(int(carrier)).st_size, 0)))
    os.close(int(carrier))
    launcher = Connection(os.dup(0), writable=False)
    system.redirect(0, os.devnull)
    CommandQueue(launcher, system.cores(), processes).serve()
    return 0


class CommandQueue(Queue):
    def __init__(self, launcher: Connection, cores: int, table: ProcessTable) -> None:
        super().__init__(cores, table)
        self._launcher = launcher
        self._is_detached = False
        self._listed_at = time.monotonic()
        self._explained: tuple[int, str] | None = None  # The job whose wait has been explained, and the words.

    def _may_get_more(self) -> bool:
        return not self._launcher.closed

    def _wait(self, signals: processes.Signals) -> set[int]:
        pause = 0.5 if any(self._pending.values()) else 1  # Nothing tells us that another launch has freed a GPU.
        return signals.wait(pause, *([] if self._launcher.closed else [self._launcher.fileno()]))[0]

    def _heed(self, received: set[int]) -> None:
        self._listen()  # The jobs that were sent before a stop must get their verdicts too.
        super()._heed(received)

    def _listen(self) -> None:
        while not self._launcher.closed and select.select([self._launcher], [], [], 0)[0]:
            try:
                message = self._launcher.recv()
            except (EOFError, OSError):
                self._launcher.close()
                if not self._is_detached:
                    self._stop(signal.SIGTERM)
                return
            if message == "detach":
                self._is_detached = True
            else:
                self._accept(message)

    def _accept(self, order: Order) -> None:
        os.environ.clear()
        os.environ.update(order.env)
        warm.note_late_variables(order.set_later)
        processes.switch_to_copy(order.package)
        run = self._run = self._run or RunFolder(order.run)  # A command has one run.
        for fd in (1, 2):
            system.redirect(fd, run.queue_log)
        prepare_for(len(order.jobs))
        for number, first_attempt, needs in order.jobs:
            entry = Entry(run, number, first_attempt)
            if self._is_stopping:
                _end(entry, _NEVER_STARTED)
            else:
                self._pending[needs].append(entry)

    def _refresh_pending(self) -> None:
        """Drop the jobs that have been cancelled or moved: a verdict lies in the place of their first attempt."""
        if self._run and any(self._pending.values()) and time.monotonic() - self._listed_at >= _LISTING_S:
            self._listed_at = time.monotonic()
            ended = set(self._run.attempt_names())
            for needs, line in self._pending.items():
                self._pending[needs] = deque(
                    each for each in line if f"{each.number}.{each.first_attempt}" not in ended
                )

    def _stop(self, signum: int) -> None:
        waiting = [entry for line in self._pending.values() for entry in line]
        super()._stop(signum)
        for entry in waiting:
            _end(entry, _NEVER_STARTED)

    def _supervise(self, run: RunFolder, job: Job) -> None:
        self._launcher.close()
        supervisor.supervise(run, job, LocalAllocation(run, job))

    def _admit(self, run: RunFolder, job: Job) -> Job:
        if self._explained and self._explained[0] == job.number:
            self._explained = None
            run.waiting.unlink(missing_ok=True)
        return job

    def _note_wait(self, entry: Entry, needs: Needs, lease: leases.Lease) -> None:
        """Waiting for this run's own jobs needs no words."""
        ours = {id for started in self._running.values() for id in started.gpus}
        reasons = []
        if others := [gpu.id for gpu in lease.leased if gpu.id not in ours]:
            reasons.append(
                f"another launch of yours holds GPU {','.join(others)} "
                "(to share, give both hydra.launcher.jobs_per_gpu=2)"
            )
        if lease.foreign:
            pids = ", ".join(str(pid) for gpu in lease.foreign for pid in gpu.pids)
            reasons.append(
                f"process {pids} computes on {','.join(gpu.id for gpu in lease.foreign)} "
                "(to use it anyway, name it in CUDA_VISIBLE_DEVICES)"
            )
        text = f"job {entry.number} waits for {needs.gpus} GPU(s): {'; '.join(reasons)}"
        if reasons and (entry.number, text) != self._explained:
            self._explained = entry.number, text
            with contextlib.suppress(OSError):
                files.write_bytes(entry.run.waiting, text.encode())


def _end(entry: Entry, verdict: Verdict) -> None:
    with contextlib.suppress(OSError):  # Once we are gone, the console draws its own conclusion.
        ledger.end_unbegun(entry.run, entry.number, entry.first_attempt, verdict)
