"""The launcher's keys, `hydra.launcher.*`. A field here is a key, with its type, its default and its limits.

Every Hydra program imports this module through the plugin, so it stays light.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean

AUTO = "auto"
# `patches_off` takes these names. docs/architecture.md says what each one does.
PATCHES = (
    *("probe", "stacks", "output", "teardown", "store", "groups", "workers", "batches", "collectives"),
    *("spawn", "device", "hidden_gpus", "submitit", "configs", "signals", "locks"),
)
# `checks_off` takes these names. docs/checks.md says what each one finds.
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
    # The settings of hydra-submitit-launcher.
    name: str = "${hydra.job.name}"
    submitit_folder: str = "${hydra.sweep.dir}/.submitit/%j"
    nodes: int = _at_least(1, default=1)
    tasks_per_node: Any = _at_least(1, default=1)  # A number; auto, for one on each GPU; or None.
    gpus_per_node: Any = _at_least(0, default=None)  # A number; or auto, for one GPU for each task.
    gpus_per_task: int | None = _at_least(0, default=None)
    cpus_per_task: int | None = _at_least(1, default=None)
    cpus_per_gpu: int | None = None
    mem_gb: int | None = _at_least(0, default=None)
    mem_per_gpu: str | None = None
    mem_per_cpu: str | None = None
    gres: str | None = None
    timeout_min: float | None = _at_least(0, default=None)
    signal_delay_s: int = _at_least(0, default=120)
    max_num_timeout: int = _at_least(0, default=0)
    array_parallelism: int = _at_least(1, default=256)
    partition: str | None = None
    qos: str | None = None
    account: str | None = None
    comment: str | None = None
    constraint: str | None = None
    exclude: str | None = None
    additional_parameters: dict[str, Any] = field(default_factory=dict)
    setup: list[str] | None = None
    python: str | None = None
    srun_args: list[str] | None = None
    use_srun: bool = True
    stderr_to_stdout: bool = False

    # Our own settings.
    gpu_visibility: str = _one_of("all", "own")
    start_method: str = _one_of(AUTO, "forkserver", "spawn", "fork")
    stall_report_s: float = _at_least(0, default=60)
    stall_kill_s: float = _at_least(0, default=0)
    stop_grace_s: float = _at_least(0, default=60)
    max_restarts: int = _at_least(0, default=0)
    jobs_per_gpu: int = _at_least(1, default=1)
    pack: int | None = _at_least(1, default=None)
    pack_timeout_min: int | None = _at_least(1, default=None)
    snapshot: Any = _one_of(AUTO, True, False)
    snapshot_max_mb: float = _at_least(0, default=200)
    max_jobs: int = _at_least(1, default=100_000)
    warm_start: bool = True
    wrapper: str | None = None
    master_addr: str | None = None
    frameworks: bool = True
    check_resume: bool = True
    checks: str = _one_of("warn", "fail", "none")
    checks_off: list[str] | None = None
    patches_off: list[str] | None = None
    tracker: str | None = _one_of(None, "wandb", "mlflow")
    notify: str | None = None
    metric_patterns: Any = None  # A regular expression, or a list of them.
    rank_variables: bool = True
    console_ranks: list[int] | None = None
    detach: bool = False
    dry_run: bool = False

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> "Settings":
        """Return the settings for these keys, or refuse the first that is unknown or out of range."""
        known = {each.name: each for each in fields(cls)}
        values = {key: value for key, value in given.items() if key != "_target_"}
        for key in values.keys() - known.keys():
            raise Refused(f"hydra.launcher has no key '{key}'.{did_you_mean(key, known)}")
        for key in values.keys() & {"tasks_per_node", "gpus_per_node"}:
            values[key] = _count_or_auto(key, values[key])
        for key, value in values.items():
            _check_limits(key, value, known[key].metadata)
        if values.get("metric_patterns") is not None:
            values["metric_patterns"] = _patterns(values["metric_patterns"])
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
            raise Refused(f"hydra.launcher.metric_patterns: {pattern!r} is no regular expression ({error}).") from None
        if not names:
            raise Refused(f"hydra.launcher.metric_patterns: {pattern!r} names no metric. Write (?P<loss>...) in it.")
    return patterns


def _check_limits(key: str, value: Any, limits: Mapping[str, Any]) -> None:
    if "choices" in limits and value not in limits["choices"]:
        allowed = ", ".join(sorted(json.dumps(choice).strip('"') for choice in limits["choices"]))
        raise Refused(f"hydra.launcher.{key} is {value!r}. Set it to one of {allowed}.")
    if "least" in limits and value not in (None, AUTO) and not value >= limits["least"]:
        raise Refused(f"hydra.launcher.{key} is {value}. Set it to {limits['least']} or more.")
