"""Runs in the supervisor: one attempt, from the start of its guards to its verdict.

It alone reads every rank's records, and it speaks to the guards through one more.
"""

import contextlib
import signal
import socket
import time
from dataclasses import replace
from typing import Any

from orchestrate.runs import files, hints, metrics, stall, verdicts
from orchestrate.runs.folder import JOB_ID, AttemptFolder, RunFolder
from orchestrate.runs.records import Attempt, Exit, Instruction, Job, Outcome, Placement, State, Stop, Verdict
from orchestrate.supervisor import store
from orchestrate.supervisor.allocation import Allocation
from orchestrate.supervisor.stall_watch import StallClock, read_samples, save_stacks
from orchestrate.util import processes, system

KILL_NOW = signal.SIGQUIT
STOP_SIGNALS = {
    signal.SIGINT: Stop.INTERRUPT,
    signal.SIGTERM: Stop.TERMINATE,
    signal.SIGHUP: Stop.TERMINATE,
    signal.SIGUSR2: Stop.TIMEOUT,
}
_HEARTBEAT_S = 10
_POLL_S = 0.25
_CAUSE_S = 0.8  # The connection errors of a rank's peers wait this long for their cause to show.
_LOOK_S = 4
_ABORT_S = 3
_UNJOINED_S = 180


class RunningAttempt:
    def __init__(
        self,
        run: RunFolder,
        job: Job,
        folder: AttemptFolder,
        allocation: Allocation,
        signals: processes.Signals,
        earlier: list[AttemptFolder],
    ) -> None:
        self._run, self._job, self._folder, self._allocation, self._signals = run, job, folder, allocation, signals
        self._ends = [verdicts.RankEnd(rank) for rank in range(job.size.ranks)]
        self._clock = StallClock(job, folder)
        self._hang: stall.Diagnosis | None = None
        self._store_end: int | None = None  # This is the store's exit code, if it died while the job needed it.
        self._reported = self._disk_was_full = False
        self._next_look = self._victim_since = 0.0
        self._give_up_at = float("inf")
        self._tasks: dict[int, list[int]] = {}
        self.instruction = Instruction()

        self._listener = store.reserve_port(job.size.nodes, job.size.ranks)
        address = "127.0.0.1" if job.size.nodes == 1 else socket.gethostname()
        dirs = (record.dir for attempt in earlier if (record := attempt.read()))
        dir = next(dirs, job.dir.replace(JOB_ID, allocation.job_id))
        me, port = system.ProcessId.own(), self._listener.getsockname()[1]
        folder.ranks.mkdir(parents=True)
        files.write(folder.record, Attempt(time.time(), allocation.job_id, dir, me, job.size.ranks, address, port))

    def run(self) -> Verdict:
        self._tasks = self._allocation.start(self._folder, self._listener)
        # Beside its own guards the store starts when a rank first calls. Otherwise it imports torch while they do.
        calls = [self._listener.fileno()] if self._job.size.ranks > 1 else []
        store_pid = store.start(self._listener) if calls and not self._allocation.guards_are_children else 0
        reviver = processes.Reviver()
        deadline = time.monotonic() + (self._allocation.time_limit_s or float("inf"))
        next_beat = time.monotonic() + _HEARTBEAT_S
        warn_at = time.monotonic() + (_UNJOINED_S if self._job.size.ranks > 1 else float("inf"))
        while self._tasks and time.monotonic() < self._give_up_at:
            received, called = self._signals.wait(_POLL_S, *([] if store_pid else calls))
            if called:
                store_pid = store.start(self._listener)
            self._heed(received)
            if self._run.cancel_request(self._job).exists():
                self._stop(Stop.CANCEL)
            elif time.monotonic() >= deadline:
                self._stop(Stop.TIMEOUT)
            elif self._run.is_gone():
                self._stop(Stop.TERMINATE)
            self._disk_was_full |= files.is_disk_full(self._folder.path, margin=4096)
            if time.monotonic() >= warn_at and not any(end.joining for end in self._ends):
                warn_at = float("inf")
                files.append(self._folder.notes, f"warning: job {self._job.number}: so far {hints.NEVER_JOINED}")
            ended = processes.reap()
            self._read_ends([rank for pid in ended for rank in self._tasks.pop(pid, [])])
            if store_pid in ended and not (self.instruction.abort or self.instruction.stop):
                self._store_end = ended[store_pid]
                self._abort()
            if not self.instruction.abort:
                self._check_failure()
            if not self.instruction.abort:
                self._check_stall()
            reviver.check(filter(None, [*self._tasks, store_pid]))
            if time.monotonic() >= next_beat:
                next_beat += _HEARTBEAT_S
                metrics.save_summary(self._run.metrics(self._job.number))
                with contextlib.suppress(OSError):
                    self._folder.record.touch()
        self._read_ends([rank for ranks in self._tasks.values() for rank in ranks])
        for pid in self._tasks:
            processes.send(pid, signal.SIGTERM)  # srun then kills its tasks, which SIGKILL would leave running.
            time.sleep(0.2 / len(self._tasks))
        processes.end_descendants()
        self._listener.close()
        return self.judge(self.instruction.stop)

    def judge(self, stop: Stop | None) -> Verdict:
        found = verdicts.judge(self._ends, stop, self._hang, self._job.settings.gpu_visibility)
        found = replace(found, warnings=verdicts.warnings(found, self._ends, self._disk_was_full))
        if self._store_end is None or found.state is State.COMPLETED:
            return found
        return verdicts.lost(f"the store through which its ranks meet {system.how_ended(self._store_end)}")

    def _heed(self, received: set[int]) -> None:
        for signum, reason in STOP_SIGNALS.items():
            if signum in received:
                self._stop(reason)
        if KILL_NOW in received:
            self._stop(Stop.INTERRUPT)
            self._abort()

    def _issue(self, **changes: Any) -> None:
        self.instruction = replace(self.instruction, **changes)
        written = files.try_write(self._folder.instruction, self.instruction)
        if self._allocation.guards_are_children or (self.instruction.stop and self._run.is_gone()):
            for pid in self._tasks:
                processes.send(pid, processes.NUDGE if written or not self.instruction.stop else signal.SIGTERM)

    def _stop(self, reason: Stop) -> None:
        if self.instruction.stop is None and not self.instruction.abort:
            self._give_up_at = time.monotonic() + self._job.settings.stop_grace_s + _ABORT_S
            self._issue(stop=reason)

    def _abort(self) -> None:
        self._give_up_at = min(self._give_up_at, time.monotonic() + _ABORT_S)
        self._issue(abort=True)

    def _read_ends(self, gone: list[int]) -> None:
        """Bring `_ends` up to date. `gone` are ranks whose guards have ended."""
        present = self._folder.rank_records()
        if any(rank not in present["exit"] for rank in gone) and self._job.size.nodes > 1:
            time.sleep(1)  # A record from another host may show late.
            present = self._folder.rank_records()
        for rank in present["stop"] if self.instruction.stop is None else ():
            instruction = files.read(Instruction, self._folder.of_rank(rank, "stop"))
            self._stop(instruction.stop if instruction and instruction.stop else Stop.TERMINATE)
        for rank, end in enumerate(self._ends):
            news: dict[str, Any] = {}
            for name, kind in (("placement", Placement), ("outcome", Outcome), ("exit", Exit)):
                if rank in present[name] and getattr(end, name) is None:
                    news[name] = files.read(kind, self._folder.of_rank(rank, name))
            if rank in present["joining"] and not end.joining:
                news["joining"] = True
            if rank in gone and rank not in present["exit"]:
                news["lost"] = True
            if news:
                self._ends[rank] = replace(end, **news)

    def _live(self) -> set[int]:
        return {end.rank for end in self._ends if end.exit is None and not end.failed}

    def _check_failure(self) -> None:
        stop = self.instruction.stop
        if verdicts.causes(self._ends, stop):
            self._abort()
        elif stop:
            return  # Those that are saving keep their grace.
        elif any(end.timed_out for end in self._ends):
            diagnosis = self._diagnose()
            if diagnosis.culprit is not None:
                self._hang = diagnosis
            self._abort()
        elif any(end.is_victim for end in self._ends):
            self._victim_since = self._victim_since or time.monotonic()
            if verdicts.deserter(self._ends) or time.monotonic() > self._victim_since + _CAUSE_S:
                self._abort()
        elif verdicts.deserter(self._ends):
            self._abort()

    def _check_stall(self) -> None:
        if self._folder.report_request.exists():
            text = "\n".join(self._diagnose().lines)
            with contextlib.suppress(OSError):
                files.write_bytes(self._folder.report, text.encode(errors="backslashreplace"))
                self._folder.report_request.unlink()
        self._clock.tick(self._live())
        idle, settings = self._clock.idle, self._job.settings
        self._reported &= idle > 0
        report = 0 < settings.stall_report_s <= idle and not self._reported
        kill = 0 < settings.stall_kill_s <= idle and time.monotonic() >= self._next_look
        if self.instruction.stop or not (report or kill) or not self._live():
            return
        diagnosis = self._diagnose()
        if report:
            self._reported = True
            headline = f"job {self._job.number} has made no progress for {settings.stall_report_s:g} s"
            files.append(self._folder.notes, "\n  ".join([headline, *diagnosis.lines]))
        if kill:
            self._next_look = time.monotonic() + settings.stall_kill_s
            if diagnosis.hopeless:
                self._hang = diagnosis
                self._abort()

    def _diagnose(self) -> stall.Diagnosis:
        self._issue(look=self.instruction.look + 1)
        deadline = time.monotonic() + _LOOK_S
        while True:
            self._heed(self._signals.wait(0.1)[0])
            self._read_ends([])
            samples = read_samples(self._folder, self._live(), self.instruction.look)
            if all(samples.values()) or time.monotonic() > deadline:
                break
        save_stacks(self._folder, samples)
        return stall.diagnose(
            samples,
            hosts={end.rank: end.placement.host for end in self._ends if end.placement},
            finished=[end.rank for end in self._ends if end.finished],
            timed_out=[end.rank for end in self._ends if end.is_victim],
        )
