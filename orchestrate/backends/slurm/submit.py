"""Turns jobs into submitit's Slurm parameters, has Slurm check them, and submits them as arrays."""

import contextlib
import json
import math
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from orchestrate.backends.slurm import scheduler
from orchestrate.backends.slurm.batch import BatchRun
from orchestrate.hooks import submitit_hooks
from orchestrate.runs import files, links
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job
from orchestrate.util import processes, system
from orchestrate.util.errors import Refused

_AS_THEY_ARE = ["partition", "qos", "comment", "constraint", "exclude", "gres", "account", "cpus_per_task"]
_AS_THEY_ARE += ["mem_per_gpu", "mem_per_cpu", "stderr_to_stdout", "array_parallelism"]
# A failing line ends the job. A failure inside a file that a line sources is that file's own affair.
_STRICT = """trap '(( ${#BASH_SOURCE[@]} > 1 )) || { echo "a setup line failed: $BASH_COMMAND" >&2; exit 1; }' ERR"""
_KEYS_BY_COMPLAINT = {
    "partition": "partition",
    "account": "account",
    "qos": "qos",
    "time limit": "timeout_min",
    "feature": "constraint",
    "memory": "mem_gb",
    "gres|generic resource": "gpus_per_node or .gres",
    "node count": "nodes",
    "node configuration|processors|cpu": "nodes, .tasks_per_node, .gpus_per_node, .cpus_per_task or .mem_gb",
}


def parameters(job: Job) -> dict[str, Any]:
    settings, size = job.settings, job.size
    minutes = math.ceil(settings.timeout_min or 60)
    extra = {"requeue": True, "cpus-per-gpu": settings.cpus_per_gpu}
    extra |= {key.replace("_", "-"): value for key, value in settings.additional_parameters.items()}
    if extra.get("no-requeue"):
        del extra["requeue"]
    found = {key: getattr(settings, key) for key in _AS_THEY_ARE} | {
        "job_name": settings.name,
        "time": minutes,
        "nodes": size.nodes,
        "ntasks_per_node": size.tasks_per_node,
        # Per node, never per task: with cgroups that would keep NCCL from reaching the peers' GPUs.
        "gpus_per_node": None if "gpu" in (settings.gres or "") else size.gpus_per_node or None,
        "mem": None if settings.mem_gb is None else f"{settings.mem_gb}GB",
        "signal_delay_s": min(settings.signal_delay_s, minutes * 30),  # A longer one would fire at once.
        "setup": [_STRICT, *settings.setup, "trap - ERR"] if settings.setup else None,
        "use_srun": False,  # The supervisor calls srun.
        "additional_parameters": {k: v for k, v in extra.items() if v is not None and v is not False},
    }
    found = {key: value for key, value in found.items() if value is not None}
    for key, value in (found | extra).items():
        if re.search(r"[\x00-\x1f\\]", f"{key}{value if isinstance(value, str) else ''}"):
            name = "name" if key == "job_name" else key
            raise Refused(f"hydra.launcher: {name!r} holds a line break or a backslash, which sbatch cannot take.")
    if any(not re.fullmatch(r"[\w-]+", key) for key in extra):
        raise Refused("a key of hydra.launcher.additional_parameters must be an sbatch option, such as mail-type.")
    return found


def scripts(run: RunFolder, jobs: list[Job]) -> list[tuple[list[Job], str]]:
    """Return the batch script for each set of jobs that ask for the same."""
    if re.search(r"[%\\\x00-\x1f]", str(run.path)):
        raise Refused(
            f"Slurm cannot write to a path with %, a backslash or a line break in it: {str(run.path)!r}. "
            "Choose another --name or hydra.sweep.dir."
        )
    return [(group, _Executor(run, group[0], system.PACKAGE).script()) for group in _by_resources(jobs)]


def check(run: RunFolder, jobs: list[Job]) -> None:
    """Slurm accepts some requests that can never run. `--test-only` refuses them."""
    scheduler.require()
    for group, script in scripts(run, jobs):
        try:
            scheduler.ask("sbatch", "--test-only", stdin=script, timeout=90)
        except scheduler.Unreachable as problem:
            if not _can_run_later(group[0], str(problem)):
                raise _refusal(str(problem)) from None


def _can_run_later(job: Job, complaint: str) -> bool:
    """`--test-only` has the same words for a request that no node fits, and for one whose nodes are out just now."""
    if "node configuration is not available" not in complaint:
        return "Required node not available" in complaint
    size = job.size
    cpus = size.tasks_per_node * (size.cores_per_task or 1)
    nodes = scheduler.nodes(job.settings.partition or os.environ.get("SBATCH_PARTITION"))
    fitting = [node for node in nodes if node.cpus >= cpus and node.gpus >= size.gpus_per_node]
    return len(fitting) >= size.nodes and not all(node.in_service for node in fitting)


def submit(run: RunFolder, jobs: list[Job], package: Path) -> list[Job]:
    """All or nothing. The records come first, so that a job is never lost track of."""
    me = system.ProcessId.own()
    run.write_jobs([replace(job, owner=me) for job in jobs])
    links.make(run, jobs)
    limit = scheduler.max_array_size() if len(jobs) > 1 else 1
    arrays = [group[i : i + limit] for group in _by_resources(jobs) for i in range(0, len(group), limit)]
    # Slurm throttles each array by itself. So arrays share the allowance, in lanes, and queue in their lane.
    allowance = jobs[0].settings.array_parallelism
    lanes = min(allowance, len(arrays))
    submitted: list[Job] = []
    array_ids: list[str] = []
    try:
        for index, array in enumerate(arrays):
            executor = _Executor(run, array[0], package)
            if len(jobs) > allowance:
                executor.throttle(allowance // lanes, after=array_ids[index - lanes] if index >= lanes else None)
            with _outside_allocation():
                handles = executor.submit_array([BatchRun(str(run.path), j.number, j.first_attempt) for j in array])
            array_ids.append(handles[0].job_id.partition("_")[0])
            for job, handle in zip(array, handles, strict=True):
                submitted.append(replace(job, slurm_id=handle.job_id))
                files.write(run.job_record(job.number), submitted[-1])
    except BaseException as error:
        scheduler.cancel(array_ids)
        if isinstance(error, FailedJobError):
            raise _refusal(str(error)) from None
        raise
    return submitted


class _Executor(submitit.SlurmExecutor):
    def __init__(self, run: RunFolder, job: Job, package: Path) -> None:
        python = "exec " + shlex.join(processes.engine_command("batch", package=package))
        super().__init__(run.path / job.settings.submitit_folder, python=python)
        self.update_parameters(**parameters(job))

    @classmethod
    def affinity(cls) -> int:
        return 2  # A dry run needs no Slurm.

    def script(self) -> str:
        return submitit_hooks.batch_script(self)

    def throttle(self, parallelism: int, after: str | None) -> None:
        extra = self.parameters["additional_parameters"]
        if after:
            extra["dependency"] = ",".join(filter(None, [extra.get("dependency"), f"afterany:{after}"]))
        self.update_parameters(array_parallelism=parallelism, additional_parameters=extra)


def _by_resources(jobs: list[Job]) -> list[list[Job]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[json.dumps([parameters(job), job.settings.submitit_folder])].append(job)
    return list(groups.values())


@contextlib.contextmanager
def _outside_allocation() -> Iterator[None]:
    before, clean = dict(os.environ), scheduler.clean_environment()
    for name in before.keys() - clean.keys():
        del os.environ[name]
    try:
        yield
    finally:
        os.environ.update(before)


def _refusal(complaint: str) -> Refused:
    keys = (keys for words, keys in _KEYS_BY_COMPLAINT.items() if re.search(words, complaint, re.IGNORECASE))
    fix = f"Change hydra.launcher.{key}." if (key := next(keys, None)) else "--dry-run shows the batch script."
    return Refused("\n  ".join(["Slurm refuses the job:", *complaint.strip().splitlines()]) + f"\n{fix}")
