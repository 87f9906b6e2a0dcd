"""The sweeper for `--search`, which takes the place of Hydra's. It leads the search, or adds trials to a live one."""

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from orchestrate import backends
from orchestrate.backends import control
from orchestrate.backends.protocol import Backend, Submission
from orchestrate.console import report
from orchestrate.console.screen import Screen
from orchestrate.plan import claim, sweep
from orchestrate.plan.jobs import Planned, counting_from
from orchestrate.plan.request import PRUNERS, Request, Resumption, SearchRequest
from orchestrate.plan.space import Space
from orchestrate.runs import files, leads
from orchestrate.runs.folder import RunFolder, shown
from orchestrate.runs.leads import Lead, Role
from orchestrate.runs.records import Job, Program, Search
from orchestrate.runs.status import JobStatus
from orchestrate.study import resuming, steps
from orchestrate.study.intake import FromHydra, Intake
from orchestrate.study.search.loop import SearchLoop
from orchestrate.study.search.trials import Trials
from orchestrate.util.errors import Refused, exit_on_refusal
from orchestrate.util.words import command_name


class SearchSweeper:
    def __init__(
        self,
        request: Request,
        backend: Backend,
        known: Program,
        origins: Mapping[str, str],
        on_started: Callable[[RunFolder], None],
    ) -> None:
        """A detached command returns when `on_started` is called."""
        self.run: RunFolder | None = None
        self.was_set_up = False
        self._request, self._backend, self._known, self._origins = request, backend, known, origins
        self._on_started = on_started
        self._loop: SearchLoop | None = None  # There is none where another command leads the search.
        self._submission = Submission([])
        self._has_todays_code = not request.resumption or request.resumption.current_code

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.was_set_up = True
        with exit_on_refusal():
            hydras = FromHydra(hydra_context, task_function, config)
            self._intake = Intake(self._request, self._backend, self._known, self._origins, hydras)
            if self._intake.setting("detach"):
                raise Refused("a search does not heed hydra.launcher.detach. Set it to false, and give --detach.")
            self._space = Space(sweep.parsed(config, hydra_context.config_loader))
            self.run = self._intake.open(self._begin)

    def sweep(self, arguments: list[str]) -> None:
        """Run the trials. Exit with 1 if one does not complete, or none has a value."""
        with exit_on_refusal():
            if self._loop is None:
                self._on_started(self._intake.run)
            elif not self._follow(self._intake.run, self._loop):
                raise SystemExit(1)

    def _begin(self) -> None:
        """This runs within the turn, so no other command changes the search between our reading and writing it."""
        intake, run, request = self._intake, self._intake.run, self._request
        if run.job_numbers() and not request.into:
            raise claim.Taken(f"{run} holds a run. Use --into to add trials to it, or another hydra.sweep.dir.")
        assert request.search
        typed: Any = OmegaConf.to_container(intake.source.master.hydra.overrides.task)
        earlier = run.search() if request.into else None
        search = _search_of(request.search, earlier, typed)
        if search.trials > (limit := intake.setting("max_jobs")):
            raise Refused(f"the search has more than {limit:,} trials. Raise hydra.launcher.max_jobs.")
        if earlier and intake.turn and not request.resumption and leads.holder(run, Role.SWEEP):
            self._add_to_live_search(intake.turn, earlier, search)
        else:
            self._lead(run, search)
        intake.end_turn()

    def _add_to_live_search(self, turn: Lead, earlier: Search, search: Search) -> None:
        if replace(search, trials=0) != replace(earlier, trials=0):
            raise Refused(f"the search in {turn.run} is live, so only its number of trials can change.")
        if files.is_listed(turn.run.search_cancel_request):
            raise Refused(f"the search in {turn.run} is being cancelled. `wait` for it, and then add the trials.")
        turn.write(turn.run.search_record, search)
        follow = f"Follow it: {command_name()} logs -f {turn.run}"
        self._intake.say([f"the search is live, and now has {search.trials} trials. {follow}"])

    def _lead(self, run: RunFolder, search: Search) -> None:
        intake, self._count = self._intake, search.trials
        lead = intake.lead_sweep()
        if not self._has_todays_code:
            intake.launch_number = search.launch
        if intake.setting("dry_run"):
            intake.say(["the search has chosen nothing yet: these jobs are the corners of its space"])
        corners = [each.job for each in self._plan(self._space.corners())]
        assert lead and intake.turn
        search = replace(search, launch=corners[0].launch)
        if files.is_listed(run.study) and not run.search():
            raise claim.Taken(f"{shown(run.study)} is not this run's. Move it away, or use another hydra.sweep.dir.")
        if not run.job_numbers():  # A search that was killed before its first trial may have had another aim.
            run.study.unlink(missing_ok=True)
        trials = Trials(lead, search, self._space.distributions)
        run.search_cancel_request.unlink(missing_ok=True)
        intake.turn.write(run.search_record, search)
        self._slots = max(map(self._backend.slots, corners))
        self._loop = SearchLoop(lead, search, trials, self._slots, functools.partial(self._start_trial, trials))
        self._take_over(run, trials, self._loop)

    def _follow(self, run: RunFolder, loop: SearchLoop) -> bool:
        loop.fill(screen := Screen())
        screen.say(f"searching {self._count} trials, {self._slots} at a time (hydra.launcher.array_parallelism)")
        self._on_started(run)
        verdicts = {}
        if loop.jobs:
            plan = steps.Plan(run, self._backend, loop.jobs, is_sweep=True, shows_output=not self._request.detach)
            verdicts = steps.follow(plan, self._submission, loop.each_round)
        if loop.is_hopeless:
            screen.say("the search was ended early, as all its trials so far have failed", alarm=True)
        best = report.best_of_search(run, report.rows(run))
        screen.say(best or "no trial of the search has a value", alarm=not best)
        return bool(best) and steps.all_completed(verdicts) and not loop.was_cancelled

    def _take_over(self, run: RunFolder, trials: Trials, loop: SearchLoop) -> None:
        """Deal with the trials that an earlier leader has left: ended unseen, still live, or to be resumed."""
        again, statuses = [], control.reconcile(run)
        while any(each.job.trial in trials.unfinished and _ends_with_its_launcher(each) for each in statuses):
            self._intake.say(["waiting for the earlier launcher's trials to stop"])
            time.sleep(0.2)
            statuses = control.reconcile(run)
        for number in trials.unfinished - {each.job.trial for each in statuses}:  # It was never submitted.
            trials.finish(number, None, [], is_pruned=False)
        for each in statuses:
            is_open = each.job.trial in trials.unfinished
            can_move = is_open and self._backend.runs_on_this_machine and control.can_move_here(each)
            if can_move and control.move_here(run, each):
                again.append(each.job)
            elif each.verdict is None and is_open:
                loop.watch(each.job)
            elif each.verdict and each.state.is_done and is_open:
                loop.finish(each.job, each.verdict, Screen())
            elif each.verdict and not each.state.is_done and (is_open or self._request.resumption):
                again.append(each.job)
        if again:
            request = self._request.resumption or Resumption(None, self._backend.name)
            for job in self._submit(resuming.prepared(run, again, request, self._backend), []):
                loop.watch(job)

    def _plan(self, points: list[list[str]]) -> list[Planned]:
        numbers = counting_from(len(self._intake.run.job_numbers()))
        return self._intake.accept(self._intake.compose(points, numbers, self._count), is_sweep=True)

    def _start_trial(self, trials: Trials, turn: Lead) -> Job:
        self._intake.turn = turn
        trial, values = trials.ask(len(turn.run.job_numbers()))
        try:
            (planned,) = self._plan([self._space.point(values)])
            return self._submit([replace(planned.job, trial=trial)], [planned])[0]
        except Refused:
            trials.finish(trial, None, [], is_pruned=False)
            raise

    def _submit(self, jobs: list[Job], new: list[Planned]) -> list[Job]:
        plan = steps.Plan(self._intake.run, self._backend, jobs, is_sweep=True, has_todays_code=self._has_todays_code)
        self._submission = self._intake.submit(plan, new)
        return self._submission.jobs


def _ends_with_its_launcher(found: JobStatus) -> bool:
    is_local = found.state.live and backends.create(found.job.backend).runs_on_this_machine
    return bool(is_local and found.job.owner and found.job.owner.alive() is not None)


def _search_of(asked: SearchRequest, earlier: Search | None, overrides: list[str]) -> Search:
    metric = asked.maximize or asked.minimize
    if asked.maximize and asked.minimize:
        raise Refused("give only one of --maximize and --minimize.")
    if asked.pruner not in (None, *PRUNERS):
        raise Refused(f"there is no pruner {asked.pruner!r}. Choose from: {', '.join(PRUNERS)}.")
    if earlier and metric and (metric, bool(asked.maximize)) != (earlier.metric, earlier.maximizes):
        aim = f"--{'maximize' if earlier.maximizes else 'minimize'} {earlier.metric}"
        raise Refused(f"that run's search has {aim}. Keep that, or start a new search.")
    if not (earlier or metric):
        raise Refused("--search needs an aim. Add --maximize METRIC or --minimize METRIC.")
    base = earlier or Search(str(metric), bool(asked.maximize), 0, PRUNERS[0], 0, [])
    seed = base.seed if asked.seed is None else asked.seed
    return replace(
        base, trials=base.trials + asked.trials, pruner=asked.pruner or base.pruner, seed=seed, overrides=overrides
    )
