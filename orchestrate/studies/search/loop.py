"""Keeps a search's slots full: it starts trials, prunes them, and tells the study how they ended."""

import math
from collections.abc import Callable

from orchestrate.backends import control
from orchestrate.console import report
from orchestrate.console.follow import Follower
from orchestrate.console.screen import Screen
from orchestrate.runs import ledger, locks, metrics
from orchestrate.runs.locks import Lock
from orchestrate.runs.records import Job, Search, State, Verdict
from orchestrate.studies.search.trials import Trials
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean, short

_HOPELESS = 8  # With so many failures and no value yet, no more trials start.


class SearchLoop:
    def __init__(self, sweep: Lock, search: Search, trials: Trials, slots: int, start: Callable[[Lock], Job]) -> None:
        """`start` submits one new trial, under the lock that it is given."""
        self._sweep = sweep
        self._run = sweep.run
        self._search = search
        self._trials = trials
        self._slots = slots
        self._start = start
        self._live: dict[int, tuple[Job, metrics.Watcher]] = {}
        self._begun = sum(job.trial is not None for job in self._run.jobs())
        self._failures = 0
        self._failed_jobs = 0
        self.has_failed_too_often = False  # By `max_failures`.
        self._has_value = trials.any_has_value
        self.was_cancelled = False

    @property
    def jobs(self) -> list[Job]:
        return [job for job, _ in self._live.values()]

    @property
    def is_hopeless(self) -> bool:
        return self._failures >= _HOPELESS and not self._has_value

    def watch(self, job: Job) -> None:
        self._live[job.number] = job, metrics.Watcher(self._run.metrics(job.number), self._search.metric)

    def fill(self, screen: Screen, is_stopping: Callable[[], bool] = lambda: False) -> list[Job]:
        """Start trials while there are free slots, and return them. A stop may come while one is being planned."""
        started = []
        while not is_stopping() and self._may_start_trial():
            self._begun += 1
            try:
                with ledger.lock_run(self._run) as lock:
                    self._sweep.renew()
                    started.append(self._start(lock))
                self.watch(started[-1])
            except locks.Lost:
                raise
            except Refused as refusal:
                screen.say(f"a trial was refused: {refusal}", alarm=True)
                self._failures += 1
        return started

    def each_round(self, follower: Follower, screen: Screen, is_stopping: Callable[[], bool]) -> None:
        if not self.was_cancelled and self._run.takes_no_more_jobs():
            self.was_cancelled = True
            control.cancel(self._run, control.survey(self._run, self._live))
        goes_on = not (is_stopping() or self.was_cancelled)
        for number, (job, watcher) in list(self._live.items()):
            if (verdict := follower.verdicts.get(number)) is None:
                self._prune_if_weak(job, watcher)
            elif verdict.state.is_done or goes_on:  # Otherwise the trial stays open, for `resume`.
                self.finish(job, verdict, screen)
                self._failed_jobs += verdict.state is State.FAILED
                self.has_failed_too_often |= self._failed_jobs >= (job.settings.max_failures or math.inf)
        if goes_on:
            follower.add(self.fill(screen, is_stopping))

    def finish(self, job: Job, verdict: Verdict, screen: Screen) -> None:
        if job.number not in self._live:
            self.watch(job)
        _, watcher = self._live.pop(job.number)
        logged = metrics.latest(self._run.metrics(job.number))
        name = self._search.metric
        value = None
        if verdict.state is State.COMPLETED:
            value = report.value_of({"metrics": logged, "result": verdict.result}, name)
            if not report.is_finite(value):
                what = f"its {name} is {short(value, 40)}" if value is not None else f"it has no {name}"
                hint = did_you_mean(name, logged) if value is None else ""
                screen.say(f"job {job.number} counts as a failed trial: {what}.{hint}", alarm=True)
        if job.trial is not None:
            self._trials.finish(job.trial, value, watcher.values(), verdict.state is State.PRUNED)
        self._has_value |= report.is_finite(value)
        self._failures += not report.is_finite(value)

    def _prune_if_weak(self, job: Job, watcher: metrics.Watcher) -> None:
        if job.trial is not None and self._trials.should_prune(job.trial, watcher.values()):
            self._sweep.renew()
            ledger.prune(self._run.attempts_of(job)[-1])

    def _may_start_trial(self) -> bool:
        has_given_up = self.is_hopeless or self.has_failed_too_often
        if len(self._live) >= self._slots or has_given_up or self._sweep.is_released:
            return False
        return self._has_budget()

    def _has_budget(self) -> bool:
        """Another command may add trials until the moment at which the search ends."""
        if self._begun >= self._search.trials:
            self._search = self._run.search() or self._search
        if self._begun >= self._search.trials and not self._live:
            with ledger.lock_run(self._run) as lock:
                self._search = self._run.search() or self._search
                if self._begun >= self._search.trials:
                    self._sweep.renew()
                    ledger.note_run(lock, self._run.read(), is_open_ended=False)
                    self._sweep.release()
        return self._begun < self._search.trials
