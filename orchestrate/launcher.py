"""The Hydra launcher: plan, submit, follow. hydra_plugins/ holds only a shim around it."""

import contextlib
import dataclasses
import gc
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, read_write

from orchestrate import hydra_hooks, job_returns
from orchestrate.backends.local.template import Template
from orchestrate.backends.slurm import scheduler
from orchestrate.console import dry_run
from orchestrate.driver import INTERRUPTED, Driver
from orchestrate.errors import Refusal, exit_on_refusal, refusal_of
from orchestrate.plan import claim, machine, program, snapshot, sweep
from orchestrate.plan.invocation import Invocation, key_of
from orchestrate.plan.jobs import Planned, Planner
from orchestrate.runs import files
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job, State
from orchestrate.settings import AUTO, SETTINGS
from orchestrate.task.program import task_name
from orchestrate.words import literal


class Launch:
    """One run. A sweeper calls `launch` once for each batch."""

    def __init__(self, backend: str, invocation: Invocation | None = None) -> None:
        self._backend, self._invocation = backend, invocation or Invocation()
        self._planned: list[Planned] | None = None
        self._launch_number: int | None = None
        self._notes_said: set[str] = set()

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._context, self._task_function, self._config = hydra_context, task_function, config
        self._is_command = hydra_hooks.callers_of_main() is not None
        if self._is_command:
            hydra_hooks.read_config_files_once()
            gc.freeze()  # else each collection, while composing and at the exit, walks all of the program's torch
        basic = hydra_hooks.is_basic_sweeper(config.hydra.sweeper._target_)
        self._program = self._invocation.program or program.detect(task_function)
        if self._program.kind in ("file", "module"):
            self._program = dataclasses.replace(self._program, task=task_name(task_function))
        with _exits():
            if self._setting("detach") and not basic:
                raise Refusal("this sweeper needs each batch's results, so it cannot detach. Run it under nohup.")
            template = self._invocation.template
            if self._backend == "local" and not self._setting("dry_run"):
                template = template or Template(self._setting("warm_start"))
            elif not self._setting("dry_run"):
                scheduler.require()
            points = sweep.points(config, hydra_context.config_loader, self._setting("max_jobs")) if basic else None
            self._is_sweep = points is None or len(points) > 1
            try:
                self._open(template, points)
            except claim.Taken:
                typed: Any = OmegaConf.to_container(config.hydra.overrides.hydra)
                if not self._invocation.is_named or "hydra.sweep.dir" in map(key_of, typed):
                    raise
                taken = self._driver.run
                with read_write(config.hydra):
                    config.hydra.sweep.dir = f"outputs/{self._invocation.name}/${{now:%Y-%m-%d_%H-%M-%S}}"
                self._say(
                    [f"another run holds {taken}, so this one gets a new folder in outputs/{self._invocation.name}"]
                )
                self._open(template, points)

    def _open(self, template: Template | None, points: list[list[str]] | None) -> None:
        """Check all of a basic sweep before the sweeper writes to the folder."""
        self._driver = Driver(RunFolder(self._folder()), template)
        self._driver.run = run = self._claim(self._driver.run.path)
        with claim.given_up_on_error(run):
            loader = self._context.config_loader
            self._planner = Planner(self._config, loader, run, self._backend, self._invocation, self._program)
            if points is not None:
                self._planned = self._prepare(points, 0)
                hydra_hooks.skip_sweeper_check()

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        with _exits():
            if self._planned is None:
                planned = self._prepare(job_overrides, initial_job_idx)
            elif self._is_command:
                self._run_whole_sweep(self._planned)
                return [JobReturn(overrides, status=JobStatus.COMPLETED) for overrides in job_overrides]
            else:
                planned = self._planned[initial_job_idx : initial_job_idx + len(job_overrides)]
            found = self._driver.attend(self._submit(planned), self._is_sweep, table=self._planned is not None)
            run, is_library = self._driver.run, not self._is_command
            return [job_returns.of(run, each, found[each.job.number], own_exception=is_library) for each in planned]

    def _run_whole_sweep(self, planned: list[Planned]) -> None:
        """`@hydra.main` discards the results, and the basic sweeper would stop at a batch with a failure."""
        if not planned:
            return
        self._planned = []
        jobs = self._submit(planned)
        if self._setting("detach"):
            self._driver.detach()
        elif any(v.state is not State.COMPLETED for v in self._driver.attend(jobs, self._is_sweep, True).values()):
            raise SystemExit(1)

    def _setting(self, key: str) -> Any:
        """One that holds for the whole run."""
        return self._config.hydra.launcher.get(key, getattr(SETTINGS[self._backend], key))

    def _folder(self) -> Path:
        try:
            with hydra_hooks.current_config(self._config):
                return Path(os.path.abspath(str(self._config.hydra.sweep.dir)))
        except ValueError as error:
            raise Refusal(f"hydra.sweep.dir: {str(error).splitlines()[0]}. It cannot depend on a swept key.") from None

    def _claim(self, path: Path) -> RunFolder:
        hydra = self._config.hydra
        raw: Any = OmegaConf.to_container(hydra.sweep, resolve=False)
        run, timestamped = RunFolder(path), "${now:" in str(raw["dir"])
        typed: Any = OmegaConf.to_container(hydra.overrides.hydra)
        may_move = self._invocation.is_named and "hydra.sweep.dir" not in map(key_of, typed)
        if may_move and not timestamped and run.job_numbers() and run.read().name != self._invocation.name:
            raise claim.Taken
        if self._setting("dry_run"):
            if run.record.exists() and not timestamped:
                claim.require_not_live(run)
            return run if not (timestamped and run.meta.exists()) else RunFolder(f"{path}-2")
        run = claim.claim(path, self._invocation.name or hydra.job.name, timestamped)
        if "mode" in hydra.sweep:
            run.path.chmod(int(str(hydra.sweep.mode), 8))
        if run.path != path or may_move:
            with read_write(hydra):
                hydra.sweep.dir = literal(run.path)
        return run

    def _prepare(self, points: Sequence[Sequence[str]], first_number: int) -> list[Planned]:
        run = self._driver.run
        planned = self._planner.plan(points, first_number)
        jobs = [each.job for each in planned]
        claim.require_same_jobs(run, {each.job.number: each.identity for each in planned})
        notes = list(self._planner.notes)
        if any(job.size.gpus_per_node for job in jobs) and machine.torch_is_cpu_only():
            notes.append("warning: GPUs are assigned, but this torch is a CPU-only build and cannot use them")
        if self._setting("dry_run"):
            self._say(notes)
            dry_run.show(run, jobs, [each.arguments for each in planned])
            raise SystemExit(0)
        jobs = claim.number_attempts(run, jobs)
        self._driver.check(jobs)
        if self._launch_number is None:
            self._launch_number = self._record_launch(jobs[0], notes)
        self._say(notes)
        jobs = [dataclasses.replace(job, launch=self._launch_number) for job in jobs]
        return [dataclasses.replace(each, job=job) for job, each in zip(jobs, planned, strict=True)]

    def _say(self, notes: list[str]) -> None:
        for note in notes:
            if note not in self._notes_said:
                self._notes_said.add(note)
                self._driver.screen.say(note)

    def _record_launch(self, job: Job, notes: list[str]) -> int:
        wanted = job.settings["snapshot"]
        if wanted == AUTO:
            wanted = self._is_sweep or self._setting("detach") or _may_start_later(job)
        code = snapshot.survey(self._program, job.settings["snapshot_max_mb"]) if wanted else None
        notes += code.notes if code else []
        return program.record(self._driver.run, self._program, code, self._context, self._task_function)

    def _submit(self, planned: list[Planned]) -> list[Job]:
        for each in planned:
            files.write_bytes(self._driver.run.job_config(each.job.number), each.config)
            files.write(self._driver.run.job_identity(each.job.number), each.identity)
        return self._driver.submit([each.job for each in planned])


def _may_start_later(job: Job) -> bool:
    if job.backend == "slurm" or job.settings["max_restarts"]:
        return True
    return bool(job.size.gpus_per_node) and not machine.has_free_gpus(job.size.gpus_per_node)


@contextlib.contextmanager
def _exits() -> Iterator[None]:
    """Hydra would print a traceback for these, and exit with 1."""
    try:
        with exit_on_refusal():
            try:
                yield
            except OSError as error:
                raise refusal_of(error) from None
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
