"""The compose step of a launch: lists the points of a sweep, and composes each, once, into a job."""

import functools
import itertools
import math
import os
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException

from orchestrate.backends import sizes
from orchestrate.backends.protocol import Backend, Sizing
from orchestrate.job.rank import hydra_job
from orchestrate.launch import built_in, explain, nested_launchers, scripts, services
from orchestrate.launch.hydra import config_classes, hydra_hooks, omegaconf_hooks, schema
from orchestrate.launch.hydra.omegaconf_hooks import raw
from orchestrate.launch.snapshot import Wanted
from orchestrate.runs import identity
from orchestrate.runs.folder import JOB_ID, RunFolder
from orchestrate.runs.records import Identity, Job, ParentVersion, Program, Size
from orchestrate.runs.settings import Settings
from orchestrate.util import gpus, patching
from orchestrate.util.configs import key_of, literal
from orchestrate.util.errors import Refused

_NAMED_HERE = (
    "warning: hydra.job.env_set names GPUs, so jobs that name the same one take turns on it, unless "
    "hydra.launcher.jobs_per_gpu lets them share. Leave it out, and each job gets GPUs that are free"
)
_NAMED_BLINDLY = (
    "warning: hydra.job.env_set replaces the list of GPUs that a job is given, so it may run on another job's. "
    "Leave it out"
)


@dataclass(frozen=True)
class Planned:
    job: Job
    config: bytes  # Pickled, as the rank will load it.
    identity: Identity
    arguments: list[str]  # The arguments that a script will get.


@dataclass(frozen=True)
class Source:
    """The configs of a run's jobs come from here."""

    master: DictConfig  # The sweep's config, without the swept keys.
    loader: Any
    program: Program
    is_built_in: bool = False  # The config is conf/.
    origins: Mapping[str, str] = field(default_factory=dict)  # Each key from an experiment file has its FILE:LINE.


class Inheritance:
    """What a job takes over from an earlier one. Here that is nothing; the studies have a subclass."""

    parent_dir: str | None = None
    parent_version: ParentVersion | None = None
    continues = False

    def apply(self, config: DictConfig) -> list[str]:
        """Change the composed config, and return notes for the user."""
        return []

    def mark(self, job: Job, identity: Identity) -> Job:
        """Return the job with the record of where it comes from."""
        return job


@dataclass(frozen=True)
class Point:
    """One point of a sweep."""

    overrides: Sequence[str]
    inheritance: Inheritance = field(default_factory=Inheritance)


# Gives a job its number, or None to leave it out.
Numbering = Callable[[Identity, Inheritance], int | None]


def point_to_debug(master: DictConfig, loader: Any, number: int) -> list[str]:
    if not hydra_hooks.is_basic_sweeper(master.hydra.sweeper._target_):
        raise Refused("--debug needs fixed values. Add hydra/sweeper=basic, and give the trial's overrides.")
    points = sweep_points(master, loader, master.hydra.launcher.get("max_jobs", Settings.max_jobs))
    if not 0 <= number < len(points):
        raise Refused(f"there is no job {number}. Give a --job from 0 to {len(points) - 1}.")
    return points[number]


def counting_from(first: int) -> Numbering:
    numbers = itertools.count(first)
    return lambda *_: next(numbers)


class Planner:
    def __init__(self, source: Source, run: RunFolder, backend: Backend) -> None:
        self._source = source
        self._run = run
        self._backend = backend
        self._master = source.master
        self._sizes_checked: list[Size] = []
        self._program = source.program
        self._hydra_overrides = raw(source.master.hydra.overrides, "hydra")
        patching.turn_off(raw(source.master.hydra.launcher, "patches_off") or ())
        self._compose = hydra_hooks.SweepComposer(source.loader, source.master)
        self._defaults = functools.cache(lambda groups: self._compose(list(groups)))
        self.notes: list[str] = []

    def plan(self, points: Sequence[Point], number_for: Numbering, together: int = 0) -> list[Planned]:
        """`together` jobs will share the machine, if more than these."""
        planned = []
        said = time.monotonic()
        for index, point in enumerate(points):
            with omegaconf_hooks.faster():
                if one := self._plan(point, number_for, together or len(points)):
                    planned.append(one)
            if time.monotonic() - said > 3:
                said = time.monotonic()
                print(f"checked {index + 1} of {len(points)} jobs", file=sys.stderr)
        return planned

    def _plan(self, point: Point, number_for: Numbering, count: int) -> Planned | None:
        overrides = list(point.overrides)
        inheritance = point.inheritance
        origins = self._source.origins
        arguments = []
        try:
            config = self._compose(overrides)
        except explain.CONFIG_ERRORS as error:
            raise explain.refusal(error, overrides, self._compose, origins) from None
        self._note(*inheritance.apply(config))
        with open_dict(hydra := config.hydra):
            # The run did not get the folder that its config names.
            if raw(self._master.hydra.sweep, "dir") == literal(self._run.path):
                hydra.sweep.dir = literal(self._run.path)
            for name in hydra.job.env_copy:  # The values may be secrets, and the rank has them in its environment.
                del hydra.job.env_set[name]
            continued = inheritance.parent_dir if inheritance.continues else None
            known_as = identity.of(config, omegaconf_hooks.task_values(config), self._program, continued)
            if (number := number_for(known_as, inheritance)) is None:
                return None
            hydra.job.num = number
            hydra.job.id = JOB_ID
        try:
            names = services.names_in(config)
            with hydra_hooks.current_config(config), services.kept_as_references(names):
                job = self._job(config, overrides, number, count)
            self._note(*services.check(known_as, overrides, job.settings))
            with hydra_hooks.current_config(config), services.with_stand_ins(names):
                if self._source.is_built_in:
                    groups = tuple(o for o in overrides if key_of(o) in hydra.runtime.choices)
                    defaults = config if len(groups) == len(overrides) else self._defaults(groups)
                    built_in.check(config, known_as.config, defaults, overrides, origins)
            if self._program.kind == "script":
                self._check_for_launchers(job.size)
                hydra.runtime.output_dir = literal(job_dir := os.path.normpath(self._run.path / job.dir))
                with services.kept_as_references(names):
                    hydra_job.env_set(config, job.late_env)  # A variable that is not set is refused here.
                    arguments = hydra_job.fill(self._program.argv, config, job_dir)
                self._note(*scripts.warnings(self._program.argv, config, overrides, count > 1))
        except OmegaConfBaseException as error:
            what = (
                "an argument of the script" if "_arguments" in str(error.full_key) else error.full_key or "the config"
            )
            problem = str(error).splitlines()[0]
            advice = " Add a setting with +key=value." if isinstance(error, InterpolationKeyError) else ""
            raise Refused(f"{explain.located(str(what), origins)}{what}: {problem}.{advice}") from None
        job = inheritance.mark(job, known_as)
        found = dict(built_in.targets(known_as.config)) if self._source.is_built_in else {}
        # The user's task comes first.
        targets = [found[key] for key in sorted(found, key=lambda key: key != "task._target_")]
        pickled = config_classes.dumps((config, targets), same_program=self._program.kind != "function")
        return Planned(replace(job, task=str(found.get("task._target_", ""))), pickled, known_as, arguments)

    def _job(self, config: DictConfig, overrides: list[str], number: int, count: int) -> Job:
        hydra = config.hydra
        chosen = schema.fill_late_defaults(hydra.launcher, self._backend.name)
        given = services.launcher_values(config)
        given.setdefault("name", hydra.job.name)
        given["submitit_folder"] = self._within_run(given.get("submitit_folder", self._run.path / ".submitit/%j"))
        try:
            settings = Settings.checked(given)
            size, note = self._backend.size(settings, Sizing(count, *self._sources(hydra, overrides)))
            if size.ranks > 1 and not settings.rank_variables:
                raise Refused("hydra.launcher.rank_variables is false, which is for one rank. Add -n 1.")
        except Refused as refusal:
            keys = re.findall(r"hydra\.launcher\.\w+", str(refusal))
            raise Refused(explain.located(keys[0] if keys else "", self._source.origins) + str(refusal)) from None
        if note:
            self._note(note)
        self._check_gpus(settings, size)
        late_env = scripts.from_environment(config)  # Values that may be secrets, and stay out of the job's record.
        env = {name: str(hydra.job.env_set[name]) for name in hydra.job.env_set if name not in late_env}
        names_gpus = gpus.named(env) or set(gpus.VARIABLES).intersection(late_env)
        if names_gpus and size.most_gpus > size.gpus_per_node:
            raise Refused("hydra.job.env_set names GPUs, which may be those of the job's services. Leave it out.")
        if names_gpus:
            self._note(_NAMED_HERE if gpus.named(env) and self._backend.runs_on_this_machine else _NAMED_BLINDLY)
        dir = self._within_run(os.path.join(str(hydra.sweep.dir), str(hydra.sweep.subdir)))
        typed = [*self._typed_keys(overrides), *chosen]
        return Job(number, overrides, dir, self._backend.name, size, settings, env, typed=typed, late_env=late_env)

    def _check_for_launchers(self, size: Size) -> None:
        """The check reads the program's scripts, so a sweep makes it once for each size."""
        if size not in self._sizes_checked:
            nested_launchers.refuse(self._program, size)
            self._sizes_checked.append(size)

    def _check_gpus(self, settings: Settings, size: Size) -> None:
        if size.gpus_per_node and not gpus.torch_platform():
            self._note("warning: GPUs are assigned, but this torch is a CPU-only build and cannot use them")
        asks_for_cpu = 0 in (settings.gpus_per_node, settings.gpus_per_task)
        if gpus.torch_platform() and not (size.gpus_per_node or asks_for_cpu):
            self._note(f"warning: this torch can use GPUs, but the job runs on the CPU: {self._backend.why_no_gpu()}")
        if settings.gpus_per_task and size.tasks_per_node > 1 and settings.gpu_visibility == "all":
            self._note(
                "with gpus_per_task each rank sees all its job's GPUs on the node, and LOCAL_RANK names its own. "
                "If the program says cuda:0, set hydra.launcher.gpu_visibility=own"
            )

    def _note(self, *notes: str) -> None:
        self.notes += [note for note in notes if note not in self.notes]

    def _within_run(self, path: str) -> str:
        absolute = Path(os.path.abspath(path))
        return str(absolute.relative_to(self._run.path) if absolute.is_relative_to(self._run.path) else absolute)

    def _typed_keys(self, overrides: list[str]) -> list[str]:
        keys = map(key_of, (*self._hydra_overrides, *overrides))
        return [key.removeprefix("hydra.launcher.") for key in keys if key.startswith("hydra.launcher.")]

    def _sources(self, hydra: DictConfig, overrides: list[str]) -> tuple[set[str], set[str]]:
        """Return the size keys that were typed, and those from the experiment file, directly or by interpolation."""
        given = {key_of(override) for override in (*self._hydra_overrides, *overrides)}
        launcher = hydra.launcher
        typed = set()
        from_file = set()
        for key in sizes.SIZE_KEYS:
            feeds = given & {f"hydra.launcher.{key}", *re.findall(r"\$\{([\w.]+)\}", str(raw(launcher, key)))}
            if feeds - self._source.origins.keys():
                typed.add(key)
            elif feeds:
                from_file.add(key)
        return typed, from_file


class Study:
    """How a launch builds on earlier runs. Here it builds on none; the studies have a subclass."""

    notes: Sequence[str] = ()
    sweeps = 1  # The sweep is made this many times, once for each parent.

    def points(self, sweep: Sequence[Sequence[str]]) -> list[Point]:
        return [Point(overrides) for overrides in sweep]

    def check_folder(self, path: Path) -> None:
        """Refuse a folder for the new run."""

    def check(self, planned: list[Planned]) -> None:
        """Refuse jobs that have been composed."""

    def changes_of_code(self, wanted: Wanted) -> list[str]:
        return []

    def copies(self, run: RunFolder, jobs: list[Job]) -> AbstractContextManager[list[str]]:
        """Give jobs the files that they begin with, and take those back at an error. The block gets warnings."""
        return nullcontext([])


def sweep_overrides(config: DictConfig, config_loader: Any) -> list[Override]:
    """Return the sweep's overrides: those in the config, and those that were typed."""
    params = [f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()]
    typed: Any = OmegaConf.to_container(config.hydra.overrides.task, resolve=False)
    return OverridesParser.create(config_loader).parse_overrides([*params, *typed])


def sweep_points(config: DictConfig, config_loader: Any, limit: int, times: int = 1) -> list[list[str]]:
    """The sweep will be made so many `times`, once for each parent."""
    overrides = sweep_overrides(config, config_loader)
    count = times * math.prod({override.get_key_element(): count_of(override) for override in overrides}.values())
    if count > limit:
        raise Refused(f"the sweep has {count:,} jobs, over the limit of {limit:,}. Raise hydra.launcher.max_jobs.")
    if count == 0:
        empty = next(override.input_line for override in overrides if count_of(override) == 0)
        raise Refused(f"'{empty}' has no values, so the sweep has no jobs. Give it at least one.")
    return hydra_hooks.expand(overrides)


def count_of(override: Override) -> int:
    if not override.is_sweep_override():
        return 1
    if not override.is_discrete_sweep():
        raise Refused(f"'{override.input_line}' is an interval, which needs --search, or a sweeper such as Optuna's.")
    if isinstance(sweep := override.value(), RangeSweep):
        if not sweep.step:
            raise Refused(f"'{override.input_line}' has a step of 0. Give it another.")
        start, stop, step = (Decimal(str(number or 0)) for number in (sweep.start, sweep.stop, sweep.step))
        try:
            return max(0, math.ceil((stop - start) / step))
        except (ArithmeticError, ValueError):
            raise Refused(f"'{override.input_line:.80}' has no end. Give it finite bounds.") from None
    return sum(1 for _ in override.sweep_string_iterator())
