"""The sweeper for `--search`, which takes the place of Hydra's. It leads the search, or adds trials to a live one."""

import functools
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from orchestrate import backends
from orchestrate.backends import control
from orchestrate.backends.protocol import Backend, Submission
from orchestrate.console import report
from orchestrate.console.screen import Screen
from orchestrate.launch import claim, compose, drivers, resume, submit
from orchestrate.launch.compose import Planned, counting_from
from orchestrate.launch.hydra import callbacks
from orchestrate.launch.pipeline import FromHydra, Launch
from orchestrate.launch.request import PRUNERS, LaunchRequest, ResumeRequest, SearchRequest
from orchestrate.runs import files, locks
from orchestrate.runs.folder import RunFolder, shown
from orchestrate.runs.locks import Lock, Role
from orchestrate.runs.records import Job, Program, Search
from orchestrate.runs.status import JobStatus
from orchestrate.studies.search.loop import SearchLoop
from orchestrate.studies.search.space import Space
from orchestrate.studies.search.trials import Trials
from orchestrate.util.errors import Refused, exit_on_refusal
from orchestrate.util.words import command_name


class SearchSweeper:
    def __init__(self, request: LaunchRequest, backend: Backend, known: Program, origins: Mapping[str, str]) -> None:
        assert request.search
        self.run: RunFolder | None = None
        self.was_set_up = False
        self._request = request
        self._asked = request.search
        self._backend = backend
        self._known = known
        self._origins = origins
        self._loop: SearchLoop | None = None  # None where another process leads the search.
        self._submission = Submission([])

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.was_set_up = True
        with exit_on_refusal():
            hydras = FromHydra(hydra_context, task_function, config)
            self._launch = Launch(self._request, self._backend, self._known, self._origins, hydras)
            if self._launch.setting("detach"):
                raise Refused("a search does not support hydra.launcher.detach. Set it to false, and give --detach.")
            self._space = Space(compose.sweep_overrides(config, hydra_context.config_loader))
            self.run = self._launch.open(self._begin)

    def sweep(self, arguments: list[str]) -> None:
        """Run the trials. Exit with 1 if one does not complete, or none has a value."""
        with exit_on_refusal():
            if self._loop is None:
                _let_command_return(self._launch.run)
            elif not self._follow(self._launch.run, self._loop):
                raise SystemExit(1)

    def _begin(self) -> None:
        """Runs under the run's lock, so no other command changes the search between our reading and writing it."""
        launch = self._launch
        run = self._launch.run
        request = self._request
        if run.job_numbers() and not request.into:
            raise claim.Taken(f"{run} holds a run. Use --into to add trials to it, or another hydra.sweep.dir.")
        typed: Any = OmegaConf.to_container(launch.source.master.hydra.overrides.task)
        earlier = run.search() if request.into else None
        search = _search_of(self._asked, earlier, typed)
        if search.trials > (limit := launch.setting("max_jobs")):
            raise Refused(f"the search has more than {limit:,} trials. Raise hydra.launcher.max_jobs.")
        if earlier and launch.lock and not self._asked.resume and locks.holder(run, Role.SWEEP):
            self._add_to_live_search(launch.lock, earlier, search)
        else:
            self._lead(run, search)
        launch.release_lock()

    def _add_to_live_search(self, lock: Lock, earlier: Search, search: Search) -> None:
        if replace(search, trials=0) != replace(earlier, trials=0):
            raise Refused(f"the search in {lock.run} is live, so only its number of trials can change.")
        if lock.run.takes_no_more_jobs():
            raise Refused(f"the search in {lock.run} is being cancelled. `wait` for it, and then add the trials.")
        lock.write(lock.run.search_record, search)
        follow = f"Follow it: {command_name()} logs -f {lock.run}"
        self._launch.say([f"the search is live, and now has {search.trials} trials. {follow}"])

    def _lead(self, run: RunFolder, search: Search) -> None:
        launch = self._launch
        self._count = search.trials
        sweep_lock = launch.lock_sweep()
        if self._asked.resume and not self._asked.resume.current_code:
            launch.number = search.launch
        if launch.setting("dry_run"):
            launch.say(["the search has chosen nothing yet: these jobs are the corners of its space"])
        corners = [each.job for each in self._plan(self._space.corners())]
        assert sweep_lock
        assert launch.lock
        search = replace(search, launch=corners[0].launch)
        if files.is_listed(run.study) and not run.search():
            raise claim.Taken(f"{shown(run.study)} is not this run's. Move it away, or use another hydra.sweep.dir.")
        if not run.job_numbers():  # A search that was killed before its first trial may have had another aim.
            run.study.unlink(missing_ok=True)
        trials = Trials(sweep_lock, search, self._space.distributions)
        run.allow_more_jobs()
        launch.lock.write(run.search_record, search)
        self._slots = max(map(self._backend.slots, corners))
        self._loop = SearchLoop(sweep_lock, search, trials, self._slots, functools.partial(self._start_trial, trials))
        self._take_over(run, trials, self._loop)

    def _follow(self, run: RunFolder, loop: SearchLoop) -> bool:
        loop.fill(screen := Screen())
        screen.say(f"searching {self._count} trials, {self._slots} at a time (hydra.launcher.array_parallelism)")
        _let_command_return(run)
        verdicts = {}
        if loop.jobs:
            batch = submit.Batch(run, self._backend, loop.jobs, is_sweep=True, shows_output=not self._request.detach)
            verdicts = submit.follow(batch, self._submission, loop.each_round)
        callbacks.load_shared_state(self._launch.hydra.context, run.launch(self._launch.number or 0))
        if loop.is_hopeless:
            screen.say("the search was ended early, as all its trials so far have failed", alarm=True)
        elif loop.has_failed_too_often:
            screen.say("the search has reached hydra.launcher.max_failures. `resume` continues it", alarm=True)
        best = report.best_of_search(run, report.rows(run))
        screen.say(best or "no trial of the search has a value", alarm=not best)
        return bool(best) and submit.all_completed(verdicts) and not loop.was_cancelled

    def _take_over(self, run: RunFolder, trials: Trials, loop: SearchLoop) -> None:
        """Deal with the trials that an earlier leader has left: ended unseen, still live, or to be resumed."""
        again = []
        statuses = control.reconcile(run)
        while any(each.job.trial in trials.unfinished and _ends_with_its_launcher(each) for each in statuses):
            self._launch.say(["waiting for the earlier launcher's trials to stop"])
            time.sleep(0.2)
            statuses = control.reconcile(run)
        for number in trials.unfinished - {each.job.trial for each in statuses}:  # The trial was never submitted.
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
            elif each.verdict and not each.state.is_done and (is_open or self._asked.resume):
                again.append(each.job)
        if again:
            request = self._asked.resume or ResumeRequest(None, self._backend.name)
            for job in self._submit(resume.prepared(run, again, request, self._backend), []):
                loop.watch(job)

    def _plan(self, points: list[list[str]]) -> list[Planned]:
        numbers = counting_from(len(self._launch.run.job_numbers()))
        return self._launch.plan(points, numbers, is_sweep=True, together=self._count)

    def _start_trial(self, trials: Trials, lock: Lock) -> Job:
        self._launch.lock = lock
        trial, values = trials.ask(len(lock.run.job_numbers()))
        try:
            (planned,) = self._plan([self._space.point(values)])
            return self._submit([replace(planned.job, trial=trial)], [planned])[0]
        except Refused:
            trials.finish(trial, None, [], is_pruned=False)
            raise

    def _submit(self, jobs: list[Job], new: list[Planned]) -> list[Job]:
        batch = submit.Batch(self._launch.run, self._backend, jobs, is_sweep=True)
        self._submission = self._launch.submit(batch, new)
        return self._submission.jobs


def _let_command_return(run: RunFolder) -> None:
    """A detached search runs in a driver, and its command returns once the first trials are submitted."""
    if drivers.this_process:
        drivers.this_process.announce(run)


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
        raise Refused("--search needs an objective. Add --maximize METRIC or --minimize METRIC.")
    base = earlier or Search(str(metric), bool(asked.maximize), 0, PRUNERS[0], 0, [])
    seed = base.seed if asked.seed is None else asked.seed
    return replace(
        base, trials=base.trials + asked.trials, pruner=asked.pruner or base.pruner, seed=seed, overrides=overrides
    )
