"""Runs in the supervisor: one attempt, from the start of its guards to its verdict.

`RunningAttempt` holds the loop. `Ending` has the attempt's phase, and `Guards` what is known of each rank.
"""

import contextlib
import json
import math
import os
import signal
import textwrap
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrate import optional
from orchestrate.job.supervisor import service_blame
from orchestrate.job.supervisor.allocation import Allocation
from orchestrate.job.supervisor.children import ProcessTable, Store, Tasks
from orchestrate.job.supervisor.ending import SIGNALS, Ending, Phase
from orchestrate.job.supervisor.guards import Guards
from orchestrate.job.supervisor.inspection import Inspector, StallTimer
from orchestrate.job.supervisor.paused_ranks import PausedRanks
from orchestrate.job.supervisor.services import Services
from orchestrate.job.supervisor.store import address_of_first_node
from orchestrate.runs import files, hints, ledger, metrics, reruns, verdicts
from orchestrate.runs.folder import JOB_ID, AttemptFolder, RunFolder
from orchestrate.runs.progress import Stall
from orchestrate.runs.records import Attempt, Job, State, Stop, Verdict
from orchestrate.util import file_descriptors, processes, system
from orchestrate.util.clock import REAL_TIME, Clock
from orchestrate.util.words import how_ended

_STDERR = 2
_HEARTBEAT_S = 10
_RANKS_SUMMARISED_PER_BEAT = 32
_POLL_S = 0.25
_CALM_POLL_S = 0.9
_SHORT_POLL_S = 0.1
_CAUSE_S = 0.8  # The connection errors of a rank's peers wait this long for their cause to show.
_UNJOINED_S = 180
_SERVICES_AFTER_TERM_S = 3  # A scheduler's SIGKILL follows its SIGTERM, and the verdict must be written before.


@dataclass
class _History:
    """What the loop has seen so far, beside the guards' messages."""

    began: float
    log_start: int = field(default_factory=lambda: os.fstat(_STDERR).st_size)  # Earlier attempts share our stderr.
    signals: set[int] = field(default_factory=set)  # The supervisor has received these.
    heartbeats: int = 0
    heartbeats_without_ranks: int = 0  # The ranks have waited for services during these.
    first_victim_at: float = 0  # Since then, some rank has had an error that only says that a peer is gone.
    disk_was_full: bool = False
    has_obeyed_scheduler: bool = False
    was_ended_for_finding: bool = False
    is_stall_on_record: bool = False


class RunningAttempt:
    def __init__(
        self,
        run: RunFolder,
        job: Job,
        folder: AttemptFolder,
        allocation: Allocation,
        signals: processes.Signals,
        earlier: list[AttemptFolder],
        table: ProcessTable,
        clock: Clock = REAL_TIME,
    ) -> None:
        """Put the attempt on record, or raise Superseded."""
        self._run = run
        self._job = job
        self._folder = folder
        self._allocation = allocation
        self._signals = signals
        self._clock = clock
        self._history = _History(began=clock.now())
        self._store = Store(job.size, table)

        record = self._describe(earlier)
        job_dir = run.path / record.dir
        self._services = Services(job, folder, clock)
        self._guards = Guards(job, record, self._services, clock)
        self._tasks = Tasks(allocation, self._guards, table)
        self._ending = Ending(folder, self._guards, allocation, job.settings.stop_grace_s, clock)
        self._paused = PausedRanks(run, job, folder, clock)
        self._inspector = Inspector(folder, self._guards, clock)
        self._stall_timer = StallTimer(job.settings, clock)
        self._sending = optional.integrations.Sending(run, job, job_dir)
        self._checks = optional.checks.Monitor(job, folder, earlier, clock)

        for shared in (run.metrics(job.number), job_dir):  # No other host may find them missing first.
            with contextlib.suppress(OSError):  # The rank will meet the same error, and report it.
                shared.mkdir(parents=True, exist_ok=True)
        ledger.begin(folder, record, has_growth=allocation.has_distant_console)
        reruns.note(run, job, folder.number, earlier, job_dir)

    def _describe(self, earlier: list[AttemptFolder]) -> Attempt:
        """All attempts of a job have the folder of its first."""
        first = next(filter(None, (attempt.read() for attempt in earlier)), None)
        return Attempt(
            started=time.time(),
            id=self._allocation.job_id,
            dir=first.dir if first else self._job.dir.replace(JOB_ID, self._allocation.job_id),
            supervisor=system.ProcessId.own(),
            ranks=self._job.size.ranks,
            address=address_of_first_node(self._job),
            port=self._store.port,
            handle=self._allocation.handle,
            job_key=f"{self._run.created}/{self._job.number}",
        )

    @property
    def stop(self) -> Stop | None:
        return self._ending.reason

    @property
    def has_obeyed_scheduler(self) -> bool:
        """Return whether a rank has ended for a signal of which its guard had not yet heard."""
        return self._history.has_obeyed_scheduler

    def repeat_stop_signals(self) -> None:
        """Call this before a restart. A signal to stop that came while this attempt was failing is for the next."""
        for signum in self._history.signals.intersection(SIGNALS) - set(system.WARNINGS):
            signal.raise_signal(signum)

    def run(self) -> Verdict:
        if self._run.is_cancelled(self._job):
            self._ending.stop(Stop.CANCEL)
            return self.judge(self.stop)
        self._start()
        while self._ending.has_time_left() and (self._guards.unfinished() or self._tasks.unfinished()):
            self._wait(_CALM_POLL_S if self._is_calm() else _POLL_S)
            self._check_clock()
            if self._allocation.starts_ranks_cold and self._store.awaits_first_call:
                self._store.start()  # The tasks have started by now, and it imports torch while they do.
            self._check_folder()
            self._reap()
            self._check_services()
            if not self._ending.is_aborted:
                self._check_failure()
            if not (self._ending.is_aborted or self._services.is_one_starting):
                self._check_stall()
            self._check_training()
            self._explain_unclear_exits()
            self._tasks.unfreeze(self._store.pid)
        self._end_what_is_left()
        return self.judge(self.stop)

    def judge(self, stop: Stop | None) -> Verdict:
        ends = self._guards.ends
        verdict = service_blame.judge(self._judge_ranks(stop), ends, self._services.ends, stop)
        services_warnings = verdict.warnings
        if self._history.was_ended_for_finding or (self._checks.must_end_job and verdict.state is State.COMPLETED):
            verdict = self._checks.judge(verdict)
        elif self._store.exit_code is not None and verdict.state is not State.COMPLETED:
            return verdicts.lost(f"the process that serves its ranks' TCPStore {how_ended(self._store.exit_code)}")
        warnings = verdicts.warnings(verdict, ends, self._history.disk_was_full) + self._sending.warnings
        return replace(self._with_own_log(verdict), warnings=warnings + services_warnings)

    def _judge_ranks(self, stop: Stop | None) -> Verdict:
        verdict = verdicts.judge(self._guards.ends, stop, self._ending.hang, self._job.settings.gpu_visibility)
        return self._paused.judge(verdict, self._guards.ends, stop)

    def failed_start(self) -> Verdict | None:
        """When a task dies before its guard has called us, srun signals the other ranks. That is no request to stop."""
        unstarted = [end for end in self._guards.ends if end.never_started]
        if self._ending.was_signalled or not unstarted:
            return None
        return self._with_own_log(verdicts.lost_together(unstarted))

    def _with_own_log(self, verdict: Verdict) -> Verdict:
        """Quote our stderr for a lost rank. A wrapper, srun or a dying guard writes there, and in no rank's log."""
        has_lost_service = any(end.failure and end.failure.is_lost for end in self._services.ends)
        if not (verdict.failure and (verdict.failure.kind == "lost" or has_lost_service)):
            return verdict
        path = Path(file_descriptors.path_of(_STDERR))
        said = files.tail(path, start=self._history.log_start)
        if not said:
            return verdict
        quote = f"The last lines of {path}:\n{textwrap.indent(said, '  ')}"
        return replace(verdict, detail=f"{verdict.detail}\n{quote}".lstrip("\n"))

    def _start(self) -> None:
        self._services.start(self._run, self._allocation, self._in_child)
        self._tasks.ranks = self._allocation.start(self._folder, self._in_child, self._guards.variables)
        self._guards.allow_many()
        self._sending.start()

    def _in_child(self) -> None:
        self._store.listener.close()
        self._guards.close()
        os.environ.update(self._guards.variables)

    def _is_calm(self) -> bool:
        """Return whether a local job just runs on. On a cluster, the console's output waits for our rounds."""
        has_news = self.stop or self._inspector.is_profiling or len(self._guards.live()) < self._job.size.ranks
        is_young = self._clock.now() - self._history.began < _HEARTBEAT_S
        return not (self._allocation.has_distant_console or has_news or is_young)

    def _wait(self, seconds: float) -> None:
        """Listen to the guards for that long, or until something needs a decision."""
        deadline = self._clock.now() + seconds
        store_port = self._store.listener.fileno()
        while True:
            listened = [self._guards.fileno()]
            if self._store.awaits_first_call:
                listened.append(store_port)
            received, ready = self._signals.wait(max(0, deadline - self._clock.now()), *listened)
            if store_port in ready:
                self._store.start()
            is_urgent = self._guards.listen()
            self._heed(received)
            if received or is_urgent or self._clock.now() >= deadline:
                return

    def _heed(self, received: set[int]) -> None:
        self._history.signals |= received
        self._ending.heed(received)

    def _check_clock(self) -> None:
        elapsed_s = self._clock.now() - self._history.began
        self._ending.check_time_limit(elapsed_s - self._paused.total_s)
        if elapsed_s >= (self._history.heartbeats + 1) * _HEARTBEAT_S:
            self._history.heartbeats += 1
            self._beat(self._history.heartbeats)

    def _beat(self, count: int) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._folder.record)
            if count % math.ceil(self._job.size.ranks / _RANKS_SUMMARISED_PER_BEAT) == 0:
                metrics.save_summary(self._run.metrics(self._job.number))
        if count == 1 and self._run.is_cancelled(self._job):  # `cancel` may have found the job still pending.
            self._ending.stop(Stop.CANCEL)
        self._history.heartbeats_without_ranks += not self._guards.have_started
        count -= self._history.heartbeats_without_ranks
        should_have_joined = count == _UNJOINED_S // _HEARTBEAT_S and self._job.size.ranks > 1
        if should_have_joined and not self._paused.now and not any(end.joining for end in self._guards.ends):
            files.append(self._folder.notes, f"warning: job {self._job.number}: so far {hints.NEVER_JOINED}")

    def _check_folder(self) -> None:
        """Make the same few calls to the file system, however many ranks there are."""
        if self._run.is_replaced():  # What the ranks saved now would lie in the folders of the new run's jobs.
            self._ending.stop(Stop.TERMINATE)
            self._ending.kill()
            return
        names = self._folder.names()
        if stop := self._folder.requested_stop(names):
            self._ending.stop(stop)
        elif not names and self._run.is_gone():
            self._ending.stop(Stop.TERMINATE)
        self._history.disk_was_full |= files.is_disk_full(self._folder.path, margin=4096)
        self._announce_growth()
        self._read_ranks_own_records()
        self._inspector.serve_profile(names)
        if self._folder.report_request.name in names and not self._ending.is_aborted:
            text = "\n".join(self._diagnose().lines)
            with contextlib.suppress(OSError):
                files.write_bytes(self._folder.report, text.encode(errors="backslashreplace"))
                self._folder.report_request.unlink()

    def _announce_growth(self) -> None:
        if self._guards.grown and self._allocation.has_distant_console:
            files.append(self._folder.growth, " ".join(sorted(self._guards.grown)))
        self._guards.grown.clear()

    def _read_ranks_own_records(self) -> None:
        present = self._folder.rank_records()
        for end in self._guards.ends:
            if end.rank in present["outcome"] and end.outcome is None:
                self._guards.update(end.rank, outcome=self._folder.outcome(end.rank, self._guards.attempt.job_key))
            if end.rank in present["joining"] and not end.joining:
                self._guards.update(end.rank, joining=True)
        self._paused.check(present, self._guards.live())
        is_alone = self._store.awaits_first_call and not present["joining"]
        for end in self._guards.ends:
            if end.is_alone != is_alone:
                self._guards.update(end.rank, is_alone=is_alone)

    def _reap(self) -> None:
        ended = self._tasks.reap()
        if self._store.pid in ended and self._ending.phase is Phase.RUNNING:
            self._store.exit_code = ended[self._store.pid]
            self._ending.abort()

    def _check_services(self) -> None:
        addresses = self._services.advance(may_start=self._ending.phase is Phase.RUNNING)
        if self._ending.phase is not Phase.RUNNING:
            return
        if self._services.must_end_job:
            self._ending.abort()
        elif addresses and not self._guards.have_started:
            self._guards.instruct(services=addresses)

    def _end_services(self) -> None:
        """The ranks have ended."""

        def wait() -> None:
            self._wait(_SHORT_POLL_S)
            self._check_clock()
            self._announce_growth()
            self._tasks.reap()

        def is_hurried() -> bool:
            return self._ending.phase is Phase.KILLING

        verdict = self._judge_ranks(self.stop)
        if verdict.failure and self._guards.have_started and not (self.stop or is_hurried()):
            self._services.examine(service_blame.suspects_services(verdict, self._guards.ends), wait)
        grace_s = self._job.settings.stop_grace_s
        if self.stop is Stop.TERMINATE and self._allocation.sends_warnings:
            grace_s = min(grace_s, _SERVICES_AFTER_TERM_S)
        self._services.end(grace_s, wait, is_hurried)
        self._announce_growth()

    def _check_failure(self) -> None:
        ends = self._guards.ends
        if self._has_obeyed_a_warning():
            self._ending.stop(Stop.TIMEOUT)
        if self.stop or self._clock.now() < self._guards.reacts_until:
            self._paused.release()
        if verdicts.causes(ends, self.stop) or (self._paused.abandoned and not self.stop):
            self._ending.abort()
        elif self.stop or self._paused.has_post_mortem:
            return  # The ranks that are saving keep their grace. One that has yet to record its error is the cause.
        elif any(end.timed_out for end in ends):
            diagnosis = self._diagnose()
            if diagnosis.culprit is not None or len(diagnosis.lines) > 1:
                self._ending.abort_for(diagnosis)
            else:  # The rank's own error says more.
                self._ending.abort()
        elif verdicts.left_too_early(ends):
            self._ending.abort()
        elif any(end.is_victim for end in ends):
            self._history.first_victim_at = self._history.first_victim_at or self._clock.now()
            if self._clock.now() > self._history.first_victim_at + _CAUSE_S:
                self._ending.abort()

    def _has_obeyed_a_warning(self) -> bool:
        """Return whether a rank has ended for a scheduler's warning, so that the others should stop too."""
        ends = self._guards.ends
        has_saved = any(end.outcome and end.outcome.told_to_stop for end in ends)
        if has_saved and self._allocation.sends_warnings:
            return True
        has_reacted = self._clock.now() < self._guards.reacts_until and any(end.outcome or end.exit for end in ends)
        # A program may take a warning as a request to save and continue, so an error of its own is still a failure.
        return has_reacted and not verdicts.errors(ends)

    def _check_stall(self) -> None:
        guards = self._guards
        live = guards.live()
        signs_of_work = guards.signs_of_work
        waited_s = max((report.waited_s for rank, report in guards.reports.items() if rank in live), default=0)
        waited_s = min(waited_s, self._paused.seconds_since_last())
        others = self._paused.rounds - len(live)  # A rank's end, or a round in a debugger, changes both counts too.
        should_report, may_end = self._stall_timer.tick(guards.advances + others, signs_of_work + others, waited_s)
        if self._history.is_stall_on_record and not self._stall_timer.stalled_s:
            self._history.is_stall_on_record = False
            with contextlib.suppress(OSError):
                self._folder.stall.unlink()
        if self.stop or not live or not (should_report or may_end):
            return
        diagnosis = self._diagnose()
        if should_report:
            self._report_stall(diagnosis)
        if may_end and self._stall_timer.confirms(diagnosis.hopeless and guards.signs_of_work == signs_of_work):
            self._ending.abort_for(diagnosis)

    def _report_stall(self, diagnosis: verdicts.Diagnosis) -> None:
        seconds = self._stall_timer.stalled_s
        stall = Stall(time.time() - seconds, seconds, diagnosis.blamed, "\n".join(diagnosis.lines))
        self._history.is_stall_on_record = files.try_write(self._folder.stall, stall)
        headline = f"job {self._job.number} has made no progress for {self._job.settings.stall_report_s:g} s"
        text = "\n  ".join([headline, *diagnosis.lines])
        files.append(self._folder.notes, text)
        files.append(self._folder.stalls, json.dumps(text))

    def _check_training(self) -> None:
        self._checks.take(self._guards.checks)
        self._guards.checks.clear()
        if self._checks.must_end_job and self._ending.phase is Phase.RUNNING and self._guards.live():
            self._history.was_ended_for_finding = True
            self._ending.abort()

    def _diagnose(self) -> verdicts.Diagnosis:
        return self._inspector.diagnose(self._wait, self._read_ranks_own_records)

    def _explain_unclear_exits(self) -> None:
        """Ask at once whether the scheduler's signal has ended a rank. A signal that comes later has not."""
        unclear = {end.rank: end.exit for end in self._guards.ends if end.exit and end.exit.is_in_doubt}
        if not unclear:
            return
        has_obeyed = self.stop is Stop.TERMINATE or self._allocation.is_being_ended()
        received, _ = self._signals.wait(0)  # A scheduler that is too busy to answer has sent its signal by now.
        self._heed(received)
        has_obeyed |= self.stop is Stop.TERMINATE
        self._history.has_obeyed_scheduler |= has_obeyed
        for rank, exit in unclear.items():
            self._guards.update(rank, exit=replace(exit, is_in_doubt=False, signalled=exit.signalled or has_obeyed))

    def _end_what_is_left(self) -> None:
        self._guards.listen()
        self._read_ranks_own_records()
        self._explain_unclear_exits()
        self._guards.lose([end.rank for end in self._guards.ends])
        if self._job.settings.services:
            self._end_services()
        self._checks.take(self._guards.checks)
        self._checks.conclude(has_completed=self.judge(self.stop).state is State.COMPLETED)
        self._tasks.terminate(self._clock)
        self._tasks.kill_all(spare=self._sending.pids)
        self._sending.finish(self.judge(self.stop).state, self._signals)
        self._tasks.kill_all()
        self._store.listener.close()
        self._guards.close()
