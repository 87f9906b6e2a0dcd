"""Runs as the batch script of a Slurm job: the supervisor, with srun to start the guards."""

import contextlib
import os
import shlex
import socket
import sys
import time
from dataclasses import dataclass, replace
from datetime import datetime

from orchestrate.backends.slurm import scheduler
from orchestrate.guard import guard
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job, State, Stop
from orchestrate.supervisor import supervisor
from orchestrate.supervisor.allocation import Allocation
from orchestrate.util import processes

_EARLY_WARNING_S = 90  # Slurm sends the time-limit warning up to a minute early.


@dataclass(frozen=True)
class BatchRun:
    """submitit pickles this for the batch script, so it is small and holds nothing of the user's."""

    run: str
    number: int
    first_attempt: int

    def __call__(self) -> None:
        run = RunFolder(self.run)
        job = run.job(self.number)
        if job.first_attempt > self.first_attempt:  # Its submitter was killed before noting our id, and it was resumed.
            return
        job = replace(job, first_attempt=self.first_attempt)  # This node may still see an earlier record.
        earlier = [each for each in run.attempts_of(job) if each.number >= self.first_attempt]
        verdict = earlier[-1].verdict() if earlier else None
        if verdict is None or verdict.again:  # Otherwise Slurm has requeued a job that had just ended.
            verdict = supervisor.supervise(run, job, _SlurmAllocation(run, job))
        if verdict.state is State.FAILED and not verdict.again:
            sys.exit(1)


def settle(stop: Stop, fields: dict[str, str], seconds_left: float, warning_s: float) -> Stop:
    """Work out why Slurm has signalled the job, from the fields of `scontrol show job`.

    Preemption, scancel and a requeue all send SIGTERM, and may all show as COMPLETING. Those count as
    a preemption here; whoever follows the job learns from Slurm if it does not come back.
    """
    if fields.get("JobState") == "CANCELLED":
        return Stop.CANCEL
    preempted = fields.get("PreemptTime", "None") != "None"
    warned = stop is Stop.TIMEOUT and seconds_left <= warning_s + _EARLY_WARNING_S
    return Stop.TIMEOUT if fields.get("Reason") == "TimeLimit" or (warned and not preempted) else Stop.PREEMPT


class _SlurmAllocation(Allocation):
    def __init__(self, run: RunFolder, job: Job) -> None:
        import submitit

        self._run, self._job = run, job
        self.job_id = submitit.JobEnvironment().job_id
        self._ours_to_requeue = False

    def start(self, folder: AttemptFolder, listener: socket.socket) -> dict[int, list[int]]:
        settings, size = self._job.settings, self._job.size
        command = processes.engine_command(
            "guard", self._run.path, self._job.number, folder.number, "SLURM_PROCID", guard.SIGNALLED
        )
        if settings.python:
            command = ["bash", "-c", f"exec {settings.python} {shlex.join(command[1:])}"]
        options = [f"--ntasks={size.ranks}", f"--ntasks-per-node={size.tasks_per_node}", "--distribution=block"]
        options += ["--kill-on-bad-exit=1", "--export=ALL", "--input=none"]
        if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # In Slurm 22.05 to 23.02, srun does not inherit it.
            options.append(f"--cpus-per-task={cpus}")
        srun = ["srun", *options, *(settings.srun_args or []), *command]
        return {processes.fork(lambda: processes.become(srun)): list(range(size.ranks))}

    def settle(self, stop: Stop) -> tuple[Stop, bool]:
        fields, left = {}, 0.0
        with contextlib.suppress(scheduler.Unreachable, KeyError, ValueError):
            fields = scheduler.parse_fields(scheduler.ask("scontrol", "show", "job", self.job_id))
            left = datetime.fromisoformat(fields["EndTime"]).timestamp() - time.time()
        stop = settle(stop, fields, left, self._job.settings.signal_delay_s)
        self._ours_to_requeue = fields.get("JobState", "RUNNING") == "RUNNING" or stop is Stop.TIMEOUT
        if stop is not Stop.TIMEOUT:
            return stop, stop is Stop.PREEMPT
        earlier = [each for each in self._run.attempts_of(self._job) if each.number >= self._job.first_attempt]
        timeouts = sum(1 for attempt in earlier if (verdict := attempt.verdict()) and verdict.stop is Stop.TIMEOUT)
        return stop, timeouts < self._job.settings.max_num_timeout

    def requeue(self) -> None:
        for _ in range(10 if self._ours_to_requeue else 0):
            try:
                scheduler.ask("scontrol", "requeue", self.job_id)
            except scheduler.Unreachable as problem:
                print(f"could not requeue: {problem}", file=sys.stderr)
                if "contact" in str(problem) or "does not answer" in str(problem):
                    time.sleep(5)
                    continue
            return
