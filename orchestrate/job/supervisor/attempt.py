"""Runs in the supervisor: one attempt, from the start of its guards to its verdict."""

import contextlib
import json
import math
import os
import signal
import time
from dataclasses import asdict, replace

from orchestrate import optional
from orchestrate.job.supervisor import address, stall_report, store
from orchestrate.job.supervisor.allocation import Allocation
from orchestrate.job.supervisor.children import Children
from orchestrate.job.supervisor.guards import Guards
from orchestrate.job.supervisor.stall_watch import StallWatch, save_stacks
from orchestrate.job.supervisor.start_log import StartLog
from orchestrate.runs import files, hints, ledger, metrics, reruns, verdicts
from orchestrate.runs.folder import JOB_ID, AttemptFolder, RunFolder
from orchestrate.runs.records import Attempt, Job, State, Stop, Verdict
from orchestrate.util import processes, system
from orchestrate.util.clock import REAL_TIME, Clock
from orchestrate.util.words import how_ended, numbered

KILL_NOW = signal.SIGQUIT
_STOP_SIGNALS = {signal.SIGINT: Stop.INTERRUPT, signal.SIGTERM: Stop.TERMINATE, signal.SIGHUP: Stop.TERMINATE}
SIGNALS = (KILL_NOW, signal.SIGUSR1, signal.SIGUSR2, *_STOP_SIGNALS)
_HEARTBEAT_S = 10
_RANKS_SUMMARISED_PER_BEAT = 32
_POLL_S, _CALM_POLL_S = 0.25, 0.9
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
        children: Children,
        clock: Clock = REAL_TIME,
    ) -> None:
        self._run, self._job, self._folder, self._allocation, self._signals = run, job, folder, allocation, signals
        self._children, self._clock = children, clock
        self._watch = StallWatch(job.settings, clock)
        self._hang: verdicts.Diagnosis | None = None
        self._store_pid = self._beats = 0
        self._store_end: int | None = None  # This is the store's exit code, if it died while the job needed it.
        self._disk_was_full = self._was_signalled = False
        self.has_obeyed_scheduler = False  # A rank has ended for a signal of which its guard had not yet heard.
        self._log = StartLog()
        self._victim_since = 0.0
        self._give_up_at = self._aborted_at = self._warn_at = self._profile_due = math.inf
        self._tasks: dict[int, list[int]] = {}
        self._began = self._clock.now()

        self._listener = store.reserve_port(job.size.nodes, job.size.ranks)
        host = address.of_first_node(job)
        dirs = (record.dir for attempt in earlier if (record := attempt.read()))
        dir = next(dirs, job.dir.replace(JOB_ID, allocation.job_id))
        me, port = system.ProcessId.own(), self._listener.getsockname()[1]
        record = Attempt(time.time(), allocation.job_id, dir, me, job.size.ranks, host, port, allocation.handle)
        self._job_key = f"{run.created}/{job.number}"
        record = replace(record, job_key=self._job_key)
        self._guards = Guards(job, record, clock)
        self._sending = optional.integrations.Sending(run, job, run.path / dir)
        for shared in (run.metrics(job.number), run.path / dir):  # No other host may find them missing first.
            with contextlib.suppress(OSError):  # The rank will meet the same error, and report it.
                shared.mkdir(parents=True, exist_ok=True)
        ledger.begin(folder, record, has_growth=allocation.has_distant_console)
        reruns.note(run, job, folder.number, earlier, run.path / dir)

    @property
    def stop(self) -> Stop | None:
        return self._guards.instruction.stop

    @property
    def _is_aborted(self) -> bool:
        return self._guards.instruction.abort

    def run(self) -> Verdict:
        if self._run.is_cancelled(self._job):
            self._stop(Stop.CANCEL)
            return self.judge(self.stop)
        self._tasks = self._allocation.start(self._folder, self._in_child, self._guards.variables)
        self._guards.allow_many()
        if self._allocation.starts_ranks_cold and self._job.size.ranks > 1:  # It imports torch while the ranks do.
            self._store_pid = self._children.start_store(self._listener)
        self._sending.start()
        while self._is_waiting():
            self._wait(_CALM_POLL_S if self._is_calm() else _POLL_S)
            self._check_clock()
            self._check_folder()
            self._reap()
            if not self._is_aborted:
                self._check_failure()
            if not self._is_aborted:
                self._check_stall()
            self._settle_doubts()
            self._children.revive(filter(None, [*self._tasks, self._store_pid]))
        self._end_what_is_left()
        return self.judge(self.stop)

    def judge(self, stop: Stop | None) -> Verdict:
        ends = self._guards.ends
        found = self._log.quoted_in(verdicts.judge(ends, stop, self._hang, self._job.settings.gpu_visibility))
        found = replace(found, warnings=verdicts.warnings(found, ends, self._disk_was_full) + self._sending.warnings)
        if self._store_end is None or found.state is State.COMPLETED:
            return found
        return verdicts.lost(f"the store through which its ranks meet {how_ended(self._store_end)}")

    def failed_start(self) -> Verdict | None:
        """When a task dies before its guard has called us, srun signals the other ranks. That is no request to stop."""
        unstarted = [end for end in self._guards.ends if end.never_started]
        if self._was_signalled or not unstarted:
            return None
        return self._log.quoted_in(verdicts.lost_together(unstarted))

    def _in_child(self) -> None:
        self._listener.close()
        self._guards.close()
        os.environ.update(self._guards.variables)

    def _is_calm(self) -> bool:
        """Return whether a local job just runs on. On a cluster, the console's output waits for our rounds."""
        has_news = self.stop or self._profile_due < math.inf or len(self._live()) < len(self._guards.ends)
        is_young = self._clock.now() - self._began < _HEARTBEAT_S
        return not (self._allocation.has_distant_console or has_news or is_young)

    def _wait(self, seconds: float) -> None:
        """Listen to the guards for that long, or until something needs a decision."""
        deadline = self._clock.now() + seconds
        while True:
            awaits_store = self._job.size.ranks > 1 and not self._store_pid
            listened = [self._guards.fileno(), *([self._listener.fileno()] if awaits_store else [])]
            received, ready = self._signals.wait(max(0, deadline - self._clock.now()), *listened)
            if self._listener.fileno() in ready:  # A rank has called.
                self._store_pid = self._children.start_store(self._listener)
            is_urgent = self._guards.listen()
            self._heed(received)
            if received or is_urgent or self._clock.now() >= deadline:
                return

    def _heed(self, received: set[int]) -> None:
        for signum, reason in _STOP_SIGNALS.items():
            if signum in received:
                self._was_signalled = True
                self._stop(reason)
        if self._guards.stop:
            self._stop(self._guards.stop)
        if KILL_NOW in received:
            self._stop(Stop.INTERRUPT)
            self._abort(kill=True)
        if signal.SIGUSR1 in received and self._allocation.sends_warnings:
            self._guards.warn(signal.SIGUSR1)
        if signal.SIGUSR2 in received and self._allocation.sends_warnings:
            self._warn_at = self._clock.now()
        elif signal.SIGUSR2 in received:
            self._stop(Stop.TIMEOUT)

    def _stop(self, reason: Stop) -> None:
        if self._is_aborted and reason in (Stop.INTERRUPT, Stop.CANCEL):  # Nobody wants to wait for its threads.
            self._abort(kill=True)
        elif self.stop is None and not self._is_aborted:
            self._give_up_at = self._clock.now() + self._job.settings.stop_grace_s + _ABORT_S
            self._guards.instruct(stop=reason)

    def _abort(self, kill: bool = False) -> None:
        """End every rank whose program still runs. Unless `kill`, one whose program has ended may finish its exit."""
        if not self._is_aborted and any(end.lost for end in self._guards.ends):
            self._hang = None  # A rank was lost while we looked at the hang, and so explains that.
        self._aborted_at = min(self._aborted_at, self._clock.now())
        self._guards.instruct(abort=True, kill=kill or self._guards.instruction.kill)

    def _is_waiting(self) -> bool:
        """Return whether some guard has yet to end, and still has time for that."""
        left = [end for end in self._guards.ends if not (end.exit or end.lost)]
        # A guard that has said that it waits for the file system is slow, and not lost.
        is_exiting = any(end.outcome or (end.placement and end.rank in self._guards.unready) for end in left)
        grace_s = self._job.settings.stop_grace_s if is_exiting and not self._guards.instruction.kill else 0
        has_time = self._clock.now() < min(self._give_up_at, self._aborted_at + grace_s + _ABORT_S)
        return has_time and bool(left or self._tasks.keys() - self._kept())

    def _kept(self) -> list[int]:
        """Return the child that serves the next attempt too. It may stay only if each of its guards has ended well."""
        is_done = all(end.exit for end in self._guards.ends)
        return [pid for pid in self._tasks if pid == self._allocation.keeper_pid and is_done]

    def _check_clock(self) -> None:
        elapsed = self._clock.now() - self._began
        if elapsed >= (self._allocation.time_limit_s or math.inf):
            self._stop(Stop.TIMEOUT)
        if self._clock.now() >= self._warn_at:  # The limit may have been raised meanwhile, so this asks again.
            delay = self._allocation.warning_delay_s()
            self._warn_at = self._clock.now() + delay if delay else math.inf
            if not delay:
                self._guards.warn(signal.SIGUSR2)
        if elapsed >= (self._beats + 1) * _HEARTBEAT_S:
            self._beat()

    def _beat(self) -> None:
        self._beats += 1
        with contextlib.suppress(OSError):
            os.utime(self._folder.record)
            if self._beats % math.ceil(self._job.size.ranks / _RANKS_SUMMARISED_PER_BEAT) == 0:
                metrics.save_summary(self._run.metrics(self._job.number))
        if self._beats == 1 and self._run.is_cancelled(self._job):  # `cancel` may have found the job still pending.
            self._stop(Stop.CANCEL)
        is_due = self._beats == _UNJOINED_S // _HEARTBEAT_S and self._job.size.ranks > 1
        if is_due and not any(end.joining for end in self._guards.ends):
            files.append(self._folder.notes, f"warning: job {self._job.number}: so far {hints.NEVER_JOINED}")

    def _check_folder(self) -> None:
        """Make the same few calls to the file system, however many ranks there are."""
        if self._run.is_replaced():  # What the ranks saved now would lie in the folders of the new run's jobs.
            self._stop(Stop.TERMINATE)
            self._abort(kill=True)
            return
        names = self._folder.names()
        if stop := self._folder.requested_stop(names):
            self._stop(stop)
        elif not names and self._run.is_gone():
            self._stop(Stop.TERMINATE)
        self._disk_was_full |= files.is_disk_full(self._folder.path, margin=4096)
        if self._guards.grown:
            files.append(self._folder.growth, " ".join(sorted(self._guards.grown)))
            self._guards.grown.clear()
        self._read_ranks_own_records()
        self._serve_profile(self._folder.profile_request.name in names)
        if self._folder.report_request.name in names and not self._is_aborted:
            text = "\n".join(self._diagnose().lines)
            with contextlib.suppress(OSError):
                files.write_bytes(self._folder.report, text.encode(errors="backslashreplace"))
                self._folder.report_request.unlink()

    def _read_ranks_own_records(self) -> None:
        present = self._folder.rank_records()
        for end in self._guards.ends:
            if end.rank in present["outcome"] and end.outcome is None:
                self._guards.update(end.rank, outcome=self._folder.outcome(end.rank, self._job_key))
            if end.rank in present["joining"] and not end.joining:
                self._guards.update(end.rank, joining=True)
        is_alone = not (self._store_pid or present["joining"]) and self._job.size.ranks > 1
        for end in self._guards.ends:
            if end.is_alone != is_alone:
                self._guards.update(end.rank, is_alone=is_alone)

    def _reap(self) -> None:
        ended = self._children.reap()
        self._guards.listen()
        for pid in ended:
            ranks = self._tasks.pop(pid, [])
            if self._allocation.starts_guards_itself:  # A guard may outlive its wrapper. Its link tells of its end.
                ranks = [rank for rank in ranks if self._guards.ends[rank].placement is None]
            self._guards.lose(ranks)
        if self._store_pid in ended and not (self._is_aborted or self.stop):
            self._store_end = ended[self._store_pid]
            self._abort()

    def _end_what_is_left(self) -> None:
        self._guards.listen()
        self._read_ranks_own_records()
        self._settle_doubts()
        kept = self._kept()
        self._guards.lose([end.rank for end in self._guards.ends])
        for pid in self._tasks.keys() - kept:
            self._children.terminate(pid)  # srun then kills its tasks, which SIGKILL would leave running.
            self._clock.sleep(0.2 / len(self._tasks))
        self._children.kill_all(spare=[*kept, *self._sending.pids])
        self._sending.finish(self.judge(self.stop).state, self._signals)
        self._children.kill_all(spare=kept)
        self._listener.close()
        self._guards.close()

    def _live(self) -> set[int]:
        return {end.rank for end in self._guards.ends if end.exit is None and not end.failed}

    def _check_failure(self) -> None:
        ends = self._guards.ends
        has_saved = any(end.outcome and end.outcome.told_to_stop for end in ends)
        has_reacted = self._clock.now() < self._guards.reacts_until and any(end.outcome or end.exit for end in ends)
        # A program may take a warning as a request to save and go on, so an error of its own is still a failure.
        if (has_reacted and not verdicts.errors(ends)) or (has_saved and self._allocation.sends_warnings):
            self._stop(Stop.TIMEOUT)
        if verdicts.causes(ends, self.stop):
            self._abort()
        elif self.stop:
            return  # Those that are saving keep their grace.
        elif any(end.timed_out for end in ends):
            diagnosis = self._diagnose()
            if diagnosis.culprit is not None or len(diagnosis.lines) > 1:  # Else the rank's own error says more.
                self._hang = diagnosis
            self._abort()
        elif any(end.is_victim for end in ends):
            self._victim_since = self._victim_since or self._clock.now()
            if verdicts.deserter(ends) or self._clock.now() > self._victim_since + _CAUSE_S:
                self._abort()
        elif verdicts.deserter(ends):
            self._abort()

    def _settle_doubts(self) -> None:
        """Ask at once whether the scheduler's signal has ended a rank. A signal that comes later has not."""
        doubtful = {end.rank: end.exit for end in self._guards.ends if end.exit and end.exit.is_in_doubt}
        if not doubtful:
            return
        has_obeyed = self.stop is Stop.TERMINATE or self._allocation.is_being_ended()
        self._heed(self._signals.wait(0)[0])  # A scheduler that is too busy to answer has sent its signal by now.
        has_obeyed |= self.stop is Stop.TERMINATE
        self.has_obeyed_scheduler |= has_obeyed
        for rank, exit in doubtful.items():
            self._guards.update(rank, exit=replace(exit, is_in_doubt=False, signalled=exit.signalled or has_obeyed))

    def _check_stall(self) -> None:
        live, work = self._live(), self._guards.signs_of_work
        waited_s = max((pulse.waited_s for rank, pulse in self._guards.pulses.items() if rank in live), default=0)
        report, kill = self._watch.tick(self._guards.advances - len(live), work - len(live), waited_s)
        if self.stop or not (report or kill) or not live:
            return
        diagnosis = self._diagnose()
        if report:
            headline = f"job {self._job.number} has made no progress for {self._job.settings.stall_report_s:g} s"
            files.append(self._folder.notes, text := "\n  ".join([headline, *diagnosis.lines]))
            files.append(self._folder.stalls, json.dumps(text))
        if kill and self._watch.confirms(diagnosis.hopeless and self._guards.signs_of_work == work):
            self._hang = diagnosis
            self._abort()

    def _serve_profile(self, is_requested: bool) -> None:
        """The job is watched as ever while its guards take their samples."""
        if is_requested and self._profile_due == math.inf:
            with contextlib.suppress(OSError, ValueError):
                seconds = float(files.read_bytes(self._folder.profile_request))
                self._guards.profiles.clear()
                self._guards.instruct(request=self._guards.instruction.request + 1, profile_s=seconds)
                self._profile_due = self._clock.now() + seconds + _LOOK_S
        elif is_requested and (self._live() <= self._guards.profiles.keys() or self._clock.now() > self._profile_due):
            self._profile_due = math.inf
            found = {rank: asdict(profile) for rank, profile in self._guards.profiles.items()}
            with contextlib.suppress(OSError):
                files.write_bytes(self._folder.profile, json.dumps(found).encode())
                self._folder.profile_request.unlink()

    def _diagnose(self) -> verdicts.Diagnosis:
        request = self._guards.instruction.request + 1
        self._guards.instruct(request=request, profile_s=0)
        deadline = self._clock.now() + _LOOK_S
        while True:
            self._wait(0.1)
            answers = {rank: sample for rank, sample in self._guards.samples.items() if sample.request == request}
            samples = {rank: answers.get(rank) for rank in self._live()}
            if all(samples.values()) or self._clock.now() > deadline:
                break
        if unready := self._guards.unready & samples.keys() - answers.keys():
            line = f"the guard of {numbered('rank', unready)} has not started, or the file system does not answer it"
            return verdicts.Diagnosis([line], culprit=None, hopeless=False)
        self._read_ranks_own_records()
        save_stacks(self._folder, samples)
        ends = self._guards.ends
        return stall_report.diagnose(
            {rank: samples[rank] for rank in self._live() & samples.keys()},
            hosts={end.rank: end.placement.host for end in ends if end.placement},
            finished=[end.rank for end in ends if end.finished],
            timed_out={end.rank: self._guards.last_wait(end.rank) for end in ends if end.is_victim},
        )
