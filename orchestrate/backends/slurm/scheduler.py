"""Slurm's commands, and the parsing of their replies."""

import math
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from orchestrate.runs.records import Job, Size
from orchestrate.runs.settings import Settings
from orchestrate.util import environment, gpus
from orchestrate.util.clock import Backoff
from orchestrate.util.errors import Refused

T = TypeVar("T")
STEP_NAME = "orchestrate"  # Slurm lists the steps of `step_on` under this name.
_LONGEST_OUTAGE_S = 30 * 60
_FIRST_PAUSE_S = 1
_LONGEST_PAUSE_S = 30
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"}
_ENDED |= {"TIMEOUT"}
_OUTPUT_FORMATS = ("SQUEUE_", "SACCT_", "SINFO_", "SLURM_TIME_FORMAT")

# Slurm's own phrases. A site's submit filter may say anything else, such as whom to contact.
_CONTROLLER_IS_AWAY = re.compile(
    r"Unable to contact slurm controller|Socket timed out on send/recv|Zero Bytes were transmitted|in standby mode"
    r"|Resource temporarily unavailable|Communication (connection|shutdown) failure|Message (send|receive) failure"
    r"|Unexpected (message received|missing socket error)|Rate limit exceeded, please retry"
    r"|Connection (timed out|reset by peer|refused|forced closed)|Process is shutting down and closing"
)


class Unreachable(Exception):
    """Slurm gave no answer, or said no. The message is in its words."""


class Silent(Unreachable):
    """The controller has not answered, and may do so later."""


@dataclass(frozen=True)
class Entry:
    state: str = ""  # Empty for a job that Slurm has forgotten, or does not show to us.
    reason: str = ""

    @property
    def ended(self) -> bool:
        return self.state in _ENDED


@dataclass(frozen=True)
class Place:
    """A job's id means something only within one cluster, and ids are used again by other users."""

    cluster: str | None = None  # None for the cluster that this host belongs to.
    user: int | None = None

    @property
    def on_cluster(self) -> list[str]:
        return [f"--clusters={self.cluster}"] if self.cluster else []

    @property
    def of_user(self) -> list[str]:
        """Naming the user also keeps squeue from loading every job of the cluster, as it does for several ids."""
        return [*self.on_cluster, *([] if self.user is None else [f"--user={self.user}"])]


HERE = Place()


def place_of(job: Job) -> Place:
    """Return where a command on the submitting host finds the job. The job's own processes find it `HERE`."""
    given = job.settings.additional_parameters
    return Place(given.get("clusters") or given.get("cluster"), job.user)


def with_its_cluster(job: Job) -> Job:
    """Note in the job's settings the cluster that this shell's variables choose, as a later shell may lack them."""
    name = place_of(job).cluster or os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
    if name and (name == "all" or "," in str(name)):
        raise Refused(
            f"Slurm may send the job to any of '{name}', and we could not tell where to find it. Name one cluster: "
            "+hydra.launcher.additional_parameters.clusters=NAME"
        )
    if not name or place_of(job).cluster:
        return job
    chosen = job.settings.additional_parameters | {"clusters": name}
    return replace(job, settings=replace(job.settings, additional_parameters=chosen))


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int
    in_service: bool

    def fits(self, size: Size) -> bool:
        return self.cpus >= size.tasks_per_node * (size.cores_per_task or 1) and self.gpus >= size.most_gpus


def require() -> None:
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise Refused("this machine has no sbatch. Launch from a cluster's login node, or use -l to run here.")


def clean_environment() -> dict[str, str]:
    """Return the environment without the variables of an enclosing allocation, or the user's output formats."""
    env = environment.without_stale(os.environ)
    return {k: v for k, v in env.items() if k not in gpus.VARIABLES and not k.startswith(_OUTPUT_FORMATS)}


def ask(*command: str, stdin: str = "", timeout: float = 15, env: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            command, input=stdin, capture_output=True, errors="replace", timeout=timeout, env=env or clean_environment()
        )
    except subprocess.TimeoutExpired:
        raise Silent(f"Slurm does not answer ({command[0]} took over {timeout:g} s)") from None
    except FileNotFoundError:
        raise Unreachable(f"this machine has no {command[0]}") from None
    if done.returncode:
        complaint = done.stderr.strip() or done.stdout.strip()
        raise Silent(complaint) if is_silence(complaint) else Unreachable(complaint)
    return done.stdout


def is_silence(complaint: str) -> bool:
    """Return whether a command of Slurm's says with this that it could not reach the controller."""
    last_line = complaint.strip().rpartition("\n")[2]  # What a site's filter says comes before Slurm's own reason.
    return bool(_CONTROLLER_IS_AWAY.search(last_line))


def once_it_answers(request: Callable[[], T]) -> T:
    """Repeat a request while the controller is away. A stage or a search may submit its jobs with nobody watching."""
    backoff = Backoff(_LONGEST_PAUSE_S, _FIRST_PAUSE_S, share=1)
    has_said_so = False
    while True:
        try:
            return request()
        except Silent as problem:
            if backoff.waited_s() > _LONGEST_OUTAGE_S:
                raise
            if not has_said_so:
                has_said_so = True
                reason = " ".join(str(problem).split())
                print(f"waiting up to {_LONGEST_OUTAGE_S // 60} min for Slurm's controller ({reason})", file=sys.stderr)
        backoff.sleep()


def parse_states(reply: str) -> dict[str, Entry]:
    """Lines of `id|state|reason`, where an id may stand for a part of an array: `7_[1,4-6%2]`."""
    entries = {}
    for line in reply.splitlines():
        if match := re.fullmatch(r"\s*(\d+)(?:_(\d+)|_\[([\d,-]+)(?:%\d+)?\])?\|([A-Z_]+)[^|]*(?:\|(.*))?", line):
            job, index, spans, state, reason = match.groups()
            entry = Entry(state, "" if reason in (None, "None") else reason.strip())
            ids = [f"{job}_{index}" if index else job]
            if spans:
                bounds = [[int(n) for n in span.split("-") if n] for span in spans.split(",")]
                ids = [f"{job}_{i}" for span in bounds if span for i in range(span[0], span[-1] + 1)]
            entries.update(dict.fromkeys(ids, entry))
    return entries


def states(ids: Sequence[str], place: Place) -> dict[str, Entry]:
    """Ask the queue about all jobs at once, and the accounting, if there is any, about those no longer listed."""
    if not ids:
        return {}

    def arrays(wanted: Sequence[str]) -> str:
        return "--jobs=" + ",".join(sorted({id.partition("_")[0] for id in wanted}))

    try:
        shown = ("--noheader", "--array", "--states=all", "--format=%i|%T|%r")
        found = parse_states(ask("squeue", *place.of_user, *shown, arrays(ids)))
    except Unreachable as problem:
        if "Invalid job id" not in str(problem):
            raise
        found = {}
    if missing := [id for id in ids if id not in found]:
        try:
            past = parse_states(ask("sacct", *place.of_user, "-nPX", "--format=JobID,State", arrays(missing)))
        except Unreachable:
            past = {}
        # The accounting lags behind, so only an end counts.
        found |= {id: past[id] for id in missing if id in past and past[id].ended}
    return {id: found.get(id, Entry()) for id in ids}


def parse_fields(reply: str) -> dict[str, str]:
    """`scontrol show job`. The first line has the job's name, and later ones its comment: users' text."""
    return dict(reversed(re.findall(r"(?:^|\s)(\w+)=(\S*)", reply.partition("\n")[2])))


def parse_minutes(limit: str) -> int | None:
    """Parse `1-02:30:00` or `02:30:00`. Return None for `UNLIMITED`."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", limit)
    if not found:
        return None
    return (int(found[1] or 0) * 24 + int(found[2])) * 60 + int(found[3])


def parse_nodes(reply: str, partitions: str | None) -> dict[str, Node]:
    """Parse lines of `name|partition|state|cpus|gres`. A star marks the default partition."""
    found = {}
    for name, partition, state, cpus, gres in re.findall(r"(?m)^(\S+)\|(\S+)\|(\S+)\|(\d+)\+?\|(.*)", reply):
        if partition.rstrip("*") in partitions.split(",") if partitions else partition.endswith("*"):
            gpus = sum(map(int, re.findall(r"\bgpu:(?:[^:,(]+:)*(\d+)", gres)))
            found[name] = Node(int(cpus), gpus, state.rstrip("-+") in ("idle", "mix", "alloc", "comp"))
    return found


def nodes(partitions: str | None, place: Place = HERE) -> dict[str, Node]:
    try:
        reply = ask("sinfo", *place.on_cluster, "--noheader", "--Node", "--format=%N|%P|%t|%c|%G")
        return parse_nodes(reply, partitions)
    except Unreachable:
        return {}


def down_nodes() -> set[str]:
    try:
        return set(
            ask("sinfo", "--noheader", "--Node", "--all", "--states=down,no_respond,fail", "--format=%N").split()
        )
    except Unreachable:
        return set()


def expand(hosts: str | None) -> set[str]:
    """Return the names in a list such as `node[1-3]`."""
    try:
        return set(ask("scontrol", "show", "hostnames", hosts).split()) if hosts else set()
    except Unreachable:
        return set()


def job_fields(id: str) -> dict[str, str]:
    return parse_fields(ask("scontrol", "show", "job", id))


def step_on(id: str, node: str, gpus_option: str = "--gres=none") -> list[str]:
    """Return the start of a command that runs on a node of that job, beside whatever runs there."""
    place = [f"--jobid={id}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={node}", gpus_option]
    return ["srun", *place, f"--job-name={STEP_NAME}", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--quiet"]


def command_on(id: str, node: str) -> list[str]:
    """As `step_on`, for a command of the user's shell, which may lie in another allocation. `id` may be an array's."""
    try:
        own_id = ask("squeue", f"--jobs={id}", "--noheader", "--format=%A").strip()
    except Unreachable as problem:
        raise Refused(f"cannot reach {node} through Slurm job {id}: {problem}") from None
    unset = [f"--unset={name}" for name in os.environ.keys() - clean_environment().keys()]
    return ["env", *unset, *step_on(own_id, node), "--chdir=/"]


def gpus_by_node(id: str) -> dict[str, list[str]]:
    """Return the indices of a running job's GPUs on each of its nodes."""
    try:
        reply = ask("scontrol", "--details", "show", "job", id)
    except Unreachable:
        return {}
    return {node: ids for hosts, ids in parse_gpus(reply).items() for node in expand(hosts)}


def parse_gpus(reply: str) -> dict[str, list[str]]:
    """Parse lines such as `Nodes=n[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:3(IDX:0-1,3)`."""
    found: dict[str, list[str]] = {}
    for hosts, resources in re.findall(r"(?m)^\s*Nodes=(\S+) .*GRES=(\S+)", reply):
        for spans in re.findall(r"\bgpu\b[^(,]*\(IDX:([\d,-]+)\)", resources):
            for first, last in re.findall(r"(\d+)(?:-(\d+))?", spans):
                found.setdefault(hosts, []).extend(map(str, range(int(first), int(last or first) + 1)))
    return found


def version() -> tuple[int, ...]:
    try:
        return tuple(map(int, re.findall(r"\d+", ask("sbatch", "--version"))[:2]))
    except Unreachable:
        return ()


def partition_of(job: Job) -> str | None:
    return job.settings.partition or os.environ.get("SLURM_JOB_PARTITION") or os.environ.get("SBATCH_PARTITION")


def minutes_of(job: Job) -> int:
    return math.ceil(job.settings.timeout_min or 60)


def warning_s(job: Job) -> int:
    """Return how long before its limit a job is warned. The usual two minutes would be most of a short limit."""
    is_chosen = "signal_delay_s" in job.typed or job.settings.signal_delay_s != Settings.signal_delay_s
    share = 2 if is_chosen else 4
    return min(job.settings.signal_delay_s, minutes_of(job) * 60 // share)


def cluster_name() -> str | None:
    try:
        found = re.search(r"(?m)^ClusterName\s*= (\S+)", ask("scontrol", "show", "config"))
    except Unreachable:
        return None
    return found[1] if found else None


def signals_every_process() -> bool:
    """Return whether Slurm finds a job's processes by their parents. With cgroups, it signals only the tasks."""
    try:
        config = ask("scontrol", "show", "config")
    except Unreachable:
        return True
    return bool(re.search(r"(?m)^ProctrackType\s*= \S*linuxproc|^SignalChildrenProcesses\s*= (?i:yes)", config))


def max_array_size(place: Place) -> int:
    try:
        config = once_it_answers(lambda: ask("scontrol", *place.on_cluster, "show", "config"))
    except Unreachable:
        config = ""
    limits = re.findall(r"^MaxArraySize\s*= (\d+)|max_array_tasks=(\d+)", config, re.MULTILINE)
    return max(1, min((int("".join(limit)) for limit in limits), default=1001))


def cancel(ids: Sequence[str], place: Place, *only: str) -> None:
    for start in range(0, len(ids), 1000):
        ask("scancel", *place.of_user, "--quiet", *only, *ids[start : start + 1000])
