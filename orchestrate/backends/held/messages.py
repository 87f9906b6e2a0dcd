"""What a command, an allocation's queue and its keepers say to each other, through srun's pipes."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

# A queue outlives the command that has started it, and so an upgrade too. Only those with this same file may talk.
VERSION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:16]


@dataclass(frozen=True)
class Needs:
    """A job waits in the queue until it can have this."""

    gpus: list[int]  # One count for each of its nodes.
    sharers: int  # So many jobs may use one GPU.
    cores: int  # On each node. Only a job without GPUs counts them.
    parallelism: int  # Fewer jobs of its launch than this must be running.
    setup: list[str]
    warning_s: int  # The job is warned this long before the allocation's limit.


@dataclass(frozen=True)
class Group:
    needs: Needs
    jobs: list[list[int]]  # Each job's number and first attempt.


@dataclass(frozen=True)
class Order:
    """The jobs of one submission, and all that they inherit from their command."""

    run: str
    package: str
    python: str
    cwd: str
    umask: int
    limits: list[list[int]]  # As `system.soft_limits` gives them.
    env: dict[str, str]
    groups: list[Group]


@dataclass(frozen=True)
class Setting:
    """What a launch finds on one node, once its `setup` lines have run there."""

    python: str
    search_path: list[str]
    cwd: str
    umask: int
    limits: list[list[int]]
    env: dict[str, str]
    package: str
    run: str
    job: list[int]  # The number and first attempt of a job whose imports are to be made.


@dataclass(frozen=True)
class Peer:
    """Where a supervisor asks for guards on another node of its job."""

    address: str
    port: int
    token: str


@dataclass(frozen=True)
class Part:
    """A job's share of one node."""

    key: int  # The queue's own number for this start of the job.
    setting: int
    job: list[int]
    gpus: int
    sharers: int
    gpus_on_node: int
    peers: list[Peer] | None = None  # Only the first node has these, one for each of the others.


def socket_name(allocation: str) -> str:
    """Return where the queue listens on the allocation's first node."""
    return f"orchestrate-{os.geteuid()}-{allocation}-{VERSION}"
