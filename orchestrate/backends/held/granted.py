"""Finds the allocation that a launch is meant for, and what Slurm has granted to it."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from orchestrate.backends.slurm import scheduler, stops
from orchestrate.runs import holds
from orchestrate.util import environment, gpus
from orchestrate.util.errors import Refused

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # salloc's own shell has one of the ids from here on.


class Node(NamedTuple):
    cores: int
    gpus: int


@dataclass(frozen=True)
class Granted:
    id: str
    nodes: dict[str, Node]
    first_node: str
    limit_min: int | None
    seconds_left: float | None
    is_ours: bool  # Its batch script is a hold's, or runs jobs that were launched with -g.
    has_gpus_in_total: bool = False  # It has asked for a number over all its nodes, with --gpus.

    def __str__(self) -> str:
        kinds = [f"{node.gpus} GPU(s) and {node.cores} core(s)" for node in self.nodes.values()]
        return " and ".join(f"{kinds.count(kind)} node(s) with {kind}" for kind in dict.fromkeys(kinds))

    def srun(self, node: str) -> list[str]:
        """Return the start of a command that runs on that node, with all that the allocation has there.

        The GPUs are asked for anew, as the job's own request may be for all its nodes together, or for each task.
        """
        count = self.nodes[node].gpus
        if not count:
            return scheduler.step_on(self.id, node)
        return scheduler.step_on(self.id, node, f"--gpus={count}" if self.has_gpus_in_total else f"--gres=gpu:{count}")


def named(word: str) -> Granted:
    """Return the running allocation with that job id, of that hold, or with that job name."""
    try:
        return of_job(word if re.fullmatch(r"\d+(_\d+)?", word) else _id_of(word))
    except scheduler.Unreachable as problem:
        if "Invalid job id" in str(problem):
            raise Refused(f"Slurm has no job {word}. `squeue --me` lists yours, and `hold` gets one.") from None
        raise Refused(f"cannot ask Slurm about the allocation {word}: {problem}") from None


def _id_of(name: str) -> str:
    if run := holds.live(name):
        return str(run.job(0).handle)
    listed = scheduler.ask("squeue", f"--user={os.getuid()}", "--noheader", "--format=%A %j")
    ids = [id for id, _, each in (line.partition(" ") for line in listed.splitlines()) if each == name]
    if len(ids) > 1:
        raise Refused(f"{len(ids)} of your Slurm jobs are named {name!r}. Give --in one of {', '.join(ids[:10])}.")
    if not ids:
        raise Refused(f"you hold no allocation named {name!r}, or it has ended. `hold --name NAME` gets one.")
    return ids[0]


def of_job(id: str) -> Granted:
    reply = scheduler.ask("scontrol", "--details", "show", "job", id)
    fields = scheduler.parse_fields(reply)
    if not fields.get("UserId", "").endswith(f"({os.getuid()})"):
        raise Refused(f"Slurm job {id} is another user's. `squeue --me` lists yours.")
    if "HetJobId" in fields:
        raise Refused(f"Slurm job {id} is heterogeneous, which is not supported. Ask for one kind of node.")
    if fields.get("JobState") == "PENDING":
        raise Refused(f"Slurm has not granted job {id} yet ({fields.get('Reason')}). Launch into it once it runs.")
    if fields.get("JobState") != "RUNNING" or stops.is_preempted(fields):
        raise Refused(f"the allocation of Slurm job {id} has ended. `hold` gets a new one.")
    nodes = {name: node for hosts, node in parse_nodes(reply).items() for name in _names(hosts)}
    limit_min = scheduler.parse_minutes(fields.get("TimeLimit", ""))
    return Granted(
        id=reply.split(maxsplit=1)[0].removeprefix("JobId="),  # An array's job has an id of its own too.
        nodes=nodes,
        first_node=fields["BatchHost"] if fields.get("BatchHost") in nodes else next(iter(nodes)),
        limit_min=limit_min,
        seconds_left=stops.seconds_left(fields) if limit_min else None,
        is_ours=bool(re.search(r"(?m)^\s*Command=.*/\.submission_file_\w+\.sh$", reply)),
        has_gpus_in_total="gpu" in fields.get("TresPerJob", ""),
    )


def _names(hosts: str) -> list[str]:
    return scheduler.ask("scontrol", "show", "hostnames", hosts).split()


def parse_nodes(reply: str) -> dict[str, Node]:
    """Parse lines such as `Nodes=n[1-2] CPU_IDs=0-3,8 Mem=0 GRES=gpu:2(IDX:0-1)`."""
    granted_gpus = scheduler.parse_gpus(reply)
    found = {}
    for hosts, ids in re.findall(r"(?m)^\s*Nodes=(\S+) CPU_IDs=(\S+)", reply):
        cores = sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", ids))
        found[hosts] = Node(cores, len(granted_gpus.get(hosts, [])))
    return found


def of_shell(env: Mapping[str, str]) -> str | None:
    """Return the id of the allocation in which `-l` has to start its jobs through Slurm, if there is one.

    A script on the only node of its allocation has all of that at hand, as has each task of a larger step.
    """
    id = env.get("SLURM_JOB_ID")
    has_nodes = "SLURM_JOB_NODELIST" in env or "SLURM_HET_SIZE" in env
    if not (id and has_nodes and shutil.which("srun")) or environment.JOB_DIR in env:
        return None
    if "SLURMD_NODENAME" not in env:  # The shell is on a login node.
        return id
    granted_gpus = env.get("SLURM_GPUS_ON_NODE")
    named_gpus = gpus.named(env)
    has_chosen_gpus = granted_gpus and named_gpus is not None and str(len(named_gpus)) != granted_gpus
    if has_chosen_gpus or env.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return None
    is_interactive = "SLURM_PTY_PORT" in env or int(env.get("SLURM_STEP_ID", 0)) >= _FIRST_SPECIAL_STEP
    has_other_nodes = env.get("SLURM_JOB_NODELIST") != env["SLURMD_NODENAME"]
    return id if is_interactive or has_other_nodes else None


def has_other_steps(id: str) -> bool:
    """Return whether the user runs something in the allocation without us, as with srun."""
    listed = scheduler.ask("squeue", "--steps", f"--jobs={id}", "--noheader", "--format=%i %j")
    steps = [line.partition(" ") for line in listed.splitlines()]
    return any(name != scheduler.STEP_NAME and step.rpartition(".")[2].isdecimal() for step, _, name in steps)
