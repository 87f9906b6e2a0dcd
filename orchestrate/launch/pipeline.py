"""A launch, from top to bottom: request, compose, check, snapshot, submit.

Hydra calls its launcher twice, once before it writes in the run folder and once after. So `plan` does all up to the
snapshot, and `submit` the rest. A sweeper that chooses jobs as results come in repeats both for each batch.
"""

import contextlib
import dataclasses
import gc
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from orchestrate import optional
from orchestrate.backends import stage_status
from orchestrate.backends.protocol import Backend, Submission
from orchestrate.console import tables
from orchestrate.console.screen import Screen
from orchestrate.job.rank.program import task_name
from orchestrate.launch import claim, dry_run, forecast, program, record, stage, submit
from orchestrate.launch.compose import Numbering, Planned, Planner, Source, Study
from orchestrate.launch.folder_choice import FolderChoice
from orchestrate.launch.hydra import hydra_hooks
from orchestrate.launch.request import LaunchRequest, PlanIsReady
from orchestrate.runs import find, ledger, locks, parentage
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.locks import Lock
from orchestrate.runs.records import Job, Program
from orchestrate.runs.settings import Settings


@dataclasses.dataclass(frozen=True)
class FromHydra:
    """What Hydra gives to a launcher, and to a sweeper."""

    context: HydraContext
    task_function: TaskFunction
    config: DictConfig


class Launch:
    """One command's jobs on their way into a run. Call `open` once, and then `plan` and `submit` for each batch."""

    run: RunFolder

    # 1. The request

    def __init__(
        self,
        request: LaunchRequest,
        backend: Backend,
        known: Program | None,
        origins: Mapping[str, str],
        hydra: FromHydra,
    ) -> None:
        """The command knows the program, and where each override was written. The plugin knows neither."""
        self.hydra = hydra
        self.lock: Lock | None = None  # A dry run has none.
        self.number: int | None = None  # The launch's number in its run, once it has its snapshot.
        self.is_main = hydra_hooks.callers_of_main() is not None  # Otherwise a test or a notebook wants the results.
        self._request = request
        self._backend = backend
        self._name = request.run_name() if known else str(hydra.config.hydra.job.name)
        self._sweep_lock: Lock | None = None
        self._notes_said: list[str] = []
        if self.is_main:
            hydra_hooks.read_config_files_once()
            gc.freeze()  # Each collection, while composing and at the exit, would walk all of the program's torch.
        if request.stage.folder and request.target.snapshot:  # A stage has taken its snapshot before its wait.
            self.number = int(Path(request.target.snapshot).name)

        found = known or program.detect(hydra.task_function)
        if found.kind in ("file", "module"):
            found = dataclasses.replace(found, task=task_name(hydra.task_function))
        is_built_in = known is not None and request.target.is_built_in
        self.source = Source(hydra.config, hydra.context.config_loader, found, is_built_in, origins)
        self.study = optional.studies.Ancestry(request, self.source) if request.earlier_runs else Study()
        self.say(self.study.notes)

    def open(self, begin: Callable[[], None]) -> RunFolder:
        """Claim a run folder and call `begin`. If either finds the folder taken, choose another where that may be."""
        choice = FolderChoice(self._request, self._name, self.hydra.config, self.setting("dry_run"), self.study)
        try:
            self._open(choice, begin)
        except claim.Taken:
            if not choice.is_ours():
                raise
            self.say([f"another run holds {RunFolder(choice.path())}, so this one takes a folder of its own"])
            choice.fall_back()
            self._open(choice, begin)
        return self.run

    def _open(self, choice: FolderChoice, begin: Callable[[], None]) -> None:
        self.run, self.lock = choice.claim()
        with claim.given_up_on_error(self.lock):
            choice.require_usable(self.run)
            self._planner = Planner(self.source, self.run, self._backend)
            begin()

    def plan(
        self,
        sweep: Sequence[Sequence[str]],
        number_for: Numbering,
        is_sweep: bool,
        review: Callable[[list[Planned]], list[Planned]] = list,
        together: int = 0,
    ) -> list[Planned]:
        """Return the jobs of these points, ready to be submitted. `review` may refuse or change them once composed."""
        planned = review(self._compose(sweep, number_for, together))
        if not planned and self._request.as_json:
            self._end_with_plan([])
        if not planned:
            return []
        self._check(planned)
        if self.number is None:
            self.number = self._snapshot(planned[0].job, is_sweep)
        if self._request.stage.awaited:
            self._defer(planned, self.number)
        return [dataclasses.replace(each, job=dataclasses.replace(each.job, launch=self.number)) for each in planned]

    # 2. Compose

    def _compose(self, sweep: Sequence[Sequence[str]], number_for: Numbering, together: int) -> list[Planned]:
        planned = self._planner.plan(self.study.points(sweep), number_for, together)
        self.study.check(planned)
        if self.number is None:
            self.say(self.study.changes_of_code(record.wanted_by(self._request, self.hydra.config)))
        return planned

    # 3. Check

    def _check(self, planned: list[Planned]) -> None:
        """Have the backend check the jobs. A dry run ends here."""
        jobs = [each.job for each in planned]
        self.say(self._planner.notes)
        self.say(claim.warnings_about_folders(self.run, [job for job in jobs if not job.continues]))
        if not self.setting("dry_run"):
            self._backend.check(self.run, jobs)
            return
        if obstacle := stage_status.obstacle(self._request.stage.awaited):
            self.say([obstacle])
        if self._request.stage.awaited and self._request.stage.each:
            self.say(["the parents are not known yet, so that run's first job stands in for them"])
        previews = self._backend.preview(self.run, jobs)
        if not self._request.as_json:
            tables.print_dry_run(self.run, jobs, [each.arguments for each in planned], previews)
        if reason := forecast.why_cold(jobs[0], self.source.program, self._backend):
            self.say([f"its ranks would start cold, and each import torch by itself: {reason}"])
        if self._request.as_json:
            self._end_with_plan(planned)
        raise SystemExit(0)

    def _end_with_plan(self, planned: list[Planned]) -> NoReturn:
        plan = dry_run.describe(self._request, self.run, planned, self._backend)
        raise PlanIsReady(plan | {"notes": self._notes_said})

    # 4. Snapshot

    def _snapshot(self, job: Job, is_sweep: bool) -> int:
        """Record the program with its code, and return the number of this launch."""
        request = self._request
        hydra = self.hydra
        may_start_later = is_sweep or job.settings.detach or job.settings.max_restarts or request.stage.awaited
        code = record.choose_code(
            request,
            self.source.program,
            job.settings,
            hydra.config,
            starts_at_once=lambda: not (may_start_later or request.origin) and self._backend.starts_at_once(job),
        )
        self.say(code.notes)
        self.say(record.keep_private(self.run, code, hydra.config))
        number = record.write(self.run, self.source.program, code, hydra.context, hydra.task_function)
        parents_runs = [find.job_in(parent)[0] for parent in request.branch.jobs]
        parentage.note_earlier_runs(self.run, [*map(RunFolder, request.stage.runs), *parents_runs])
        find.remember(self.run)
        if request.origin and self.lock:
            optional.remote.note_snapshot(request.origin, self.lock, number)
        return number

    def _defer(self, planned: list[Planned], number: int) -> None:
        """A launch that has to wait ends here. The identities let a later stage check its `${parent:KEY}` at once."""
        assert self.lock
        for each in planned:
            self.lock.write(self.run.job_identity(each.job.number), each.identity)
        detach = self._request.detach or self.setting("detach")
        stage.defer(self.lock, self._request, [each.job for each in planned], number, detach)

    # 5. Submit

    def submit(self, batch: submit.Batch, new: list[Planned]) -> Submission:
        """Write what the `new` jobs need before they start, and submit the batch. That releases the lock."""
        self.take_lock()
        assert self.lock
        with self.lock, contextlib.ExitStack() as until_submitted:
            with claim.given_up_on_error(self.lock):
                for each in new:
                    self.lock.write(self.run.job_config(each.job.number), each.config)
                    self.lock.write(self.run.job_identity(each.job.number), each.identity)
                copies = self.study.copies(self.run, [each.job for each in new])
                self.say(until_submitted.enter_context(copies))
            submission = submit.submit(batch, self.lock)
        if self._request.origin:
            optional.remote.note_jobs()
        if self._request.stage.folder and not self._sweep_lock:  # The stage has held it while it waited.
            locks.release_own(self.run, locks.Role.SWEEP)
        return submission

    # Locks, settings and notes

    def lock_sweep(self) -> Lock | None:
        """Keep the right to add jobs between batches."""
        self._sweep_lock = self.lock and claim.lock_sweep(self.lock)
        return self._sweep_lock

    def take_lock(self) -> None:
        """Each submission releases the run's lock, so a later batch needs it again."""
        if self.lock and self.lock.is_released:
            self.lock = ledger.lock_run(self.run)
        if self._sweep_lock:
            self._sweep_lock.renew()

    def release_lock(self) -> None:
        if self.lock:
            self.lock.release()

    def setting(self, key: str) -> Any:
        """Return a setting that holds for the whole run. The others may refer to swept keys, and have no value yet."""
        return self.hydra.config.hydra.launcher.get(key, getattr(Settings, key))

    def say(self, notes: Sequence[str]) -> None:
        for note in notes:
            if note not in self._notes_said:
                self._notes_said.append(note)
                Screen().say(note)
