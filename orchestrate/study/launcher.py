"""The launcher that Hydra's sweeper is given. It plans the sweep, or each batch of it, and has that carried out."""

import dataclasses
from collections.abc import Mapping, Sequence

from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from orchestrate.backends import control
from orchestrate.backends.protocol import Backend, Submission
from orchestrate.hydra import hydra_hooks
from orchestrate.plan import claim, sweep
from orchestrate.plan.jobs import Planned, counting_from
from orchestrate.plan.request import Request
from orchestrate.rank import opening
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Program, Verdict
from orchestrate.study import job_returns, steps
from orchestrate.study.growing import Growth
from orchestrate.study.intake import FromHydra, Intake
from orchestrate.util.errors import Refused, exit_on_refusal


class SweepLauncher:
    """It serves one run. The sweeper calls `setup` once, and `launch` for each batch."""

    def __init__(
        self, request: Request, backend: Backend, known: Program | None = None, origins: Mapping[str, str] | None = None
    ) -> None:
        """The command knows the program and the origin of each key. The plugin does not."""
        self.run: RunFolder | None = None
        self.was_set_up = False
        self._request, self._backend, self._known, self._origins = request, backend, known, origins or {}
        self._planned: list[Planned] | None = None  # A basic sweep is planned whole, before the sweeper starts.
        self._growth: Growth | None = None
        self._submission = Submission([])  # This is the latest batch.

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.was_set_up = True
        with exit_on_refusal():
            hydras = FromHydra(hydra_context, task_function, config)
            self._intake = intake = Intake(self._request, self._backend, self._known, self._origins, hydras)
            points = self._points(config)
            self._is_sweep = points is None or len(points) * intake.sweeps > 1 or bool(self._request.into)
            if self._request.app and not self._is_sweep:
                hydra_hooks.mark_as_single_run(hydra_context)
            self.run = intake.open(lambda: self._begin(points))

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        intake = self._intake
        with exit_on_refusal():
            if self._planned is None:
                intake.take_turn()
                planned = self._plan(job_overrides, initial_job_idx)
            elif intake.is_main:
                # `@hydra.main` discards the results, and the basic sweeper would stop at a batch with a failure.
                whole, self._planned = self._planned, []
                if not steps.all_completed(self._carry_out(whole, intake.setting("detach"))):
                    raise SystemExit(1)
                return [JobReturn(overrides, status=JobStatus.COMPLETED) for overrides in job_overrides]
            else:
                planned = self._planned[initial_job_idx : initial_job_idx + len(job_overrides)]
            verdicts = self._carry_out(planned, detach=False)
            ended = [(each, self._submission.handles[each.job.number], verdicts[each.job.number]) for each in planned]
            return [job_returns.of(intake.run, *each, own_exception=not intake.is_main) for each in ended]

    def _points(self, config: DictConfig) -> list[list[str]] | None:
        """Return the overrides of each job, or None where a sweeper will choose them as it goes."""
        intake, is_basic = self._intake, hydra_hooks.is_basic_sweeper(config.hydra.sweeper._target_)
        if intake.setting("detach") and not is_basic:
            raise Refused("this sweeper needs each batch's results, so it cannot detach. Run it under nohup.")
        request = self._request
        if (request.into or request.from_jobs or request.after or request.each) and not is_basic:
            raise Refused("--into, --from, --after and --each need to know their jobs. Add hydra/sweeper=basic.")
        if not (intake.setting("dry_run") or request.awaited):
            warm = OmegaConf.select(config, "hydra.launcher.warm_start", throw_on_resolution_failure=False)
            self._backend.prepare(warm is not False and opening.gains_from_warm_torch(intake.source.program))
        return (
            sweep.points(config, intake.source.loader, intake.setting("max_jobs"), intake.sweeps) if is_basic else None
        )

    def _begin(self, points: list[list[str]] | None) -> None:
        """Check all of a basic sweep before the sweeper writes in the folder."""
        if points is None:
            self._intake.lead_sweep()
        else:
            self._planned = self._plan_growth(points) if self._request.into else self._plan(points, 0)
            hydra_hooks.skip_sweeper_check()

    def _plan(self, points: Sequence[Sequence[str]], first_number: int) -> list[Planned]:
        planned = self._intake.compose(points, counting_from(first_number))
        claim.require_same_jobs(self._intake.run, planned)
        return self._intake.accept(planned, self._is_sweep)

    def _plan_growth(self, points: list[list[str]]) -> list[Planned]:
        intake, run = self._intake, self._intake.run
        statuses = control.reconcile(run) if intake.turn else control.survey(run)
        self._growth = growth = Growth(run, statuses, self._backend.runs_on_this_machine)
        planned = growth.fitted(intake.compose(points, growth.number_for))
        intake.say(growth.notes(planned))
        return intake.accept(planned, is_sweep=True) if planned else []

    def _carry_out(self, planned: list[Planned], detach: bool) -> dict[int, Verdict]:
        if planned and self._growth:
            planned = self._growth.without_those_begun(planned)
        if not planned:
            self._intake.end_turn()
            return {}
        plan = steps.Plan(self._intake.run, self._backend, [each.job for each in planned], self._is_sweep, detach)
        plan = dataclasses.replace(plan, is_whole=self._planned is not None, is_from_api=self._request.is_from_api)
        self._submission = self._intake.submit(plan, planned)
        return steps.see_through(plan, self._submission)
