"""The launcher that Hydra's sweeper is given. It plans the sweep, or each batch of it, and has that carried out."""

import dataclasses
import os
import pickle
from collections.abc import Mapping, Sequence

from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

from orchestrate import optional
from orchestrate.backends import control
from orchestrate.backends.protocol import Backend, WarmStart
from orchestrate.backends.submitit_job import QueuedJob
from orchestrate.console import endings
from orchestrate.launch import claim, compose, submit, sweep_callbacks
from orchestrate.launch.compose import Planned, counting_from
from orchestrate.launch.hydra import callbacks, hydra_hooks
from orchestrate.launch.pipeline import FromHydra, Launch
from orchestrate.launch.request import LaunchRequest
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Program, State, Verdict
from orchestrate.util.errors import Refused, exit_on_refusal


class SweepLauncher:
    """Serves one run. The sweeper calls `setup` once, and `launch` for each batch."""

    def __init__(
        self,
        request: LaunchRequest,
        backend: Backend,
        known: Program | None = None,
        origins: Mapping[str, str] | None = None,
    ) -> None:
        self.run: RunFolder | None = None
        self.was_set_up = False
        self._request = request
        self._backend = backend
        self._known = known
        self._origins = origins or {}
        self._planned: list[Planned] | None = None  # A basic sweep is planned whole, before the sweeper starts.
        self._growth: optional.studies.Growth | None = None

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.was_set_up = True
        with exit_on_refusal():
            hydra = FromHydra(hydra_context, task_function, config)
            self._launch = launch = Launch(self._request, self._backend, self._known, self._origins, hydra)
            points = self._points(config)
            self._is_sweep = points is None or len(points) * launch.study.sweeps > 1 or bool(self._request.into)
            if self._request.target.is_app and not self._is_sweep:
                callbacks.mark_as_single_run(hydra_context)
            self.run = launch.open(lambda: self._begin(points))

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        launch = self._launch
        with exit_on_refusal():
            if self._planned is None:
                launch.take_lock()
                planned = self._plan(job_overrides, initial_job_idx)
            elif launch.is_main:
                # `@hydra.main` discards the results, and the basic sweeper would stop at a batch with a failure.
                whole = self._planned
                self._planned = []
                self._run_whole_sweep(whole)
                return [JobReturn(overrides, status=JobStatus.COMPLETED) for overrides in job_overrides]
            else:
                planned = self._planned[initial_job_idx : initial_job_idx + len(job_overrides)]
            return self._run_batch(planned)

    def _points(self, config: DictConfig) -> list[list[str]] | None:
        """Return the overrides of each job, or None where a sweeper will choose them as it goes."""
        launch = self._launch
        is_basic = hydra_hooks.is_basic_sweeper(config.hydra.sweeper._target_)
        if launch.setting("detach") and not is_basic:
            raise Refused("this sweeper needs each batch's results, so it cannot detach. Run it under nohup.")
        if self._request.earlier_runs and not is_basic:
            raise Refused("--into, --from, --after and --each need to know their jobs. Add hydra/sweeper=basic.")
        if not (launch.setting("dry_run") or self._request.stage.awaited):
            warm = OmegaConf.select(config, "hydra.launcher.warm_start", throw_on_resolution_failure=False)
            self._backend.prepare(None if warm is False else WarmStart(launch.source.program))
        if self._request.debug_job is not None:
            return [compose.point_to_debug(config, launch.source.loader, self._request.debug_job)]
        if not is_basic:
            return None
        return compose.sweep_points(config, launch.source.loader, launch.setting("max_jobs"), launch.study.sweeps)

    def _begin(self, points: list[list[str]] | None) -> None:
        """Check all of a basic sweep before the sweeper writes in the folder."""
        if points is None:
            self._launch.lock_sweep()
        else:
            self._planned = self._plan_growth(points) if self._request.into else self._plan(points, 0)
            hydra_hooks.skip_sweeper_check()

    def _plan(self, points: Sequence[Sequence[str]], first_number: int) -> list[Planned]:
        def review(planned: list[Planned]) -> list[Planned]:
            claim.require_same_jobs(self._launch.run, planned)
            return planned

        return self._launch.plan(points, counting_from(first_number), self._is_sweep, review)

    def _plan_growth(self, points: list[list[str]]) -> list[Planned]:
        launch = self._launch
        run = self._launch.run
        statuses = control.reconcile(run) if launch.lock else control.survey(run)
        self._growth = growth = optional.studies.Growth(run, statuses, self._backend.runs_on_this_machine)

        def review(planned: list[Planned]) -> list[Planned]:
            planned = growth.fitted(planned)
            launch.say(growth.notes(planned, launch.setting("dry_run")))
            return planned

        return launch.plan(points, growth.number_for, self._is_sweep, review)

    def _run_whole_sweep(self, planned: list[Planned]) -> None:
        """Exit with 1 if a job does not complete. Otherwise Hydra fires `on_multirun_end` next, or a driver will."""
        if planned and self._growth:
            planned = self._growth.without_those_begun(planned)
        if not planned:
            self._launch.release_lock()
            return
        batch = self._batch(planned)
        hydra = self._launch.hydra
        launch = batch.run.launch(batch.jobs[0].launch)
        is_attached = not self._launch.setting("detach")
        has_callback = self._launch.source.program.kind != "script" and callbacks.wants_sweep_end(hydra.context)
        if has_callback:
            sweep_callbacks.expect(launch, hydra.config, [job.number for job in batch.jobs], is_attached)
        submission = self._launch.submit(batch, planned)
        if not is_attached:
            submit.detach(batch, submission)
        elif not submit.all_completed(submit.follow(batch, submission)):
            raise SystemExit(1)
        if has_callback and is_attached and sweep_callbacks.claim(launch):
            self._load_callbacks(batch)
        elif has_callback:
            callbacks.skip_sweep_end(hydra.context)

    def _run_batch(self, planned: list[Planned]) -> list[JobReturn]:
        if not planned:
            self._launch.release_lock()
            return []
        batch = self._batch(planned)
        submission = self._launch.submit(batch, planned)
        verdicts = submit.follow(batch, submission)
        self._load_callbacks(batch)
        returns = []
        for each in planned:
            handle = submission.handles[each.job.number]
            verdict = verdicts[each.job.number]
            returns.append(_job_return(batch.run, each, handle, verdict, own_exception=not self._launch.is_main))
        return returns

    def _batch(self, planned: list[Planned]) -> submit.Batch:
        jobs = [each.job for each in planned]
        batch = submit.Batch(self._launch.run, self._backend, jobs, self._is_sweep, is_whole=self._planned is not None)
        return dataclasses.replace(batch, is_debugged=self._request.debug_job is not None)

    def _load_callbacks(self, batch: submit.Batch) -> None:
        callbacks.load_shared_state(self._launch.hydra.context, batch.run.launch(batch.jobs[0].launch))


class JobFailed(CompactHydraException):
    """A sweeper gets this for a job that did not complete. Hydra prints it without a traceback."""


def _job_return(
    run: RunFolder, planned: Planned, handle: QueuedJob, verdict: Verdict, own_exception: bool
) -> JobReturn:
    """With `own_exception`, a failure of rank 0 holds what it raised, for a caller that will catch it."""
    job = planned.job
    folder = run.attempts_of(job)[-1]
    attempt = folder.read()
    config = pickle.loads(planned.config)[0]
    dir = os.path.normpath(run.path / (attempt.dir if attempt else job.dir))
    with open_dict(config):
        config.hydra.job.id = attempt.id if attempt else None
        config.hydra.runtime.output_dir = dir
        hydra_cfg = hydra_hooks.split_off_hydra(config)
    returned = JobReturn(working_dir=dir, task_name=hydra_cfg.hydra.job.name, status=JobStatus.COMPLETED)
    returned.return_value = verdict.result
    try:
        returned = handle.returned() or returned
    except Exception as error:  # A class cannot be rebuilt here.
        if verdict.state is State.COMPLETED:
            returned.status = JobStatus.FAILED
            returned.return_value = JobFailed(f"the result of job {job.number} cannot be read: {error}")
    own_error = returned.status is JobStatus.FAILED and verdict.failure and verdict.failure.rank == 0
    if verdict.state is not State.COMPLETED and not (own_exception and own_error):
        returned = JobReturn(None, None, None, returned.working_dir, returned.task_name, JobStatus.FAILED)
        returned.return_value = JobFailed(endings.headline(job, verdict))
    return dataclasses.replace(returned, overrides=job.overrides, cfg=config, hydra_cfg=hydra_cfg)
