"""The launcher's settings, `hydra.launcher.*`. A field here is a setting, with its type, its default and its limits.

Every Hydra program imports this module through the plugin, so it stays light.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from orchestrate.runs import service_settings
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean

AUTO = "auto"
# `patches_off` takes these names. docs/reference/architecture.md says what each one does.
PATCHES = (
    *("probe", "stacks", "output", "teardown", "store", "groups", "workers", "batches", "collectives"),
    *("spawn", "device", "hidden_gpus", "submitit", "configs", "signals", "locks", "debugger", "shield"),
)
# `checks_off` takes these names. docs/concepts/checks.md says what each one finds.
CHECKS = (
    *("replicas_differ", "not_finite", "same_batches", "same_order", "same_augmentation"),
    *("not_optimized", "gradients_kept", "eval_mode", "zero_lr"),
)


def _at_least(least: int, default: Any) -> Any:
    return field(default=default, metadata={"least": least})


def _one_of(*choices: Any) -> Any:
    """The first choice is the default."""
    return field(default=choices[0], metadata={"choices": choices})


@dataclass(frozen=True)
class Settings:
    """The manual's reference is made from these docstrings, under the headings in the comments."""

    # A job's size

    nodes: int = _at_least(1, default=1)
    """The number of nodes. `--nodes` is short for it."""
    tasks_per_node: Any = _at_least(1, default=1)
    """The number of ranks on each node. `-n` is short for it. `auto` starts one rank for each GPU. Locally, that counts
    only idle GPUs, and a machine without GPUs gets 2 CPU ranks. One machine takes at most 1,024. On Slurm, `null`
    leaves the count to `ntasks` in `additional_parameters`.
    """
    gpus_per_node: Any = _at_least(0, default=None)
    """The GPUs on each node, which are divided evenly among its ranks. `auto` is one for each rank, and 0 runs on the
    CPU. If it is not set, each rank gets one GPU under `-l` and `--in`, if there are GPUs, and none under `-g`.
    """
    gpus_per_task: int | None = _at_least(0, default=None)
    """The GPUs for each rank, as an alternative to `gpus_per_node`. Slurm is still asked for them by node, so that NCCL
    can reach a rank's peers.
    """
    gres: str | None = None
    """Slurm's `--gres`, as in `gpu:a100:4`. The GPUs of any services are added to it."""
    gpu_visibility: str = _one_of("all", "own")
    """Which GPUs a rank sees: `all` of the job's GPUs on its node, or only its `own`, which is then `cuda:0`."""
    cpus_per_task: int | None = _at_least(1, default=None)
    """The cores for each rank. Locally, a job without GPUs waits until that many are free."""
    cpus_per_gpu: int | None = None
    """The cores for each GPU, on Slurm."""
    mem_gb: int | None = _at_least(0, default=None)
    """The memory on each node, in GB, on Slurm."""
    mem_per_gpu: str | None = None
    """The memory for each GPU, as in `40G`, on Slurm."""
    mem_per_cpu: str | None = None
    """The memory for each core, as in `4G`, on Slurm."""

    # Slurm

    partition: str | None = None
    """The partition. `-p` is short for it."""
    account: str | None = None
    """The account to charge."""
    qos: str | None = None
    """The quality of service."""
    constraint: str | None = None
    """Features that the nodes must have, as in `a100`."""
    exclude: str | None = None
    """Nodes to avoid, as in `node[3-5]`."""
    name: str = "${hydra.job.name}"
    """The Slurm job's name."""
    comment: str | None = None
    """The Slurm job's comment."""
    additional_parameters: dict[str, Any] = field(default_factory=dict)
    """Any other options of sbatch, as in `{mail-type: END}`."""
    setup: list[str] | None = None
    """Shell lines that run before the job, as in `[module load cuda]`. If one fails, the job fails. They do not run
    under `-l`.
    """
    srun_args: list[str] | None = None
    """More options for the srun that starts the ranks."""
    python: str | None = None
    """The command that each rank is started with, in place of the launcher's own Python."""
    master_addr: str | None = None
    """The rendezvous address (`MASTER_ADDR`) of a job on several nodes: a network interface such as `ib0`, or a name in
    which `HOST` stands for the first node, such as `HOST-ib`. By default it is that node's name.
    """
    submitit_folder: str = "${hydra.sweep.dir}/.submitit/%j"
    """Where the batch scripts and Slurm's own logs go."""
    stderr_to_stdout: bool = False
    """Write a rank's stdout and stderr to the same log file."""
    use_srun: bool = True
    """Accepted so that configs for hydra-submitit-launcher keep working. It must be `true`."""

    # Time limits, preemption and restarts

    timeout_min: float | None = _at_least(0, default=None)
    """The job's time limit, in minutes. Under `-g` the default is 60. A job that is local, packed or in a held
    allocation has no limit unless you set one, which may then be a fraction.
    """
    signal_delay_s: int = _at_least(0, default=120)
    """How many seconds before its time limit a job is notified, so that it can save a checkpoint. This is capped at a
    quarter of the limit, or at half if you set it yourself.
    """
    max_num_timeout: int = _at_least(0, default=0)
    """How many times Slurm requeues a job that has reached its time limit. Preemptions do not count."""
    max_restarts: int = _at_least(0, default=0)
    """How many times all ranks are restarted after a crash or a hang."""
    stop_grace_s: float = _at_least(0, default=60)
    """How many seconds a program has to save a checkpoint after it is asked to stop. It is also the longest wait for
    threads and processes that a program leaves running.
    """
    frameworks: bool = True
    """Make Lightning and the Hugging Face `Trainer` save a checkpoint when the job is interrupted, and resume from it.
    Also record their metrics and TensorBoard's.
    """
    check_resume: bool = True
    """Fail a job whose resumed state differs from what was saved. With `false` it continues, with a warning."""

    # Sweeps

    array_parallelism: int = _at_least(1, default=256)
    """The maximum number of jobs that run at once. For a search on Slurm the default is 4 trials, or one allocation's
    worth if they are packed.
    """
    max_failures: int | None = _at_least(1, default=None)
    """Once this many jobs of a sweep have failed, cancel those that have not started. `resume` starts them."""
    max_jobs: int = _at_least(1, default=100_000)
    """The maximum number of jobs in a sweep. A larger sweep is refused."""
    jobs_per_gpu: int = _at_least(1, default=1)
    """How many jobs may share a GPU. On Slurm, such jobs are packed into shared allocations."""
    pack: int | None = _at_least(1, default=None)
    """On Slurm, how many jobs share one allocation at a time."""
    pack_timeout_min: int | None = _at_least(1, default=None)
    """The time limit of a packed allocation, in minutes. By default it is twice `timeout_min`, and at least 60."""

    # Hangs, mistakes and debugging

    stall_report_s: float = _at_least(0, default=60)
    """After this many seconds without progress, report which rank the job is waiting for. 0 turns this off."""
    stall_kill_s: float = _at_least(0, default=0)
    """After this many seconds without any work, kill a job whose ranks wait for each other. 0 turns this off."""
    checks: str = _one_of("warn", "fail", "none")
    """What to do when a training check finds a mistake: `warn`, or `fail` the job. `none` turns the checks off."""
    checks_off: list[str] | None = None
    """The training checks to turn off, as in `[same_order]`."""
    debugger_wait_s: float = _at_least(0, default=600)
    """How many seconds a rank at a breakpoint waits for `attach` before its job fails."""
    post_mortem: bool = False
    """Pause a rank at an uncaught exception, so that you can debug it with `attach`."""
    idle_min: float = _at_least(0, default=30)
    """An allocation from `hold` is released after this many minutes without a job."""

    # Output and metrics

    console_ranks: list[int] | None = None
    """The ranks whose output the console shows, as in `[0]`. By default it shows all. The log files always have every
    rank's output.
    """
    metric_patterns: Any = None
    """A regular expression, or a list of them, that reads metrics from a program's output. Each named group is a
    metric, except `step`, which gives the step.
    """
    tracker: str | None = _one_of(None, "wandb", "mlflow")
    """`wandb` or `mlflow`: log each job to one run of that tracker, across all of the job's attempts."""
    notify: str | None = None
    """A shell command that is run at a failure, a stall, a finding and the run's end, with one line of JSON on its
    standard input.
    """

    # How ranks start

    services: dict[str, Any] = field(default_factory=dict)
    """Commands that run beside the ranks, such as a reward server. Each has a name, and the settings of a service
    below.
    """
    wrapper: str | None = None
    """Shell text that goes before each rank's `python`, such as the command that enters a container."""
    warm_start: bool = True
    """Start ranks faster: import torch and the frameworks once, and fork the ranks from that process, wherever this
    gives the same result.
    """
    start_method: str = _one_of(AUTO, "forkserver", "spawn", "fork")
    """How DataLoader workers start. `auto` forks them, and replaces one that deadlocks."""
    rank_variables: bool = True
    """With `false`, a single rank runs without `RANK` and torchrun's other variables, as under plain `python`."""
    snapshot: Any = _one_of(AUTO, True, False)
    """Run jobs from a copy of the code as it was at the launch. `auto` makes one exception: a single local job that
    started at once resumes with the current code. `true` makes no exception, and `false` takes no snapshot.
    """
    snapshot_max_mb: float = _at_least(0, default=200)
    """The maximum size of the snapshot, in MB. A launch that needs a larger one is refused."""
    patches_off: list[str] | None = None
    """The patches to other libraries to turn off, as in `[workers]`. The architecture page lists them."""
    detach: bool = False
    """The same as `--detach`: return once the jobs are submitted."""
    dry_run: bool = False
    """The same as `--dry-run`: list the jobs without starting them."""

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> "Settings":
        """Return the settings for these keys, or refuse the first that is unknown or out of range."""
        known = {each.name: each for each in fields(cls)}
        values = {key: value for key, value in given.items() if key != "_target_"}
        for key in values.keys() - known.keys():
            raise Refused(f"hydra.launcher has no setting '{key}'.{did_you_mean(key, known)}")
        for key in values.keys() & {"tasks_per_node", "gpus_per_node"}:
            values[key] = _count_or_auto(key, values[key])
        for key, value in values.items():
            _check_limits(key, value, known[key].metadata)
        if values.get("metric_patterns") is not None:
            values["metric_patterns"] = _patterns(values["metric_patterns"])
        values["services"] = service_settings.checked(values.get("services"))
        if not re.fullmatch(r"[\w.:-]*", values.get("master_addr") or ""):
            raise Refused(
                f"hydra.launcher.master_addr is {values['master_addr']!r}. Give a network interface such as ib0, or a "
                "name in which HOST stands for the job's first node, such as HOST-ib."
            )
        for name in set(values.get("patches_off") or ()) - set(PATCHES):
            raise Refused(f"hydra.launcher.patches_off has {name!r}. The patches are {', '.join(sorted(PATCHES))}.")
        for name in [name for name in values.get("checks_off") or () if name not in CHECKS]:
            raise Refused(
                f"hydra.launcher.checks_off has {name!r}.{did_you_mean(str(name), CHECKS)} The checks are "
                f"{', '.join(sorted(CHECKS))}. To turn all of them off, set hydra.launcher.checks=none."
            )
        return cls(**values)

    @property
    def checks_on(self) -> list[str]:
        """Return the names of the training checks that run."""
        if self.checks == "none":
            return []
        return [name for name in CHECKS if name not in (self.checks_off or ())]

    @property
    def services_by_name(self) -> dict[str, service_settings.Service]:
        """Return the services in the order of their start."""
        return {name: service_settings.Service(**values) for name, values in self.services.items()}

    @property
    def reaction_s(self) -> float:
        """Return for how long after a warning a program's end is taken for its answer to that."""
        return max(600, self.stop_grace_s, self.signal_delay_s + 90)

    @property
    def progress_interval_s(self) -> float:
        """Return how often a guard looks for progress: ten times within the shortest stall limit."""
        limits = [seconds for seconds in (self.stall_report_s, self.stall_kill_s) if seconds]
        return min(5.0, max(0.4, min(limits, default=60) / 10))


def _count_or_auto(key: str, value: Any) -> Any:
    if isinstance(value, str) and value.isdecimal():  # The value came from ${oc.env:...}.
        return int(value)
    if value not in (None, AUTO) and type(value) is not int:
        raise Refused(f"hydra.launcher.{key} is {value!r}. Set it to a whole number, or to auto.")
    return value


def _patterns(value: Any) -> list[str]:
    patterns = list(map(str, value if isinstance(value, list) else [value]))
    for pattern in patterns:
        try:
            names = re.compile(pattern).groupindex.keys() - {"step"}
        except (re.error, OverflowError, RecursionError) as error:
            raise Refused(
                f"hydra.launcher.metric_patterns: {pattern!r} is not a regular expression ({error})."
            ) from None
        if not names:
            raise Refused(f"hydra.launcher.metric_patterns: {pattern!r} names no metric. Write (?P<loss>...) in it.")
    return patterns


def _check_limits(key: str, value: Any, limits: Mapping[str, Any]) -> None:
    if "choices" in limits and value not in limits["choices"]:
        allowed = ", ".join(sorted(json.dumps(choice).strip('"') for choice in limits["choices"]))
        raise Refused(f"hydra.launcher.{key} is {value!r}. Set it to one of {allowed}.")
    if "least" in limits and value not in (None, AUTO) and not value >= limits["least"]:
        raise Refused(f"hydra.launcher.{key} is {value}. Set it to {limits['least']} or more.")
