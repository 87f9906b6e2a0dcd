"""The records of a run folder.

A later release must read these as they are: add fields with defaults, and never rename or remove one.
"""

from dataclasses import dataclass, field, replace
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
    PRUNED = "pruned"  # A search has cut it short.
    UNKNOWN = "unknown"  # A record is damaged, or the job cannot be seen from here. This state is never written.

    @property
    def live(self) -> bool:
        return self in (State.PENDING, State.RUNNING)

    @property
    def is_done(self) -> bool:
        """Return whether the job has ended as it was meant to, so that nothing is left to run."""
        return self in (State.COMPLETED, State.PRUNED)


class Stop(str, Enum):
    """The reason why a job was asked to stop."""

    INTERRUPT = "interrupt"
    TERMINATE = "terminate"
    CANCEL = "cancel"
    TIMEOUT = "timeout"
    PREEMPT = "preempt"
    PRUNE = "prune"
    EVICT = "evict"  # The job was packed, and its allocation has ended.


@dataclass(frozen=True)
class Run:
    format: int
    name: str
    created: float
    git_commit: str | None = None
    git_dirty: bool | None = None
    jobs: int = 0  # A record with a higher number is of a submission that was cut short.
    is_open_ended: bool = False  # A sweeper may add jobs for as long as it lives.
    command: list[str] = field(default_factory=list)  # The words after `orchestrate` that made the run.


@dataclass(frozen=True)
class Search:
    metric: str
    maximizes: bool
    trials: int
    pruner: str
    seed: int
    overrides: list[str]  # The overrides that sweep are the search's space.
    launch: int = 0  # The launch whose program and snapshot the trials have.


@dataclass(frozen=True)
class Stage:
    """A launch that is made once other runs have completed."""

    awaited: list[str]  # The folders of those runs.
    launch: int  # The launch that has the program and the snapshot.
    points: list[list[str]]  # The jobs will have these overrides, where that is known already,
    dirs: list[str]  # and these folders.
    example: list[str]  # A job like its first has these overrides.
    notify: str | None = None
    request: dict[str, Any] = field(default_factory=dict)  # The fields of a `LaunchRequest`.
    has_current_code: bool = False  # The stage was resumed with --current-code.
    error: str = ""  # The launch was refused when its time had come.
    created: dict[str, float] = field(default_factory=dict)  # Each awaited folder held the run made at this time.


@dataclass(frozen=True)
class SweepEnd:
    """Hydra's `on_multirun_end` has yet to fire for a launch. It is due once these jobs have completed."""

    jobs: list[int]
    command: ProcessId | None  # An attached command, which fires the event itself if it lives until then.


@dataclass(frozen=True)
class Provenance:
    """A launch had this code and these packages."""

    files: dict[str, str]  # Each source file has its checksum, under its path within the project.
    packages: dict[str, str]


@dataclass(frozen=True)
class Program:
    """A rank finds the user's code through this."""

    kind: str  # A file or a module is a Hydra program, a function is a pickled task, and a script is any Python file.
    target: str
    argv: list[str]
    cwd: str
    sys_path: list[str]
    task: str = ""  # The task function's name, with its module.
    runner: str = ""  # A script may also be a `module`, or any program to `exec`.
    python_folders: list[str] = field(default_factory=list)  # The launcher's Python and its packages are in these.
    snapshot: dict[str, str] = field(default_factory=dict)  # Each folder that was copied has its copy's name.
    arguments: list[str] = field(default_factory=list)  # A Hydra program parses these itself. `argv` begins with them.
    real_target: str = ""  # The links in the target's path led to this file when it was launched.
    namesakes: list[str] = field(default_factory=list)  # The project has modules named like these of Python's own.
    is_resumption: bool = False  # `resume` has recorded it again, with that day's code.
    first_launch: int | None = None  # For such a record, the launch that has composed the jobs.

    @property
    def is_module(self) -> bool:
        return "module" in (self.kind, self.runner)


@dataclass(frozen=True)
class Size:
    nodes: int
    tasks_per_node: int
    gpus_per_node: int
    cores_per_task: int | None = None  # None leaves it to Slurm.
    service_gpus: int = 0  # The services on the first node have these, on top of the ranks'.
    service_nodes: int = 0  # Services have these to themselves, on top of the ranks'.
    service_node_gpus: int = 0  # The most that a service needs on such a node.

    @property
    def ranks(self) -> int:
        return self.nodes * self.tasks_per_node

    @property
    def all_nodes(self) -> int:
        return self.nodes + self.service_nodes

    @property
    def most_gpus(self) -> int:
        """Return the GPUs of the node that needs the most. Slurm is asked for so many on each."""
        return max(self.gpus_per_node + self.service_gpus, self.service_node_gpus)

    def __str__(self) -> str:
        nodes = f"{self.nodes} nodes x " if self.nodes > 1 else ""
        devices = "the CPU"
        if self.gpus_per_node:
            devices = f"{self.gpus_per_node} GPU(s){' each' if nodes else ''}"
        text = f"{nodes}{self.tasks_per_node} rank(s) on {devices}"
        if self.service_gpus:
            text += f", {self.service_gpus} GPU(s) for services"
        if self.service_nodes:
            text += f", {self.service_nodes} node(s) for services"
        return text


@dataclass(frozen=True)
class ParentVersion:
    """One submission of a job that is another's parent. A job that runs again is another version."""

    run: str
    created: float  # No other run has it, even in the same folder.
    number: int
    first_attempt: int
    had_completed: bool = False


@dataclass(frozen=True)
class Job:
    number: int
    overrides: list[str]
    dir: str  # Relative to the run folder, if it lies inside that.
    backend: str
    size: Size
    settings: Settings
    env: dict[str, str] = field(default_factory=dict)  # hydra.job.env_set, less what came from the environment.
    launch: int = 0
    use_snapshot: bool = True
    first_attempt: int = 0  # The latest submission begins with this attempt.
    owner: ProcessId | None = None  # The process that is to start the job: a queue, a command or a driver.
    slurm_id: str | None = None  # `handle`, under the name that it has on disk.
    cluster: str | None = None  # Another cluster may have a job with the same id.
    typed: list[str] = field(default_factory=list)  # The user has set these launcher keys.
    parent: str | None = None  # The folder of the job that `--from` or `--each` has made this one from.
    continues: bool = False  # The job began with a copy of its parent's files.
    trial: int | None = None  # The job's number in the run's Optuna study.
    late_env: list[str] = field(default_factory=list)  # The rank resolves these names of env_set, which `env` lacks.
    task: str = ""  # The `_target_` that the built-in app calls.
    parent_overrides: list[str] = field(default_factory=list)  # What sets its parent apart, as in `parent.lr=0.1`.
    pool: str | None = None  # A packed job has no handle, and any allocation of this pool may take it.
    user: int | None = None  # The submitter's user id. Another user's job may have had the same handle.
    parent_version: ParentVersion | None = None
    reads_parent: bool = False  # The job needs its parent's files, as they were at its launch.
    allocation: str | None = None  # The job was sent to this Slurm job, which it shares and never ends.
    is_hold: bool = False  # The job runs no program. It is an allocation that `hold` has got.
    env_changes: dict[str, str | None] = field(default_factory=dict)  # By `resume`, to `env`. None has removed one.
    submitted: float = field(default=0, compare=False)  # Jobs that were submitted together have the same time.

    @property
    def handle(self) -> str | None:
        """Return the backend's own name for the submission, if it has one."""
        return self.slurm_id

    def with_variables(self, changes: dict[str, str | None]) -> "Job":
        """None removes a variable. The job's identity stays as it is."""
        env = {name: value for name, value in (self.env | changes).items() if value is not None}
        late_env = [name for name in self.late_env if name not in changes]
        return replace(self, env=env, late_env=late_env, env_changes=self.env_changes | changes)

    def with_handle(self, handle: str | None) -> "Job":
        """With a handle, the backend has the job, and no process of ours is its owner any more."""
        return replace(self, slurm_id=handle, owner=None, allocation=None)


@dataclass(frozen=True)
class Identity:
    """Two jobs that agree in all this are the same job."""

    config: dict[str, Any]  # Unresolved, and without Hydra's own keys.
    env: dict[str, Any]
    program: str
    arguments: list[str]  # Only a script has them.
    continued: str | None = None  # The folder with a copy of which the job began.
    choices: dict[str, str | None] | None = None  # The config reads these options of groups.
    services: dict[str, Any] = field(default_factory=dict)  # Each one's command, unresolved.


@dataclass(frozen=True)
class Attempt:
    started: float
    id: str
    dir: str
    supervisor: ProcessId
    ranks: int
    address: str
    port: int
    handle: str | None = None  # The allocation that the attempt has shared with other jobs.
    job_key: str = ""  # No job of any other run has it, even in the same folder.


@dataclass(frozen=True)
class Placement:
    host: str
    gpus: list[str]
    pid: int

    def __str__(self) -> str:
        ids = ",".join(id if len(id) < 14 else id[:12] for id in self.gpus)
        return f"{self.host}, GPU {ids}" if ids else f"{self.host}, CPU"


class ServiceState(str, Enum):
    PENDING = "pending"  # Its guard, or an earlier service, is not ready yet.
    STARTING = "starting"
    READY = "ready"
    FAILED = "failed"
    STOPPED = "stopped"  # The service was ended with its job.

    @property
    def live(self) -> bool:
        return self not in (ServiceState.FAILED, ServiceState.STOPPED)


@dataclass(frozen=True)
class ServiceStatus:
    """The supervisor's account of one copy of a service."""

    name: str
    label: str  # The name, or `NAME.N` if the service has several copies.
    state: ServiceState = ServiceState.PENDING
    host: str | None = None  # The node's name.
    address: str | None = None  # The ranks reach it at this `host:port`.
    gpus: list[str] = field(default_factory=list)
    pid: int | None = None


@dataclass(frozen=True)
class Start:
    """A rank gives this account of how it has started."""

    warm: bool
    reason: str | None = None
    import_s: float | None = None  # A cold rank has taken this long to import torch, which it might have been spared.


@dataclass(frozen=True)
class Outcome:
    """A rank gives this account of how its program ended."""

    time: float
    error: str | None = None
    traceback: str = ""
    exit_code: int | None = None  # The program gave this to sys.exit.
    result: Any = None
    asks_to_stop: bool = False  # The program calls should_stop().
    told_to_stop: bool = False  # should_stop() has returned true.
    warnings: list[str] = field(default_factory=list)
    used_cuda: bool = True
    handled: list[int] = field(default_factory=list)  # The signals for which the program had handlers of its own.
    job_key: str = ""

    @property
    def is_failure(self) -> bool:
        return bool(self.error or self.exit_code)


@dataclass(frozen=True)
class Resources:
    """A rank has used these, with all its processes, or else a whole attempt has."""

    seconds: float
    cpu_seconds: float
    peak_bytes: int  # For an attempt, this is the sum over the ranks of its fullest node.
    # Each has `host`, `id` and `is_idle`, and `percent` (the mean), `peak_bytes` and `total_bytes`, which may be None.
    gpus: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Exit:
    """A guard gives this account of how its rank's process ended."""

    time: float
    code: int  # Negative for a signal.
    killed: bool = False  # The guard has killed it.
    signalled: bool = False  # The rank was asked to stop while its program ran.
    is_in_doubt: bool = False  # A scheduler's signal that has yet to reach the guard may have made it end.
    traceback: str = ""
    last_words: str = ""  # The end of the rank's stderr.
    stray_gpus: list[str] = field(default_factory=list)  # Other ranks' GPUs on which this one held a context.
    left_gpu_idle: bool = False
    warnings: list[str] = field(default_factory=list)
    used: Resources | None = None
    memory_ran_out: bool = False  # Just before, the kernel has killed some process of this node for memory.
    was_called_off: bool = False  # The rank was never started, as the attempt ended while it waited for services.


@dataclass(frozen=True)
class Profile:
    """It tells in which shares a rank's time has gone to loading data, waiting for other ranks and computing."""

    look: int
    data: float
    ranks: float
    computing: float
    busiest_line: str
    gpu: str = ""
    uses_nccl: bool = False  # Then `ranks` misses short waits, and includes work that the rank's own GPU has queued.


@dataclass(frozen=True)
class Finding:
    """A training check has found a mistake."""

    check: str
    step: int  # Optimizer steps count from the attempt's start.
    ranks: list[int]
    message: str

    def __str__(self) -> str:
        return f"{self.check}: {self.message}"


@dataclass(frozen=True)
class Failure:
    rank: int | None
    kind: str  # exception, signal, exit, hang, timeout, scheduler, lost, check or service.
    message: str
    host: str | None = None


@dataclass(frozen=True)
class Verdict:
    state: State
    time: float = 0.0
    failure: Failure | None = None
    detail: str = ""  # A traceback, a stall report and a fix, where there are any.
    note: str = ""  # Why the job stopped, or which ranks were stopped with it.
    result: Any = None
    stop: Stop | None = None
    again: bool = False  # Another attempt is expected.
    warnings: list[str] = field(default_factory=list)  # Reasons not to trust the job's result or its logs.
    error_after_stop: str = ""  # The note has it too.
    blames_host: bool = False  # The failure's host was lost, or its GPU has failed.
    has_moved: bool = False  # The job was cancelled only so that another host could run it.
    symptom: str = ""  # The failure's message without the rank or the job. Jobs that share it failed alike.
    used: Resources | None = None  # None unless every rank has left its record.
    memory_note: str = ""  # Says that the job was killed for memory, and how sure that is.
