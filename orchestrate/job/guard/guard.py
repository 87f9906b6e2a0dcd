"""The guard starts its rank, outlives it, and clears up after it.

`_Guard` holds the loop. `Deadline` has the rank's phase, and `_Reporter` says what the rank is doing.
"""

import contextlib
import dataclasses
import os
import shutil
import signal
import socket
import sys
import time
from typing import Any, NamedTuple

from orchestrate import optional
from orchestrate.job.guard import descendants, service_waits
from orchestrate.job.guard.deadlines import IDLE_PROCESSES_S, Deadline, ExitTimeout, Phase
from orchestrate.job.guard.meter import Meter
from orchestrate.job.guard.profiler import Profiler
from orchestrate.job.guard.progress import Progress
from orchestrate.job.guard.rank_start import RankSpec, StartedRank, host, start_rank
from orchestrate.job.guard.signalling import SPREAD_S, LateSignals, Signaller
from orchestrate.job.guard.steps import StepRecorder
from orchestrate.job.messages import REMOTE, Instruction, Link
from orchestrate.runs import addresses, files, hints
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Attempt, Exit, Job, Outcome, Placement, Stop
from orchestrate.util import environment, processes, system

_STOP_SIGNALS = {signal.SIGTERM: Stop.TERMINATE, signal.SIGINT: Stop.INTERRUPT}
_HELPER_DIES_FIRST_S = 0.05  # A scheduler's signal may end a program's helper this long before it reaches us.
_POLL_S = 0.25
_SHORTEST_PAUSE_S = 0.05
_CONNECT_S = 120
_CONNECT_BY_NAME_S = 20

_Message = dict[str, Any]


def main(run_path: str, job_number: str, attempt_number: str, rank_number: str, *options: str) -> int:
    """`rank_number` may be the name of the variable in which a scheduler gives it."""
    signals = processes.Signals(system.ORPHANED, system.RANK_HAS_FAILED, *_STOP_SIGNALS, *system.WARNINGS)
    number = int(os.environ.get(rank_number, rank_number))
    is_scheduled = REMOTE in options
    call = call_supervisor(f"rank {number}", is_scheduled, rank=number)
    if call is None:
        return 1
    link, address, messages = call

    run = RunFolder(run_path)
    job = files.decode(Job, messages[0]["job"])
    attempt = dataclasses.replace(files.decode(Attempt, messages[0]["attempt"]), address=address)
    spec = RankSpec(run, job, attempt, run.attempt(job.number, int(attempt_number)), number, is_scheduled)
    if job.settings.services:
        services = service_waits.until_ready(link, signals, messages, _STOP_SIGNALS)
        if services is None:
            link.send(exit=Exit(time.time(), -signal.SIGKILL, killed=True, signalled=True, was_called_off=True))
            link.wait_until_closed()
            return 0
        env = {name: addresses.filled(value, services) for name, value in job.env.items()}
        secret = messages[0]["instruction"]["secret"]
        spec = dataclasses.replace(spec, job=dataclasses.replace(job, env=env), services=services, secret=secret)
    system.adopt_orphans()
    rank = start_rank(spec, link)
    return _Guard(spec, rank, link, signals).run(messages)


class Call(NamedTuple):
    link: Link
    address: str  # The supervisor was reached at this.
    messages: list[_Message]  # The first has the job and the attempt.


def call_supervisor(who: str, is_scheduled: bool, **greeting: int) -> Call | None:
    """Return None if the supervisor cannot be reached, or is gone."""
    supervisor, port, token = os.environ.pop(environment.SUPERVISOR).split()
    try:
        connection, address = _connect(supervisor, int(port), is_scheduled)
    except OSError as error:
        fix = "If the nodes reach each other by another name or interface, set hydra.launcher.master_addr"
        print(f"{who} cannot reach the job's first node at {supervisor}:{port} ({error}). {fix}", file=sys.stderr)
        return None
    link = Link(connection)
    link.send(token=token, host=host(), **greeting)
    messages: list[_Message] = []
    while not (messages or link.is_closed):
        messages = link.receive(wait=True)
    return Call(link, address, messages) if messages else None


def _connect(name: str, port: int, is_scheduled: bool) -> tuple[socket.socket, str]:
    """Return the connection, and the address that has served. At some sites the first node's name does not."""
    # srun runs beside the supervisor, and this variable has the address at which the task has reached srun.
    fallback = os.environ.get("SLURM_LAUNCH_NODE_IPADDR")
    if not (is_scheduled and fallback):
        return socket.create_connection((name, port), _CONNECT_S), name
    with contextlib.suppress(OSError):
        return socket.create_connection((name, port), _CONNECT_BY_NAME_S), name
    return socket.create_connection((fallback, port), _CONNECT_S), fallback


class _Reporter:
    """Sends the supervisor the rank's progress and checks at intervals, and a sample or a profile on request."""

    def __init__(self, spec: RankSpec, rank: StartedRank, link: Link) -> None:
        self._spec = spec
        self._rank = rank
        self._link = link
        self._interval_s = spec.job.settings.progress_interval_s
        self._progress = Progress(rank.watch, link, rank.logs.sizes, self._interval_s)
        self._checks = optional.checks.Inbox(rank.private_folder)
        self._latest_request = 0
        self.profiler: Profiler | None = None
        self.due_at = time.monotonic() + self._interval_s

    def report_if_due(self) -> None:
        if time.monotonic() >= self.due_at:
            self.due_at = time.monotonic() + self._interval_s
            self._link.send(progress=self._progress.report())
        self.pass_checks_on()

    def pass_checks_on(self) -> None:
        for line in self._checks.take():
            self._link.send(check=line)

    def answer(self, instruction: Instruction) -> None:
        if instruction.request <= self._latest_request:
            return
        self._latest_request = instruction.request
        if instruction.profile_s:
            self.profiler = Profiler(self._rank.watch, self._rank.own_gpus, instruction.request, instruction.profile_s)
            return
        # No NFS client answers this call from its cache. If it blocks, the supervisor knows not to blame a rank.
        with self._link.using_files(), contextlib.suppress(OSError):
            os.statvfs(self._spec.folder.path)
        sample = self._rank.watch.sample(instruction.request, self._progress.is_computing)
        if self._spec.services and not sample.collective:
            sample = service_waits.completed(sample, self._rank.pid, self._spec.services, self._spec.job.settings)
        self._link.send(sample=sample)

    def continue_profile(self) -> None:
        if self.profiler is None:
            return
        profile = self.profiler.step()
        if profile:
            self._link.send(profile=profile)
            self.profiler = None


class _Guard:
    def __init__(self, spec: RankSpec, rank: StartedRank, link: Link, signals: processes.Signals) -> None:
        settings = spec.job.settings
        self._spec = spec
        self._rank = rank
        self._link = link
        self._signals = signals
        self._deadline = Deadline(settings.stop_grace_s)
        self._reporter = _Reporter(spec, rank, link)
        self._steps = StepRecorder(spec, rank, link)
        self._warnings: list[str] = []
        self._late_signals = LateSignals(spec.is_scheduled)
        self._signaller = Signaller(rank.pid, rank.watch, spec.is_scheduled, rank.is_executable, settings.reaction_s)
        rank.project.start(rank.pid)
        self._meter = Meter(rank.pid, host(), rank.own_gpus, rank.others_gpus)

    def run(self, messages: list[_Message]) -> int:
        self._record("placement", Placement(host(), self._rank.own_gpus, self._rank.pid))
        codes = self._watch_rank(messages)
        ended = time.time()
        code = codes[self._rank.pid]
        self._wait_for_late_signals(code)
        codes |= self._wait_for_leftovers(code, ended)
        if code == -signal.SIGTERM and {codes.get(pid) for pid in self._signaller.savers} == {0}:
            code = 0  # A shell has died of our stop, and the program that it ran has saved and ended well.
        self._finish(code, ended)
        return 0

    def _watch_rank(self, messages: list[_Message]) -> dict[int, int]:
        """Return once the rank has ended, with its exit code and those of the children that ended with it."""
        while True:
            codes = processes.reap()
            if self._rank.pid in codes:
                return codes
            for message in messages:
                self._obey(message)
            self._check_exit_timeout()
            phase = self._deadline.phase
            if phase is Phase.OVERDUE:
                self._deadline.note_kill()
                processes.send(self._rank.pid, signal.SIGKILL)
            elif phase is Phase.RUNNING:
                self._reporter.report_if_due()
            if self._signaller.repeat_unheard():
                self._link.send(is_reacting=True)
            self._warn_of_strays()
            self._rank.logs.publish()
            self._steps.record_if_due()
            self._reporter.continue_profile()
            messages = self._wait(self._pause_s())

    def _pause_s(self) -> float:
        if self._reporter.profiler:
            pause_s = self._reporter.profiler.pause()
        else:
            pause_s = min(self._reporter.due_at, self._steps.due_at, self._deadline.at) - time.monotonic()
        if self._deadline.exit_timeout or self._signaller.has_unheard_warnings:
            pause_s = min(pause_s, _POLL_S)
        return pause_s if pause_s > 0 else _SHORTEST_PAUSE_S

    def _wait(self, seconds: float) -> list[_Message]:
        """Sleep for that long or until something happens, and return the supervisor's messages."""
        listened = [] if self._link.is_closed else [self._link.socket.fileno()]
        received = self._rank.logs.times.wait(self._signals, seconds, *listened)
        if system.RANK_HAS_FAILED in received and self._spec.is_scheduled:
            time.sleep(_HELPER_DIES_FIRST_S)
            received |= self._signals.wait(0)[0]
        self._heed(received)
        if system.RANK_HAS_FAILED in received:  # The supervisor hears now, however long Python takes to end the rank.
            self._link.send(outcome=self._outcome())
        messages = self._link.receive()
        if self._link.is_closed:
            self._deadline.expire()
        return messages

    def _heed(self, received: set[int]) -> None:
        if system.ORPHANED in received:
            self._deadline.expire()
        if self._spec.is_scheduled:
            self._late_signals.note(received)
            for signum in received.intersection(system.WARNINGS):
                self._pass_warning_on(signum)
        for signum, reason in _STOP_SIGNALS.items():
            if signum in received and self._deadline.stop is None:
                self._link.send(stop=reason)
                self._begin_stop(reason)

    def _obey(self, message: _Message) -> None:
        if "warning" in message:
            self._pass_warning_on(message["warning"])
            return
        instruction = files.decode(Instruction, message["instruction"])
        if instruction.abort:
            if instruction.kill or self._outcome() is None:
                self._deadline.expire()
            else:
                self._deadline.allow_exit()
            self._meter.find_strays_quickly()
        elif instruction.stop and self._deadline.stop is None:
            self._begin_stop(instruction.stop)
        else:
            self._reporter.answer(instruction)

    def _pass_warning_on(self, signum: int) -> None:
        if self._deadline.stop is None and self._signaller.warn(signum):
            self._link.send(is_reacting=True)

    def _begin_stop(self, reason: Stop) -> None:
        """A program without a handler dies of the signal at once; one with a handler has its grace."""
        self._deadline.begin_grace(reason)
        if self._outcome() is None:
            self._signaller.stop(reason)

    def _check_exit_timeout(self) -> None:
        timeout = self._deadline.exit_timeout
        if timeout is None or self._deadline.phase is Phase.KILLED:
            return
        number = self._spec.number
        if timeout.should_be_mentioned():
            self._rank.logs.say(hints.slow_exit(number, self._outcome()))
        if timeout.has_run_out():
            self._deadline.expire()
            self._warnings.append(
                f"rank {number} was killed before its threads and exit handlers had ended, so a file that they "
                "were writing may be incomplete. Make a thread that never ends a daemon"
            )

    def _wait_for_late_signals(self, code: int) -> None:
        """The scheduler's signal may have reached the rank, and ended it, before it has reached us."""
        if not self._spec.is_scheduled or self._deadline.stop is not None:
            return
        if -code in _STOP_SIGNALS or (code == 0 and self._late_signals.handled(code, self._outcome())):
            time.sleep(SPREAD_S)
        self._heed(self._signals.wait(0)[0])

    def _wait_for_leftovers(self, code: int, ended: float) -> dict[int, int]:
        """Let the processes that the program has left finish their work, and return the exit code of each."""
        self._signaller.close()
        codes: dict[int, int] = {}
        others_are_saving = bool(self._signaller.savers - {self._rank.pid})
        if self._deadline.phase is Phase.KILLED or (code < 0 and not others_are_saving):
            return codes
        grace_s = self._spec.job.settings.stop_grace_s
        timeout = ExitTimeout(idle_s=grace_s if others_are_saving else IDLE_PROCESSES_S, longest_s=grace_s)
        left = descendants.of_the_program()
        if left and code > 0 and self._outcome() is None:
            self._link.send(outcome=Outcome(ended, exit_code=code))  # The rank's peers need not wait for these.
        while left and self._deadline.phase is not Phase.OVERDUE and not timeout.has_run_out():
            for message in self._wait(_POLL_S):
                if "instruction" in message and files.decode(Instruction, message["instruction"]).kill:
                    self._deadline.expire()
            self._rank.logs.publish()
            left = descendants.of_the_program()
            codes |= processes.reap()
        if names := descendants.names(left):
            self._warnings.append(
                f"it left {names} running, which we have ended. If that had work to finish, let the program wait for it"
            )
        return codes

    def _outcome(self) -> Outcome | None:
        """The rank writes its outcome on this host, so the file is safe to open by name."""
        with self._link.using_files():
            return self._spec.folder.outcome(self._spec.number, self._spec.attempt.job_key)

    def _warn_of_strays(self) -> None:
        if strays := self._meter.take_new_strays():
            self._rank.logs.warn(hints.stray_context(self._spec.number, strays))

    def _finish(self, code: int, ended: float) -> None:
        processes.end_descendants()
        self._reporter.pass_checks_on()
        self._steps.finish()
        shutil.rmtree(self._rank.private_folder, ignore_errors=True)
        self._warn_of_strays()
        self._rank.logs.publish(is_last=True)
        with self._link.using_files():
            self._warnings += self._rank.project.finish()
        outcome = self._outcome()
        self._record("exit", self._describe_exit(code, ended, outcome), outcome=outcome)
        self._link.wait_until_closed()

    def _describe_exit(self, code: int, ended: float, outcome: Outcome | None) -> Exit:
        left_gpu_idle = bool(
            self._rank.own_gpus and outcome and not (outcome.used_cuda or self._meter.has_seen_a_process)
        )
        program_ended = outcome.time if outcome else ended
        has_obeyed = self._late_signals.explain_end(code, outcome, program_ended)
        return Exit(
            ended,
            code,
            killed=self._deadline.phase is Phase.KILLED and code == -signal.SIGKILL,
            signalled=has_obeyed or self._signaller.was_signalled(program_ended),
            is_in_doubt=self._late_signals.may_yet_come(code, outcome, program_ended),
            traceback=self._rank.watch.crash_stack() if code < 0 else "",
            last_words=self._rank.logs.last_words() if code else "",
            stray_gpus=self._meter.strays,
            left_gpu_idle=left_gpu_idle,
            warnings=self._warnings,
            used=self._meter.total(left_gpu_idle),
            memory_ran_out=self._meter.memory_ran_out(),
        )

    def _record(self, name: str, record: object, **more: object) -> None:
        with self._link.using_files():
            files.try_write(self._spec.folder.of_rank(self._spec.number, name), record)
        self._link.send(**{name: record}, **more)
