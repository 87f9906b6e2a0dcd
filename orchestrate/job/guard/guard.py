"""The guard starts its rank, outlives it, and clears up after it."""

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import socket
import sys
import time
from typing import Any

from orchestrate.job.guard import family, patience, rank_environment, triton_cache
from orchestrate.job.guard.late_signals import LateSignals
from orchestrate.job.guard.meter import Meter
from orchestrate.job.guard.patience import Patience
from orchestrate.job.guard.profiler import Profiler
from orchestrate.job.guard.progress import Progress
from orchestrate.job.guard.project.server import ProjectWatch
from orchestrate.job.guard.rank_logs import RankLogs
from orchestrate.job.guard.rank_watch import RankWatch
from orchestrate.job.guard.signalling import SPREAD_S, WARNINGS, Signaller
from orchestrate.job.messages import Instruction, Link
from orchestrate.job.patches import torch_hooks
from orchestrate.job.rank import start
from orchestrate.job.rank.recorder import Recorder
from orchestrate.runs import files, hints
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Attempt, Exit, Job, Outcome, Placement, Stop
from orchestrate.util import environment, gpus, processes, system
from orchestrate.util.errors import Refused

ORPHANED = signal.SIGHUP  # A local guard gets this when its supervisor dies.
REMOTE = "remote"  # This option says that a scheduler has started the guard, and may signal every process of its task.
_STOP_SIGNALS = {signal.SIGTERM: Stop.TERMINATE, signal.SIGINT: Stop.INTERRUPT}
_HELPER_DIES_FIRST_S = 0.05  # A scheduler's signal may end a program's helper this long before it reaches us.
_LOOK_S = 0.25
_CONNECT_S, _CONNECT_BY_NAME_S = 120, 20
_NO_GPUS_NAMED = (
    "the job has asked for {} GPU(s) on each node, but the scheduler has not said which (Flags=no_gpu_env in Slurm's "
    "gres.conf does that), and the node shows another number. Export CUDA_VISIBLE_DEVICES in hydra.launcher.setup, or "
    "ask the administrator. To run on the CPU, set hydra.launcher.gpus_per_node=0."
)


def main(run_path: str, job_number: str, attempt_number: str, rank_number: str, *options: str) -> int:
    """`rank_number` may be the name of the variable in which a scheduler gives it."""
    signals = processes.Signals(ORPHANED, system.RANK_HAS_FAILED, *_STOP_SIGNALS, *WARNINGS)
    number = int(os.environ.get(rank_number, rank_number))
    host, port, token = os.environ.pop(environment.SUPERVISOR).split()
    try:
        connection, address = _connect(host, int(port), REMOTE in options)
    except OSError as error:
        fix = "If the nodes reach each other by another name or interface, set hydra.launcher.master_addr"
        print(f"rank {number} cannot reach its supervisor at {host}:{port} ({error}). {fix}", file=sys.stderr)
        return 1
    link = Link(connection)
    link.send(token=token, rank=number, host=_host())
    messages: list[dict[str, Any]] = []
    while not (messages or link.is_closed):
        messages = link.receive(wait=True)
    if not messages:
        return 1
    job, attempt = files.decode(Job, messages[0]["job"]), files.decode(Attempt, messages[0]["attempt"])
    guard = _Guard(RunFolder(run_path), job, int(attempt_number), number, link, REMOTE in options)
    guard.start_rank(dataclasses.replace(attempt, address=address))
    return guard.run(signals, messages)


def _connect(host: str, port: int, is_scheduled: bool) -> tuple[socket.socket, str]:
    """Return the connection, and the address that has served. At some sites the first node's name does not."""
    # srun runs beside the supervisor, and this is the address at which the task has reached srun.
    if is_scheduled and (fallback := os.environ.get("SLURM_LAUNCH_NODE_IPADDR")):
        with contextlib.suppress(OSError):
            return socket.create_connection((host, port), _CONNECT_BY_NAME_S), host
        host = fallback
    return socket.create_connection((host, port), _CONNECT_S), host


def _host() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


class _Guard:
    def __init__(self, run: RunFolder, job: Job, attempt: int, number: int, link: Link, is_scheduled: bool) -> None:
        self._run, self._job, self._folder, self._number = run, job, run.attempt(job.number, attempt), number
        self._link, self._is_scheduled = link, is_scheduled
        self._stop: Stop | None = None
        self._killed = False
        self._kill_at = float("inf")
        self._patience: Patience | None = None  # The attempt has failed, and Python is ending this rank.
        self._warnings: list[str] = []
        self._looked = 0
        self._profiler: Profiler | None = None
        self._has_named_strays = False
        system.adopt_orphans()

    def start_rank(self, attempt: Attempt) -> None:
        env, self._job_key = self._environment(attempt), attempt.job_key
        own = self._own_gpus = gpus.parse_visible(env[environment.OWN_GPUS])
        others = [id for id in gpus.named({**os.environ, **env}) or [] if id not in own]
        self._logs = RankLogs(self._run, self._job, self._folder, self._number, self._link, self._is_scheduled)
        with self._link.using_files():
            is_executable = self._is_executable()
            self._project = ProjectWatch(self._run, self._job, self._folder, self._number)
        env |= self._project.variables
        ours, theirs = (end.detach() for end in socket.socketpair())
        dumps, dumps_in = os.pipe()
        os.set_blocking(dumps_in, False)
        descriptors = start.Descriptors(self._logs.out, self._logs.err, theirs, dumps_in)

        def become_rank() -> int:
            if (asked := self._job.size.gpus_per_node) and not own and gpus.named(self._job.env) is None:
                error = RuntimeError(_NO_GPUS_NAMED.format(asked))
                Recorder(self._folder, self._number, os.getppid()).note(error=error)
                return 1
            return start.main(self._run, self._job, self._folder, self._number, env, descriptors, self._is_scheduled)

        torch_hooks.limit_blas_before_fork({**os.environ, **env})
        self._pid = processes.fork(become_rank)
        os.close(theirs)
        self._watch = RankWatch(self._pid, ours, dumps)
        self._progress = Progress(self._watch, self._link, self._logs.sizes, self._job.settings.progress_interval_s)
        self._signaller = Signaller(
            self._pid, self._watch, self._is_scheduled, is_executable, self._job.settings.reaction_s
        )
        self._late_signals = LateSignals(self._is_scheduled)
        self._project.start(self._pid)
        self._meter = Meter(self._pid, _host(), own, others)
        self._record("placement", Placement(_host(), own, self._pid))

    def _is_executable(self) -> bool:
        with contextlib.suppress(Refused, OSError):  # The rank will meet the same error, and report it.
            return self._run.launch(self._job.launch).program().runner == "exec"
        return False

    def _environment(self, attempt: Attempt) -> dict[str, str]:
        ids, asked = gpus.named(os.environ), self._job.size.gpus_per_node
        if ids is None and asked and len(shown := gpus.available()) == asked:
            ids = [gpu.id for gpu in shown]  # A cgroup hides all other GPUs, or the job has the whole node.
        if ids is None:
            ids = json.loads(os.environ.get(environment.NODE_GPUS, "{}")).get(_host())
        if ids is not None:
            gpus.show_only(os.environ, ids)
        bound_to = system.bound_cores() if self._is_scheduled else None
        env = rank_environment.for_rank(os.environ, self._job, attempt, self._number, bound_to)
        env["TORCHELASTIC_RESTART_COUNT"] = str(self._folder.number - self._job.first_attempt)
        env[environment.JOB_ID], env[environment.JOB_KEY] = attempt.id, attempt.job_key
        env[environment.ATTEMPT] = str(self._folder.number)
        if self._job.parent:
            env[environment.PARENT] = self._job.parent
        env[environment.JOB_DIR] = os.path.normpath(self._run.path / attempt.dir)
        env[environment.METRICS] = str(self._run.metrics(self._job.number))
        env["SUBMITIT_FOLDER"] = str(self._run.path / self._job.settings.submitit_folder)
        env[environment.SOCKETS] = self._sockets = processes.private_folder()
        if self._is_scheduled:
            env |= triton_cache.variables({**os.environ, **env}, self._sockets)
        return env if self._job.settings.rank_variables else environment.without_ranks(env)

    def run(self, signals: processes.Signals, messages: list[dict[str, Any]]) -> int:
        interval = self._job.settings.progress_interval_s
        next_pulse = time.monotonic() + interval
        while self._pid not in (codes := processes.reap()):
            for message in messages:
                self._obey(message)
            self._check_patience()
            if time.monotonic() >= self._kill_at and not self._killed:
                self._killed = True
                processes.send(self._pid, signal.SIGKILL)
            elif time.monotonic() >= next_pulse and self._kill_at == float("inf"):
                next_pulse = time.monotonic() + interval
                self._link.send(pulse=self._progress.pulse())
            if self._signaller.repeat_unheard():
                self._link.send(is_reacting=True)
            self._name_strays()
            self._logs.publish()
            pause = min(next_pulse, self._kill_at) - time.monotonic()
            if self._profiler and (profile := self._profiler.step()):
                self._link.send(profile=profile)
                self._profiler = None
            elif self._profiler:
                pause = self._profiler.pause()
            if self._patience or self._signaller.has_unheard_warnings:
                pause = min(pause, _LOOK_S)
            messages = self._wait(signals, pause if pause > 0 else 0.05)
        ended, code = time.time(), codes[self._pid]
        if self._is_scheduled and self._stop is None:  # The scheduler's signal may have reached the rank before us.
            if -code in _STOP_SIGNALS or (code == 0 and self._late_signals.handled(code, self._outcome())):
                time.sleep(SPREAD_S)
            self._heed(signals.wait(0)[0])
        codes |= self._wait_for_leftovers(signals, code, ended)
        if code == -signal.SIGTERM and {codes.get(pid) for pid in self._signaller.savers} == {0}:
            code = 0  # A shell has died of our stop, and the program that it ran has saved and ended well.
        return self._finish(code, ended)

    def _wait(self, signals: processes.Signals, seconds: float) -> list[dict[str, Any]]:
        """Sleep for that long or until something happens, and return the supervisor's messages."""
        listened = [] if self._link.is_closed else [self._link.socket.fileno()]
        received = self._logs.times.wait(signals, seconds, *listened)
        if system.RANK_HAS_FAILED in received and self._is_scheduled:
            time.sleep(_HELPER_DIES_FIRST_S)
            received |= signals.wait(0)[0]
        self._heed(received)
        if system.RANK_HAS_FAILED in received:  # Its peers are told now, however long Python takes to end it.
            self._link.send(outcome=self._outcome())
        messages = self._link.receive()
        if self._link.is_closed:
            self._kill_at = 0
        return messages

    def _check_patience(self) -> None:
        if self._patience is None or self._killed:
            return
        if self._patience.is_worth_a_word():
            self._logs.warn(f"the job has failed. Rank {self._number} is still ending its threads and handlers")
        if self._patience.has_run_out():
            self._kill_at = 0
            self._warnings.append(
                f"rank {self._number} was killed before its threads and exit handlers had ended, so a file that they "
                "were writing may be incomplete. Make a thread that never ends a daemon"
            )

    def _wait_for_leftovers(self, signals: processes.Signals, code: int, ended: float) -> dict[int, int]:
        """Let the processes that the program has left finish their work, and return the exit code of each."""
        self._signaller.close()
        codes: dict[int, int] = {}
        others_are_saving = bool(self._signaller.savers - {self._pid})
        if self._killed or (code < 0 and not others_are_saving):
            return codes
        grace_s = self._job.settings.stop_grace_s
        waiting = Patience(grace_s if others_are_saving else patience.FOR_PROCESSES_S, grace_s)
        if (left := family.of_the_program()) and code > 0 and self._outcome() is None:
            self._link.send(outcome=Outcome(ended, exit_code=code))  # Its peers need not wait for these.
        while left and time.monotonic() < self._kill_at and not waiting.has_run_out():
            for message in self._wait(signals, _LOOK_S):
                if "instruction" in message and files.decode(Instruction, message["instruction"]).kill:
                    self._kill_at = 0
            self._logs.publish()
            left = family.of_the_program()
            codes |= processes.reap()
        if names := family.names(left):
            self._warnings.append(
                f"it left {names} running, which we have ended. If that had work to finish, let the program wait for it"
            )
        return codes

    def _heed(self, received: set[int]) -> None:
        if ORPHANED in received:
            self._kill_at = 0
        if self._is_scheduled:
            self._late_signals.note(received)
            for signum in received.intersection(WARNINGS):
                self._warn(signum)
        for signum, reason in _STOP_SIGNALS.items():
            if signum in received and self._stop is None:
                self._link.send(stop=reason)
                self._begin_stop(reason)

    def _obey(self, message: dict[str, Any]) -> None:
        if "warning" in message:
            self._warn(message["warning"])
            return
        instruction = files.decode(Instruction, message["instruction"])
        if instruction.abort:
            if instruction.kill or self._outcome() is None:
                self._kill_at = 0
            elif self._patience is None:
                self._patience = Patience(patience.FOR_THREADS_S, self._job.settings.stop_grace_s)
            self._meter.look_for_strays()
        elif instruction.stop and self._stop is None:
            self._begin_stop(instruction.stop)
        elif instruction.request > self._looked and instruction.profile_s:
            self._looked = instruction.request
            self._profiler = Profiler(self._watch, self._own_gpus, instruction.request, instruction.profile_s)
        elif instruction.request > self._looked:
            self._looked = instruction.request
            # No client answers this from its cache. If it blocks, the supervisor knows not to blame a rank.
            with self._link.using_files(), contextlib.suppress(OSError):
                os.statvfs(self._folder.path)
            self._link.send(sample=self._watch.sample(instruction.request, self._progress.is_computing))

    def _warn(self, signum: int) -> None:
        if self._stop is None and self._signaller.warn(signum):
            self._link.send(is_reacting=True)

    def _begin_stop(self, reason: Stop) -> None:
        """A program without a handler dies of the signal at once; one with a handler has its grace."""
        self._stop = reason
        self._kill_at = min(self._kill_at, time.monotonic() + self._job.settings.stop_grace_s)
        if self._outcome() is None:
            self._signaller.stop(reason)

    def _outcome(self) -> Outcome | None:
        """The rank writes it on this host, so it is safe to look for by name."""
        with self._link.using_files():
            return self._folder.outcome(self._number, self._job_key)

    def _name_strays(self) -> None:
        if self._meter.strays and not self._has_named_strays:
            self._has_named_strays = True
            self._logs.warn(hints.stray_context(self._number, self._meter.strays))

    def _finish(self, code: int, ended: float) -> int:
        processes.end_descendants()
        shutil.rmtree(self._sockets, ignore_errors=True)
        self._name_strays()
        self._logs.publish(is_last=True)
        with self._link.using_files():
            self._warnings += self._project.finish()
        outcome = self._outcome()
        is_unopened = bool(self._own_gpus and outcome and not (outcome.used_cuda or self._meter.has_seen_a_process))
        program_ended = outcome.time if outcome else ended
        has_obeyed = self._late_signals.explain_end(code, outcome, program_ended)
        record = Exit(
            ended,
            code,
            killed=self._killed and code == -signal.SIGKILL,
            signalled=has_obeyed or self._signaller.was_signalled(program_ended),
            is_in_doubt=self._late_signals.may_yet_come(code, outcome, program_ended),
            traceback=self._watch.crash_stack() if code < 0 else "",
            last_words=self._logs.last_words() if code else "",
            stray_gpus=self._meter.strays,
            left_gpu_idle=is_unopened,
            warnings=self._warnings,
            used=self._meter.total(is_unopened),
            memory_ran_out=self._meter.memory_ran_out(),
        )
        self._record("exit", record, outcome=outcome)
        while not self._link.is_closed:  # To close with a message unread would reset the link, and lose ours.
            self._link.receive(wait=True)
        return 0

    def _record(self, name: str, record: object, **more: object) -> None:
        with self._link.using_files():
            files.try_write(self._folder.of_rank(self._number, name), record)
        self._link.send(**{name: record}, **more)
