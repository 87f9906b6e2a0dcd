"""Asks Slurm what this user may run on this cluster, for `init`. Whatever it does not answer stays unknown."""

import getpass
import grp
import os
import re
from dataclasses import dataclass, replace

from orchestrate.backends.slurm import scheduler


@dataclass(frozen=True)
class NodeKind:
    count: int
    cores: int
    memory_gb: int
    gpus: int
    gpu_type: str
    features: str


@dataclass(frozen=True)
class Partition:
    name: str
    is_default: bool
    limit: str  # As Slurm writes a time.
    can_be_preempted: bool
    nodes: list[NodeKind]
    allowed_accounts: list[str] | None  # None allows all but the denied ones.
    denied_accounts: list[str]

    @property
    def gpus(self) -> int:
        return sum(kind.count * kind.gpus for kind in self.nodes)

    def admits(self, account: str) -> bool:
        return account not in self.denied_accounts and account in (self.allowed_accounts or [account])


@dataclass(frozen=True)
class Association:
    account: str
    partition: str  # Empty for all.
    qos: list[str]
    default_qos: str
    limits: dict[str, str]


@dataclass(frozen=True)
class Site:
    name: str
    partitions: list[Partition]
    associations: list[Association] | None  # None if there is no accounting, or it does not answer.
    default_account: str
    qos_limits: dict[str, dict[str, str]]
    kill_wait_s: str


# The fields of sacctmgr, and our words for them.
_ASSOCIATION_LIMITS = {"MaxWall": "time", "MaxJobs": "running jobs", "MaxSubmit": "submitted jobs", "MaxTRES": "a job"}
_QOS_LIMITS = {"MaxWall": "time", "MaxJobsPU": "running jobs", "MaxSubmitPU": "submitted jobs", "MaxTRESPU": "a user"}


def survey() -> Site:
    """Raise Unreachable if there is no Slurm to ask."""
    config = dict(re.findall(r"(?m)^(\w+)\s*= (.*)$", scheduler.ask("scontrol", "show", "config")))
    name = config.get("ClusterName", "cluster")
    nodes = scheduler.ask("sinfo", "--noheader", "--exact", "--format=%R|%D|%c|%m|%G|%f")
    partitions = parse_partitions(scheduler.ask("scontrol", "--oneliner", "show", "partition"), nodes, _own_groups())
    if config.get("PreemptType") in (None, "preempt/none", "(null)"):
        partitions = [replace(each, can_be_preempted=False) for each in partitions]
    user = getpass.getuser()
    try:
        fields = ["Account", "Partition", "QOS", "DefaultQOS", *_ASSOCIATION_LIMITS]
        associations = list(map(_association, _rows(["assoc", f"user={user}", f"cluster={name}"], fields)))
        default_account = "".join(row[0] for row in _rows(["user", user], ["DefaultAccount"])[:1])
        qos_limits = {row[0]: _limits(_QOS_LIMITS, row[1:]) for row in _rows(["qos"], ["Name", *_QOS_LIMITS])}
    except scheduler.Unreachable:
        return Site(name, partitions, None, "", {}, config.get("KillWait", ""))
    return Site(name, partitions, associations, default_account, qos_limits, config.get("KillWait", ""))


def _own_groups() -> set[str]:
    ids = {os.getgid(), *os.getgroups()}
    return {group.gr_name for group in map(_group, ids) if group}


def _group(id: int) -> grp.struct_group | None:
    try:
        return grp.getgrgid(id)
    except KeyError:
        return None


def _rows(what: list[str], fields: list[str]) -> list[list[str]]:
    reply = scheduler.ask("sacctmgr", "--noheader", "--parsable2", "show", *what, f"format={','.join(fields)}")
    return [row for row in (line.split("|") for line in reply.splitlines()) if len(row) == len(fields)]


def _association(row: list[str]) -> Association:
    account, partition, qos, default_qos, *limits = row
    return Association(account, partition, _names(qos), default_qos, _limits(_ASSOCIATION_LIMITS, limits))


def _limits(words: dict[str, str], values: list[str]) -> dict[str, str]:
    return {word: value for word, value in zip(words.values(), values, strict=True) if value}


def _names(text: str) -> list[str]:
    return [name for name in text.split(",") if name]


def parse_partitions(reply: str, nodes: str, groups: set[str]) -> list[Partition]:
    """Return those that are up, and open to one of these groups. `nodes` has sinfo's lines."""
    found = []
    for line in reply.splitlines():
        fields = dict(re.findall(r"(\w+)=(\S*)", line))
        allowed_groups = _names(fields.get("AllowGroups", "ALL"))
        if fields.get("State") != "UP" or not {"ALL", *groups}.intersection(allowed_groups):
            continue
        accounts = fields.get("AllowAccounts", "ALL")
        partition = Partition(
            name=fields["PartitionName"],
            is_default=fields.get("Default") == "YES",
            limit=fields.get("MaxTime", ""),
            can_be_preempted=fields.get("PreemptMode", "OFF") != "OFF",
            nodes=_parse_nodes(nodes, fields["PartitionName"]),
            allowed_accounts=None if accounts == "ALL" else _names(accounts),
            denied_accounts=_names(fields.get("DenyAccounts", "")),
        )
        found.append(partition)
    return found


def _parse_nodes(reply: str, partition: str) -> list[NodeKind]:
    found = []
    for name, count, cores, memory, gres, features in re.findall(
        r"(?m)^(\S+)\|(\d+)\|(\d+)\+?\|(\d+)\+?\|(.*)\|(.*)", reply
    ):
        if name == partition:
            gpus = re.findall(r"\bgpu:(?:([^:,(]+):)?(\d+)", gres)
            kinds = "/".join(kind for kind, _ in gpus if kind)
            total = sum(int(number) for _, number in gpus)
            found.append(
                NodeKind(int(count), int(cores), int(memory) // 1024, total, kinds, features.replace("(null)", ""))
            )
    return found
