"""The records of a run folder.

A later release must read these as they are: add fields with defaults, and never rename or remove one.
"""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from orchestrate.runs.settings import Settings
from orchestrate.util.system import ProcessId

FORMAT = 1


class State(str, Enum):
    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    STOPPED = "stopped"
    UNKNOWN = "unknown"  # A record is damaged. This state is never written.

    @property
    def live(self) -> bool:
        return self in (State.PENDING, State.RUNNING)


class Stop(str, Enum):
    """Why a job was told to stop."""

    INTERRUPT = "interrupt"
    TERMINATE = "terminate"
    CANCEL = "cancel"
    TIMEOUT = "timeout"
    PREEMPT = "preempt"


@dataclass(frozen=True)
class Run:
    format: int
    name: str
    created: float
    launcher: ProcessId | None = None  # while it may still submit jobs
    git_commit: str | None = None
    git_dirty: bool | None = None
    jobs: int = 0  # a record with a higher number is of a submission that was cut short
    is_open_ended: bool = False  # Its sweeper may add jobs for as long as the launcher lives.


@dataclass(frozen=True)
class Program:
    """How a rank finds the user's code."""

    kind: str  # file, module: a Hydra program; function: a pickled task; script: any Python file
    target: str
    argv: list[str]
    cwd: str
    sys_path: list[str]
    task: str = ""  # the task function's module and name
    snapshot: dict[str, str] = field(default_factory=dict)  # each folder that was copied, to its copy's name


@dataclass(frozen=True)
class Size:
    nodes: int
    tasks_per_node: int
    gpus_per_node: int
    cores_per_task: int | None = None  # None: as Slurm allocates

    @property
    def ranks(self) -> int:
        return self.nodes * self.tasks_per_node

    def __str__(self) -> str:
        nodes = f"{self.nodes} nodes x " if self.nodes > 1 else ""
        devices = f"{self.gpus_per_node} GPU(s){' each' if nodes else ''}" if self.gpus_per_node else "the CPU"
        return f"{nodes}{self.tasks_per_node} rank(s) on {devices}"


@dataclass(frozen=True)
class Job:
    number: int
    overrides: list[str]
    dir: str  # relative to the run folder, if inside it
    backend: str
    size: Size
    settings: Settings
    env: dict[str, str] = field(default_factory=dict)  # hydra.job.env_set, less what came from the environment
    launch: int = 0
    use_snapshot: bool = True
    first_attempt: int = 0  # of the latest submission
    owner: ProcessId | None = None  # the process that is to start it: the local queue, or the submitter
    slurm_id: str | None = None


@dataclass(frozen=True)
class Identity:
    """Two jobs that agree in all this are the same job."""

    config: dict[str, Any]  # It is unresolved, and lacks Hydra's own keys.
    env: dict[str, Any]
    program: str
    arguments: list[str]  # Only a script has them.


@dataclass(frozen=True)
class Attempt:
    started: float
    id: str
    dir: str
    supervisor: ProcessId
    ranks: int
    address: str
    port: int


@dataclass(frozen=True)
class Instruction:
    """From the supervisor to the guards."""

    stop: Stop | None = None
    abort: bool = False
    look: int = 0  # raised to ask for a Sample


@dataclass(frozen=True)
class Placement:
    host: str
    gpus: list[str]
    pid: int

    def __str__(self) -> str:
        ids = ",".join(id if len(id) < 14 else id[:12] for id in self.gpus)
        return f"{self.host}, GPU {ids}" if ids else f"{self.host}, CPU"


@dataclass(frozen=True)
class Outcome:
    """A rank's own account of how its program ended."""

    time: float
    error: str | None = None
    traceback: str = ""
    exit_code: int | None = None  # given to sys.exit
    result: Any = None
    asks_to_stop: bool = False  # it calls should_stop()
    told_to_stop: bool = False  # which returned true
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Exit:
    """A guard's account of how its rank's process ended."""

    time: float
    code: int  # negative for a signal
    killed: bool = False  # by the guard
    signalled: bool = False  # told to stop while its program ran
    traceback: str = ""
    last_words: str = ""  # the end of its stderr
    stray_gpus: list[str] = field(default_factory=list)  # other ranks' GPUs on which it held a context


@dataclass(frozen=True)
class Collective:
    name: str
    number: int | None = None
    group: str = ""


@dataclass(frozen=True)
class Sample:
    """What a rank is doing now."""

    look: int = 0
    where: str = ""  # the innermost line of the user's code
    stacks: str = ""
    frozen: bool = False
    debugged: bool = False
    joined: bool = False
    joining: bool = False
    collective: Collective | None = None
    finished_collectives: int | None = None
    worker: int | None = None  # the loader worker that it waits for
    worker_where: str = ""
    passes: int = 0  # over a loader, to its end
    batches: int = 0  # in the latest of those


@dataclass(frozen=True)
class Failure:
    rank: int | None
    kind: str  # exception, signal, exit, hang, timeout, scheduler or lost
    message: str


@dataclass(frozen=True)
class Verdict:
    state: State
    time: float = 0.0
    failure: Failure | None = None
    detail: str = ""  # a traceback, a stall report, a fix
    note: str = ""  # why it stopped, or which ranks were stopped with it
    result: Any = None
    stop: Stop | None = None
    again: bool = False  # another attempt is expected
    warnings: list[str] = field(default_factory=list)  # Reasons not to trust the job's result or its logs.
