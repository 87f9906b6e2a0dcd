"""The guard: one small process for each task. It starts the rank, outlives it, and clears up after it."""

import contextlib
import os
import shutil
import signal
import socket
import time

from orchestrate.guard import rank_environment
from orchestrate.guard.rank_watch import RankWatch
from orchestrate.rank import probe, rank
from orchestrate.runs import files, hints, metrics
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Exit, Instruction, Job, Outcome, Placement, Stop
from orchestrate.util import environment, gpus, processes, system

ORPHANED = signal.SIGHUP  # A local guard gets this when its supervisor dies.
SIGNALLED = "signalled"  # This option says that a scheduler may signal every process of the task.
_STOP_SIGNALS = {signal.SIGTERM: Stop.TERMINATE, signal.SIGUSR2: Stop.TIMEOUT, signal.SIGINT: Stop.INTERRUPT}
_POLL_S = 0.5
_CLEAN_UP_S = 1.2  # A rank that has raised gets this long for its atexit handlers.
_SIGNAL_SPREAD_S = 0.3  # Slurm signals a task's processes one after another.
_STRAY_CHECK_S = 15


def main(run_path: str, job: str, attempt: str, rank_number: str, *options: str) -> int:
    """`rank_number` may be the name of the variable in which a scheduler gives it."""
    run, number = RunFolder(run_path), int(os.environ.get(rank_number, rank_number))
    return _Guard(run, run.job(int(job)), run.attempt(int(job), int(attempt)), number, SIGNALLED in options).run()


class _Guard:
    def __init__(self, run: RunFolder, job: Job, folder: AttemptFolder, number: int, is_signalled: bool) -> None:
        self._run, self._job, self._folder, self._number = run, job, folder, number
        self._scheduler_signals = is_signalled
        self._signals = processes.Signals(ORPHANED, *_STOP_SIGNALS)
        self._stop: Stop | None = None
        self._signalled = self._killed = False
        self._kill_at = float("inf")
        self._looked = 0
        self._strays: list[str] = []
        system.adopt_orphans()

        attempt = folder.read()
        assert attempt, f"{folder.record} is not there: does this node see the run folder?"
        env = rank_environment.for_rank(os.environ, job, attempt, number)
        env["TORCHELASTIC_RESTART_COUNT"] = str(folder.number - job.first_attempt)
        env[environment.JOB_DIR] = os.path.normpath(run.path / attempt.dir)
        env[environment.METRICS] = str(run.metrics(job.number))
        env["SUBMITIT_FOLDER"] = str(run.path / job.settings.submitit_folder)
        env[environment.SOCKETS] = self._sockets = system.private_folder()
        own = gpus.parse_visible(env[environment.OWN_GPUS])
        self._others_gpus = [id for id in gpus.parse_visible(env.get(environment.VISIBLE, "")) if id not in own]

        # Without cgroups Slurm signals every process of a task, else only us. This one shows which.
        self._canary = None
        if self._scheduler_signals:
            self._canary = processes.fork(lambda: os.execvp("sleep", ["sleep", "infinity"]))
        ours, theirs = (end.detach() for end in socket.socketpair())
        dumps, dumps_in = os.pipe()
        os.set_blocking(dumps_in, False)
        self._pid = processes.fork(lambda: rank.main(run, job, folder, number, env, (theirs, dumps_in), is_signalled))
        os.close(theirs)
        outputs = [folder.log(number, "out"), folder.log(number, "err")]
        self._watch = RankWatch(self._pid, ours, dumps, [*outputs, metrics.file_of(run.metrics(job.number), number)])
        self._write("placement", Placement(socket.gethostname(), own, self._pid))

    def run(self) -> int:
        pulses, interval = 0, self._job.settings.pulse_interval_s
        next_pulse, next_stray_check = time.monotonic() + interval, time.monotonic() + _STRAY_CHECK_S / 3
        while (code := processes.reap().get(self._pid)) is None:
            self._obey(files.read(Instruction, self._folder.instruction) or Instruction())
            if time.monotonic() >= self._kill_at and not self._killed:
                self._killed = True
                processes.send(self._pid, signal.SIGKILL)
            elif time.monotonic() >= next_pulse and self._kill_at == float("inf"):
                next_pulse = time.monotonic() + interval
                if self._watch.progressed():
                    pulses += 1
                    with contextlib.suppress(OSError):
                        files.write_bytes(self._folder.of_rank(self._number, "pulse"), b"%d" % pulses)
            if time.monotonic() >= next_stray_check:
                next_stray_check = time.monotonic() + _STRAY_CHECK_S
                self._check_strays()
            pause = min(_POLL_S, next_pulse - time.monotonic(), self._kill_at - time.monotonic())
            self._heed(self._signals.wait(pause if pause > 0 else 0.05)[0])
        return self._finish(code)

    def _heed(self, received: set[int]) -> None:
        if ORPHANED in received:
            self._kill_at = 0
        for signum, reason in _STOP_SIGNALS.items():
            if signum in received and self._stop is None:
                self._write("stop", Instruction(stop=reason))
                self._begin_stop(reason)

    def _obey(self, instruction: Instruction) -> None:
        if instruction.abort:
            outcome = files.read(Outcome, self._folder.of_rank(self._number, "outcome"))
            self._kill_at = min(self._kill_at, time.monotonic() + (_CLEAN_UP_S if outcome else 0))
            self._check_strays()
        elif instruction.stop and self._stop is None:
            self._begin_stop(instruction.stop)
        elif instruction.look > self._looked:
            self._looked = instruction.look
            self._write("sample", self._watch.sample(instruction.look))

    def _begin_stop(self, reason: Stop) -> None:
        """A program without a handler dies of the signal at once; one with a handler has its grace."""
        self._stop = reason
        self._kill_at = min(self._kill_at, time.monotonic() + self._job.settings.stop_grace_s)
        self._signalled = not self._folder.of_rank(self._number, "outcome").exists()
        if self._canary:
            time.sleep(_SIGNAL_SPREAD_S)
            if system.has_pending_signal(self._canary):
                return
        if not self._signalled:
            return
        natural = {Stop.INTERRUPT: signal.SIGINT, Stop.TIMEOUT: signal.SIGUSR2}.get(reason)
        handled = (self._watch.ask(probe.QUICK) or {}).get("handles", []) if natural else []
        processes.send(self._pid, natural if natural and natural in handled else signal.SIGTERM)
        processes.send(self._pid, signal.SIGCONT)

    def _check_strays(self) -> None:
        if self._others_gpus and not self._strays:
            self._strays = [gpu.id for gpu in gpus.describe(self._others_gpus) if self._pid in gpu.pids]
            if self._strays:
                warning = hints.stray_context(self._number, self._strays)
                files.append(self._folder.log(self._number, "err"), f"warning: {warning}")

    def _finish(self, code: int) -> int:
        ended = time.time()
        if self._scheduler_signals and -code in _STOP_SIGNALS and self._stop is None:
            time.sleep(_SIGNAL_SPREAD_S)
        if self._scheduler_signals and self._stop is None:
            self._heed(self._signals.wait(0)[0])
        processes.end_descendants()
        shutil.rmtree(self._sockets, ignore_errors=True)
        record = Exit(
            ended,
            code,
            killed=self._killed and code == -signal.SIGKILL,
            signalled=self._signalled,
            traceback=self._watch.crash_stack() if code < 0 else "",
            last_words=files.tail(self._folder.log(self._number, "err")) if code else "",
            stray_gpus=self._strays,
        )
        return 0 if self._write("exit", record) else 1

    def _write(self, name: str, record: object) -> bool:
        return files.try_write(self._folder.of_rank(self._number, name), record)
