"""Runs in the supervisor of a Slurm job: starts a service's guard through srun, as on a node of its own."""

import os
from collections.abc import Callable

from orchestrate.backends.slurm import scheduler
from orchestrate.job.messages import OWN_NODE
from orchestrate.job.supervisor.allocation import guard_command
from orchestrate.runs.records import Job
from orchestrate.util import processes

# srun would take these for options. With `--mem=0`, a step may use all the job's memory on its node.
_OF_THE_RANKS = (
    "SLURM_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_MEM_PER_CPU",
    "SLURM_MEM_PER_GPU",
)


def of_allocation() -> list[str]:
    """Return its nodes, with this one first. The ranks have the first ones, and the services the rest."""
    names = scheduler.ask("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    return sorted(names, key=lambda name: name != os.environ.get("SLURMD_NODENAME"))


def start_guard(
    job: Job, node: str, arguments: list[str], in_child: Callable[[], None], is_beside_ranks: bool = False
) -> int:
    """Each copy has an srun of its own, so the end of that shows which one was lost."""
    options = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--nodelist={node}"]
    options += ["--export=ALL", "--input=none", "--cpu-bind=none", "--mem=0"]
    if is_beside_ranks:
        options.append("--overlap")
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # The one task has the cores of as many ranks as a node has.
        options.append(f"--cpus-per-task={int(cpus) * job.size.tasks_per_node}")
    command = guard_command(job.settings, *arguments, OWN_NODE, role="service")

    def become_srun() -> None:
        in_child()
        for name in _OF_THE_RANKS:
            os.environ.pop(name, None)
        processes.become(["srun", *options, *(job.settings.srun_args or []), *command])

    return processes.fork(become_srun)
