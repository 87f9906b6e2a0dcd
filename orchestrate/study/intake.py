"""Takes one command's jobs into a run: claims the folder, composes and checks the jobs, and records the launch."""

import contextlib
import dataclasses
import gc
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, read_write

from orchestrate.backends.protocol import Backend, Submission
from orchestrate.console import dry_run
from orchestrate.console.screen import Screen
from orchestrate.hydra import hydra_hooks
from orchestrate.plan import arrival, claim, lineage, program, scripts, snapshot, stages
from orchestrate.plan.jobs import Numbering, Planned, Planner, Source
from orchestrate.plan.request import Request
from orchestrate.rank.program import task_name
from orchestrate.runs import find, leads, ledger, relatives
from orchestrate.runs.folder import LaunchFolder, RunFolder, shown
from orchestrate.runs.leads import Lead
from orchestrate.runs.records import Job, Program, Stage
from orchestrate.runs.settings import AUTO, Settings
from orchestrate.study import steps, waiting
from orchestrate.study.ancestry import Ancestry
from orchestrate.util.errors import Refused
from orchestrate.util.words import key_of, literal


@dataclasses.dataclass(frozen=True)
class FromHydra:
    """Hydra gives these to a launcher, and to a sweeper."""

    context: HydraContext
    task_function: TaskFunction
    config: DictConfig


class Intake:
    """Call `open` once. Then for each batch of jobs call `compose`, `accept` and `submit`, within a turn."""

    run: RunFolder

    def __init__(
        self, request: Request, backend: Backend, known: Program | None, origins: Mapping[str, str], hydra: FromHydra
    ) -> None:
        self._request, self._backend, self._hydra, self._config = request, backend, hydra, hydra.config
        self._name = request.run_name() if known else str(hydra.config.hydra.job.name)
        self._notes_said: set[str] = set()
        self._sweep: Lead | None = None
        self.turn: Lead | None = None  # A dry run has none.
        self.launch_number: int | None = None
        self.is_main = hydra_hooks.callers_of_main() is not None  # Otherwise a test or a notebook wants the results.
        if self.is_main:
            hydra_hooks.read_config_files_once()
            gc.freeze()  # Each collection, while composing and at the exit, would walk all of the program's torch.
        found = known or program.detect(hydra.task_function)
        if found.kind in ("file", "module"):
            found = dataclasses.replace(found, task=task_name(hydra.task_function))
        is_built_in = known is not None and not (request.app or request.script)
        self.source = Source(hydra.config, hydra.context.config_loader, found, is_built_in, origins)
        self._ancestry = Ancestry(request, self.source)
        self.sweeps = self._ancestry.sweeps  # The sweep is made so many times, once for each parent.
        self.say(self._ancestry.notes)
        if request.stage and request.code:
            self.launch_number = int(Path(request.code).name)

    def setting(self, key: str) -> Any:
        """Return a key that holds for the whole run. The others may refer to swept keys, and have no value yet."""
        return self._config.hydra.launcher.get(key, getattr(Settings, key))

    def say(self, notes: list[str]) -> None:
        for note in notes:
            if note not in self._notes_said:
                self._notes_said.add(note)
                Screen().say(note)

    def open(self, begin: Callable[[], None]) -> RunFolder:
        """Claim the folder and call `begin`. If either finds the folder taken, choose another where that is allowed."""
        try:
            self._open(begin)
        except claim.Taken:
            if not self._may_choose_folder():
                raise
            self.say([f"another run holds {RunFolder(self._folder())}, so this one takes a folder of its own"])
            self._set_folder(f"outputs/{self._name}/{lineage.TIMESTAMP}")
            self._open(begin)
        return self.run

    def lead_sweep(self) -> Lead | None:
        """Keep the right to add jobs between turns."""
        self._sweep = self.turn and claim.lead_sweep(self.turn)
        return self._sweep

    def take_turn(self) -> None:
        """Each submission ends a turn, so a later batch needs another."""
        if self.turn and self.turn.is_released:
            self.turn = ledger.lead(self.run)
        if self._sweep:
            self._sweep.renew()

    def end_turn(self) -> None:
        if self.turn:
            self.turn.release()

    def compose(self, points: Sequence[Sequence[str]], number_for: Numbering, together: int = 0) -> list[Planned]:
        planned = self._planner.plan(self._ancestry.spread(points), number_for, together)
        self._ancestry.check(planned)
        if self.launch_number is None:
            self.say(self._ancestry.changes_of_code(self._wanted()))
        return planned

    def accept(self, planned: list[Planned], is_sweep: bool) -> list[Planned]:
        """Have the backend check the jobs, and give them this command's program and code.

        A dry run ends here, and so does a launch that has to wait for other runs.
        """
        self.say(self._planner.notes)
        jobs = [each.job for each in planned]
        self.say(claim.warnings_about_folders(self.run, [job for job in jobs if not job.continues]))
        if self.setting("dry_run"):
            if obstacle := stages.obstacle(self._request.awaited):
                self.say([obstacle])
            if self._request.awaited and self._request.each:
                self.say(["the parents are not known yet, so that run's first job stands in for them"])
            dry_run.show(self.run, jobs, [each.arguments for each in planned], self._backend.preview(self.run, jobs))
            raise SystemExit(0)
        self._backend.check(self.run, jobs)
        if self.launch_number is None:
            self.launch_number = self._record_launch(jobs[0], is_sweep)
        if self._request.awaited:
            self._defer(planned, self.launch_number)
        jobs = [dataclasses.replace(job, launch=self.launch_number) for job in jobs]
        return [dataclasses.replace(each, job=job) for job, each in zip(jobs, planned, strict=True)]

    def submit(self, plan: steps.Plan, planned: list[Planned]) -> Submission:
        """Write what the newly `planned` jobs need before they start, and submit the plan. That ends the turn."""
        self.take_turn()
        assert self.turn
        with self.turn, contextlib.ExitStack() as until_submitted:
            with claim.given_up_on_error(self.turn):
                for each in planned:
                    self.turn.write(self.run.job_config(each.job.number), each.config)
                    self.turn.write(self.run.job_identity(each.job.number), each.identity)
                copies = self._ancestry.copies(self.run, [each.job for each in planned])
                self.say(until_submitted.enter_context(copies))
            if self._request.code:
                plan = dataclasses.replace(plan, has_todays_code=False)
            submission = steps.submit(plan, self.turn)
        if self._request.stage and not self._sweep and (waiters := leads.own(self.run, leads.Role.SWEEP)):
            waiters.release()
        return submission

    def _defer(self, planned: list[Planned], launch: int) -> NoReturn:
        """Record the launch as a stage. The identities let a later stage check its `${parent:KEY}` at once."""
        request, jobs = self._request, [each.job for each in planned]
        assert self.turn
        for each in planned:
            self.turn.write(self.run.job_identity(each.job.number), each.identity)
        known = [] if request.each or request.search else jobs
        points, dirs = [job.overrides for job in known], [job.dir for job in known]
        stage = Stage(request.awaited, launch, points, dirs, jobs[0].overrides, jobs[0].settings.notify)
        stage = dataclasses.replace(stage, created={path: RunFolder(path).read().created for path in request.awaited})
        waiting.record(self.turn, request, stage)
        raise claim.Deferred(self.turn, request.detach or self.setting("detach"))

    def _open(self, begin: Callable[[], None]) -> None:
        self.run = self._claim(path := self._folder())
        if self.run.path != path or self._may_choose_folder():
            self._set_folder(literal(self.run.path))
        with claim.given_up_on_error(self.turn):
            if self._request.stage:
                waiting.exit_unless_due(self.run)
            elif self._request.awaited and (self.run.job_numbers() or str(self.run.path) in self._request.awaited):
                raise claim.Taken(f"{self.run} holds a run, and a stage needs a new one. Use another hydra.sweep.dir.")
            self._planner = Planner(self.source, self.run, self._backend)
            begin()

    def _claim(self, path: Path) -> RunFolder:
        if self._request.into or self._request.stage:
            self.turn = None if self.setting("dry_run") else claim.join(RunFolder(path))
            return RunFolder(path)
        self._ancestry.require_apart_from(path)
        raw: Any = OmegaConf.to_container(self._config.hydra.sweep)
        mode = str(self._config.hydra.sweep.mode) if "mode" in raw else None
        if mode is not None and not re.fullmatch(r"(0o?)?[0-7]{1,4}", mode):
            raise Refused(f"hydra.sweep.mode is {mode}. Give the folder's permissions in octal, as in 750.")
        if not (is_timestamped := "${now:" in str(raw["dir"])):
            claim.require_free(RunFolder(path), self._name if self._may_choose_folder() else None)
        if self.setting("dry_run"):
            return next(claim.candidates(path, is_timestamped))
        self.turn = claim.claim(path, self._name, is_timestamped, self._request.words())
        if mode:
            self.turn.run.path.chmod(int(mode, 8))
        return self.turn.run

    def _folder(self) -> Path:
        try:
            with hydra_hooks.current_config(self._config):
                return Path(os.path.abspath(str(self._config.hydra.sweep.dir)))
        except ValueError as error:
            raise Refused(f"hydra.sweep.dir: {str(error).splitlines()[0]}. It cannot depend on a swept key.") from None

    def _set_folder(self, value: str) -> None:
        with read_write(self._config.hydra):
            self._config.hydra.sweep.dir = value

    def _may_choose_folder(self) -> bool:
        """Return whether the user has named the run, and only the program's config has named its folder."""
        given: Any = OmegaConf.to_container(self._config.hydra.overrides.hydra)
        return bool(self._request.name or self._request.experiment) and "hydra.sweep.dir" not in map(key_of, given)

    def _record_launch(self, job: Job, is_sweep: bool) -> int:
        found, hydra, is_for_later = self.source.program, self._hydra, self._wants_snapshot(job, is_sweep)
        code: snapshot.Snapshot | snapshot.Again | None
        if self._request.code:
            code, is_for_later = snapshot.Again(LaunchFolder(Path(self._request.code))), True
        else:
            code = self._todays_code(job, is_for_later)
        number = program.record(self.run, found, code, is_for_later, hydra.context, hydra.task_function)
        if key := scripts.written_from_environment(self._config):
            self._keep_private(f"{key} puts values from your environment into the run's files")
        named = [path for path in (self._request.after, self._request.each) if path]
        relatives.note(self.run, [*map(RunFolder, named), *(find.job_in(job)[0] for job in self._request.from_jobs)])
        find.remember(self.run)
        if (laptop := self._request.origin) and self.turn:
            arrival.note(laptop, self.turn, number)
        return number

    def _wants_snapshot(self, job: Job, is_sweep: bool) -> bool:
        if job.settings.snapshot != AUTO:
            return bool(job.settings.snapshot)
        may_start_later = is_sweep or job.settings.detach or job.settings.max_restarts or self._request.awaited
        return bool(may_start_later or self._request.origin) or not self._backend.starts_at_once(job)

    def _wanted(self) -> snapshot.Wanted:
        # A stage is composed again when it starts, so it also needs the configs that lie outside the project.
        sources = self._config.hydra.runtime.config_sources if self._request.awaited else []
        folders = [source.path.removeprefix("file://") for source in sources if source.schema == "file"]
        overrides: Any = OmegaConf.to_container(self._config.hydra.overrides)
        words = [*overrides["task"], *overrides["hydra"], f"--config-name={self._config.hydra.job.config_name}"]
        words += filter(None, [self._request.experiment])
        return snapshot.Wanted(words, self._request.origin.sent if self._request.origin else [], folders)

    def _todays_code(self, job: Job, is_for_later: bool) -> snapshot.Snapshot | None:
        """A job that starts at once goes without a snapshot that cannot be had."""
        if job.settings.snapshot is False:
            return None
        try:
            code = snapshot.survey(self.source.program, job.settings.snapshot_max_mb, self._wanted(), is_for_later)
        except (Refused, OSError) as error:
            if not is_for_later:
                return None
            if isinstance(error, FileNotFoundError):
                raise Refused(f"{error.filename} was removed while the code was being copied. Launch again.") from None
            raise
        self.say(code.notes if is_for_later else [])
        for path in (path for contents in code.roots.values() for path in sorted(contents.private)):
            if path.suffix in (".yaml", ".yml", ".txt"):  # It gets into the composed config, and so into Hydra's files.
                self._keep_private(f"only you can read {shown(path)}")
        return code

    def _keep_private(self, reason: str) -> None:
        """Close the run's folder to others, unless its permissions were asked for."""
        if self._config.hydra.sweep.get("mode") is None and self.run.path.stat().st_mode & 0o077:
            self.run.path.chmod(0o700)
            self.say([f"{reason}, so only you can read {self.run}. hydra.sweep.mode=755 opens it"])
