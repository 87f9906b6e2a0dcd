"""Runs as the batch script of a Slurm job: the supervisor, with srun to start the guards."""

import contextlib
import functools
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from orchestrate.backends import failure_limit
from orchestrate.backends.protocol import WarmStart
from orchestrate.backends.slurm import nodes, scheduler, service_nodes, stops, task
from orchestrate.backends.slurm.packing import room
from orchestrate.job.messages import REMOTE
from orchestrate.job.patches import submitit_hooks
from orchestrate.job.supervisor import supervisor
from orchestrate.job.supervisor.allocation import Allocation, guard_command, may_time_out_again
from orchestrate.runs import files, ledger, status
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job, State, Stop
from orchestrate.util import environment, processes


def main(*arguments: str) -> int:
    """The batch script runs this in the place of `python`. submitit's folder is the last argument."""
    submitit_hooks.process_job(arguments[-1])
    return 0


@dataclass(frozen=True)
class BatchRun:
    """submitit pickles this for the batch script, so it is small and holds nothing of the user's."""

    run: str
    number: int
    first_attempt: int

    def __call__(self) -> None:
        import submitit

        run = RunFolder(self.run)
        id = submitit.JobEnvironment().job_id
        try:
            job = supervisor.job_for_allocation(run, self.number, self.first_attempt, id)
        except ledger.Superseded:
            return
        self.serve(run, job, id)

    def serve(self, run: RunFolder, job: Job, id: str) -> None:
        found = status.of(job, run.attempts_of(job))
        if found.is_running and (host := nodes.lost_in(found.attempts[-1])):
            files.append(found.attempts[-1].notes, nodes.exclude(run, job, host)[1])
        is_warm = room.has_use_for_keepers(job) and WarmStart.of(run, job) is not None
        kind = _WarmAllocation if is_warm else _SlurmAllocation
        with contextlib.closing(kind(run, job, id)) as allocation:
            verdict = supervisor.supervise(run, job, allocation)
        if verdict and verdict.state is State.FAILED and not verdict.again:
            failure_limit.enforce(run, job)
            sys.exit(1)


class _SlurmAllocation(Allocation):
    """For each attempt, srun starts each guard in a new interpreter."""

    def __init__(self, run: RunFolder, job: Job, id: str) -> None:
        self._run = run
        self._job = job
        self.job_id = id

    def start(
        self, folder: AttemptFolder, in_child: Callable[[], None], variables: Mapping[str, str]
    ) -> dict[int, list[int]]:
        arguments = (self._run.path, folder.job, folder.number, "SLURM_PROCID", REMOTE)
        srun = self._start_srun(guard_command(self._job.settings, *arguments), in_child)
        return {srun: list(range(self._job.size.ranks))}

    def start_service(self, job: Job, own_node: int | None, arguments: list[str], in_child: Callable[[], None]) -> int:
        variables = self._gpu_variables()

        def prepare() -> None:
            in_child()
            os.environ.update(variables)

        if own_node is not None:
            return service_nodes.start_guard(job, self._nodes[job.size.nodes + own_node], arguments, prepare)
        if job.settings.srun_args:  # They may name the container in which the job's programs are.
            return service_nodes.start_guard(job, self._nodes[0], arguments, prepare, is_beside_ranks=True)
        return super().start_service(job, own_node, arguments, prepare)

    def signals_every_process(self) -> bool:
        return scheduler.signals_every_process()

    @functools.cached_property
    def _nodes(self) -> list[str]:
        return service_nodes.of_allocation()

    def close(self) -> None:
        """Called after the last attempt."""

    def _start_srun(self, command: list[str], in_child: Callable[[], None], stdin: int | None = None) -> int:
        size = self._job.size
        options = [f"--ntasks={size.ranks}", "--distribution=block"]
        if size.service_nodes:
            options += [f"--nodes={size.nodes}", f"--nodelist={','.join(self._nodes[: size.nodes])}"]
        if "SLURM_NTASKS_PER_GPU" not in os.environ:  # srun inherits that, and refuses the two together.
            options.append(f"--ntasks-per-node={size.tasks_per_node}")
        options += ["--kill-on-bad-exit=1", "--export=ALL", "--input=none" if stdin is None else "--input=all"]
        options.append("--wait=0")  # A site's WaitTime would end the ranks that outlive the first.
        if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # In Slurm 22.05 to 23.02, srun does not inherit it.
            options.append(f"--cpus-per-task={cpus}")

        variables = self._gpu_variables()

        def become_srun() -> None:
            in_child()
            os.environ.update(variables)
            if stdin is not None:
                os.dup2(stdin, 0)
            processes.become(["srun", *options, *(self._job.settings.srun_args or []), *command])

        return processes.fork(become_srun)

    def _gpu_variables(self) -> dict[str, str]:
        """With `--gpu-bind=none`, Slurm 22.05 tells a task nothing of its GPUs. The controller still knows them."""
        binding = [os.environ.get("SLURM_GPU_BIND", ""), *(self._job.settings.srun_args or [])]
        if not (self._job.size.most_gpus and any(re.search(r"\bnone$", word) for word in binding)):
            return {}
        return {environment.NODE_GPUS: json.dumps(scheduler.gpus_by_node(self.job_id))}

    def warning_delay_s(self) -> float:
        return stops.warning_delay_s(*stops.describe(self.job_id), scheduler.warning_s(self._job))

    def is_being_ended(self) -> bool:
        return stops.is_ending(self.job_id)

    def classify_stop(self, stop: Stop, has_saved: bool) -> tuple[Stop, bool]:
        stop = stops.true_reason(stop, *stops.describe(self.job_id), scheduler.warning_s(self._job))
        if stop is Stop.TIMEOUT:
            return stop, may_time_out_again(self._run, self._job)
        return stop, stop is Stop.PREEMPT

    def exclude(self, host: str) -> tuple[bool, str]:
        """If another node has restarted unnoticed, Slurm believes that our step still runs, and grants no other."""
        is_excluded, note = nodes.exclude(self._run, self._job, host)
        may_be_stuck = self._job.size.all_nodes > 1 and stops.describe(self.job_id)[0].get("Requeue") == "1"
        return is_excluded or may_be_stuck, note

    def requeue(self) -> None:
        stops.requeue(self.job_id)
        nodes.update_pending(self._run, [self._job.with_handle(self.job_id)])


class _WarmAllocation(_SlurmAllocation):
    """One srun serves all attempts. Its tasks are keepers, and it passes our orders on to their input."""

    _orders: int | None = None

    def start(
        self, folder: AttemptFolder, in_child: Callable[[], None], variables: Mapping[str, str]
    ) -> dict[int, list[int]]:
        order = f"{folder.number} {variables[environment.SUPERVISOR]}\n".encode()
        if not self._send(order):
            self._start_keepers(in_child)
            self._send(order)
        assert self.keeper_pid
        return {self.keeper_pid: list(range(self._job.size.ranks))}

    def close(self) -> None:
        """The keepers end with their input. If we did not wait for that, Slurm would record their step as cancelled."""
        if self._orders is not None and self.keeper_pid:
            os.close(self._orders)
            processes.wait_for(self.keeper_pid)

    def _send(self, order: bytes) -> bool:
        """Return False if srun has yet to be started, or has ended with a guard that was lost."""
        if self._orders is None:
            return False
        try:
            os.write(self._orders, order)
        except BrokenPipeError:
            return False
        return True

    def _start_keepers(self, in_child: Callable[[], None]) -> None:
        size = self._job.size
        mode = task.ALONE if self._job.settings.srun_args else task.SHARED
        arguments = (self._run.path, self._job.number, size.tasks_per_node, size.gpus_per_node, mode)
        if self._orders is not None:
            os.close(self._orders)
        reader, self._orders = os.pipe()
        self.keeper_pid = self._start_srun(processes.engine_command("keeper", *arguments), in_child, reader)
        os.close(reader)
