"""Runs as each Slurm task of a warm job, and makes one on each node its keeper.

Slurm starts one task for each rank, as it does for cold ranks. A node's other tasks hand what Slurm has given them to
its first task, and end. So each rank has the variables and the cores of a real task, and all share one import.
"""

import os
import signal

from orchestrate.util import gpus, system

SHARED = "shared"
ALONE = "alone"
_NICENESS = 10


def main(run: str, job: str, tasks_on_node: str, gpus_on_node: str, mode: str) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, system.WARNINGS)  # One would end us while we import.
    # Where Slurm has bound each task to its own GPU or memory, a process forked from another task could not reach it.
    is_bound = len(gpus.named(os.environ) or []) < int(gpus_on_node) or "SLURM_MEM_BIND" in os.environ
    is_shared = mode == SHARED and not is_bound
    if is_shared and os.environ["SLURM_LOCALID"] != "0":
        os.nice(_NICENESS)  # No one waits for this task until the keeper has made its imports.
        from orchestrate.backends.slurm import handover

        handover.give()
        return 0
    from orchestrate.backends.slurm import keeper

    return keeper.main(run, job, other_tasks=int(tasks_on_node) - 1 if is_shared else 0)
