"""Composes each point of a sweep, once, into a job that has been checked."""

import functools
import os
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from orchestrate import hydra_hooks, pickling
from orchestrate.errors import Refusal
from orchestrate.plan import built_in, explain, identity, machine, resources, scripts
from orchestrate.plan.invocation import Invocation, key_of
from orchestrate.runs.folder import JOB_ID, RunFolder
from orchestrate.runs.records import Identity, Job, Program
from orchestrate.task import hydra_job
from orchestrate.words import literal


@dataclass(frozen=True)
class Planned:
    job: Job
    config: bytes  # pickled, as the rank will load it
    identity: Identity
    arguments: list[str]  # Those that a script will get.


class Planner:
    def __init__(
        self, master: DictConfig, loader: Any, run: RunFolder, backend: str, invocation: Invocation, program: Program
    ) -> None:
        self._master, self._loader, self._run, self._backend = master, loader, run, backend
        self._invocation, self._program = invocation, program
        self._machine = machine.look() if backend == "local" else None
        self._hydra_overrides: Any = OmegaConf.to_container(master.hydra.overrides.hydra, resolve=False)
        self._defaults = functools.cache(lambda groups: self._compose(list(groups)))
        self.notes: dict[str, None] = {}

    def plan(self, points: Sequence[Sequence[str]], first_number: int) -> list[Planned]:
        planned, said = [], time.monotonic()
        for index, overrides in enumerate(points):
            planned.append(self._plan(list(overrides), first_number + index, len(points)))
            if time.monotonic() - said > 3:
                said = time.monotonic()
                print(f"checked {index + 1} of {len(points)} jobs", file=sys.stderr)
        return planned

    def _compose(self, overrides: list[str]) -> DictConfig:
        return self._loader.load_sweep_config(self._master, overrides)  # type: ignore[no-any-return]

    def _plan(self, overrides: list[str], number: int, count: int) -> Planned:
        origins, arguments = self._invocation.origins, []
        try:
            config = self._compose(overrides)
        except explain.CONFIG_ERRORS as error:
            raise explain.refusal(error, overrides, self._compose, origins) from None
        with open_dict(config.hydra):
            config.hydra.job.num, config.hydra.job.id = number, JOB_ID
            if _raw(self._master.hydra.sweep)["dir"] == literal(self._run.path):  # not the name first thought of
                config.hydra.sweep.dir = literal(self._run.path)
            for name in config.hydra.job.env_copy:  # may be secrets; the rank has them in its environment
                del config.hydra.job.env_set[name]
        try:
            with hydra_hooks.current_config(config):
                job = self._job(config, overrides, number, count)
                if self._invocation.built_in:
                    groups = tuple(o for o in overrides if key_of(o) in config.hydra.runtime.choices)
                    defaults = config if len(groups) == len(overrides) else self._defaults(groups)
                    built_in.check(config, defaults, overrides, origins)
            if self._program.kind == "script":
                config.hydra.runtime.output_dir = literal(job_dir := os.path.normpath(self._run.path / job.dir))
                arguments = hydra_job.fill(self._program.argv, config, job_dir)
                self.notes |= dict.fromkeys(scripts.warnings(self._program.argv, config, overrides, count > 1))
        except OmegaConfBaseException as error:
            what = "an argument of the script" if "_arguments" in str(error.full_key) else error.full_key
            problem = str(error).splitlines()[0]
            raise Refusal(
                f"{explain.located(str(what), origins)}{what}: {problem}. Add a key with +key=value."
            ) from None
        found = dict(built_in.targets(config)) if self._invocation.built_in else {}
        targets = [found[key] for key in sorted(found, key=lambda key: key != "task._target_")]  # the user's first
        pickled = pickling.dumps((config, targets), same_program=self._program.kind != "function")
        return Planned(job, pickled, identity.of(config, self._program), arguments)

    def _job(self, config: DictConfig, overrides: list[str], number: int, count: int) -> Job:
        hydra = config.hydra
        given: Any = OmegaConf.to_container(hydra.launcher, resolve=True, throw_on_missing=True)
        try:
            settings = resources.checked(given, self._backend)
            if self._machine:
                size, note = resources.local_size(settings, self._machine, count, *self._sources(hydra, overrides))
            else:
                size, note = resources.cluster_size(settings), None
        except Refusal as refusal:
            keys = re.findall(r"hydra\.launcher\.\w+", str(refusal))
            raise Refusal(explain.located(keys[0] if keys else "", self._invocation.origins) + str(refusal)) from None
        if note:
            self.notes[note] = None
        if settings["gpus_per_task"] and size.tasks_per_node > 1 and settings["gpu_visibility"] == "all":
            self.notes[_SEES_ALL] = None
        if "${" in settings["name"] + settings["submitit_folder"]:  # defaults that no config resolved
            settings["name"] = hydra.job.name if "name" not in given else settings["name"]
            settings["submitit_folder"] = given.get("submitit_folder", str(self._run.path / ".submitit/%j"))
        settings["submitit_folder"] = self._within_run(settings["submitit_folder"])
        env = {
            name: str(hydra.job.env_set[name])
            for name, raw in _raw(hydra.job.env_set).items()
            if "env:" not in str(raw)
        }
        dir = self._within_run(os.path.join(str(hydra.sweep.dir), str(hydra.sweep.subdir)))
        return Job(number, overrides, dir, self._backend, size, settings, env)

    def _within_run(self, path: str) -> str:
        absolute = Path(os.path.abspath(path))
        return str(absolute.relative_to(self._run.path) if absolute.is_relative_to(self._run.path) else absolute)

    def _sources(self, hydra: DictConfig, overrides: list[str]) -> tuple[set[str], set[str]]:
        """The size keys that were typed, and those from the experiment file, directly or by interpolation."""
        given = {key_of(override) for override in (*self._hydra_overrides, *overrides)}
        raw, typed, from_file = _raw(hydra.launcher), set(), set()
        for key in resources.SIZE_KEYS:
            feeds = given & {f"hydra.launcher.{key}", *re.findall(r"\$\{([\w.]+)\}", str(raw.get(key)))}
            if feeds - self._invocation.origins.keys():
                typed.add(key)
            elif feeds:
                from_file.add(key)
        return typed, from_file


_SEES_ALL = (
    "with gpus_per_task each rank sees all its job's GPUs on the node, and LOCAL_RANK names its own. "
    "If the program says cuda:0, set hydra.launcher.gpu_visibility=own"
)


def _raw(node: DictConfig) -> Any:
    return OmegaConf.to_container(node, resolve=False)
