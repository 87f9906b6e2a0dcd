"""The real search loop, study and follower, in this process. Each trial acts as programs/trial.py would."""

import json
import math

import optuna
import pretend
from optuna.storages.journal import JournalFileBackend, JournalStorage

from orchestrate.console.follow import Follower
from orchestrate.console.screen import Screen
from orchestrate.runs import ledger, locks, metrics, status
from orchestrate.runs.records import Failure, Search, State, Stop
from orchestrate.studies.search.loop import SearchLoop
from orchestrate.studies.search.trials import Trials

UNIT_INTERVAL = optuna.distributions.FloatDistribution(0, 1)


def study_in(folder):
    journal = JournalFileBackend(f"{folder}/optuna-journal.log")
    return optuna.load_study(study_name=None, storage=JournalStorage(journal))


class PretendSearch:
    def __init__(self, folder, trials, slots=1, pruner="halving", seed=0, space=UNIT_INTERVAL):
        self.run = pretend.new_run(folder)
        self.clock = pretend.ScriptedClock()
        self.held = set()
        self.record = Search("score", True, trials, pruner, seed, [])
        self.ask_for(trials)
        self._sweep = locks.take(self.run, locks.Role.SWEEP)
        self._trials = Trials(self._sweep, self.record, {"x": space})
        self.loop = SearchLoop(self._sweep, self.record, self._trials, slots, self._start)

    def ask_for(self, trials):
        with ledger.lock_run(self.run) as lock:
            lock.write(self.run.search_record, Search(**vars(self.record) | {"trials": trials}))

    def play(self):
        """Return the study's trials, once the search has ended."""
        screen = Screen()
        follower = Follower(self.run, self.loop.fill(screen), screen, True, survey=lambda *_: [], clock=self.clock)
        with self._sweep:
            follower.follow(lambda: self.loop.each_round(follower, screen, self.is_stopping))
        return study_in(self.run.path).trials

    def is_stopping(self):
        return False

    def states(self):
        return [each.state.value for each in status.read_all(self.run).values()]

    def _start(self, lock):
        number = len(self.run.job_numbers())
        trial, values = self._trials.ask(number)
        (job,) = ledger.submit(lock, [pretend.job(number, trial=trial)])
        self.clock.play(self._trial(job, values["x"]))
        return job

    def _trial(self, job, x):
        folder = pretend.begin(self.run, job)
        step = 0
        while step < 9 and x < 5:
            yield 0.5
            if stop := folder.requested_stop(folder.names()):
                return pretend.end(folder, State.PRUNED if stop is Stop.PRUNE else State.CANCELLED)
            if step < 8 or job.number not in self.held:
                step += 1
                row = {"step": step, "metrics": {"score": math.nan if x < 0 else step - (x - 0.3) ** 2}}
                with metrics.file_of(self.run.metrics(job.number), 0).open("a") as file:
                    print(json.dumps(row), file=file)
        if x >= 5:
            return pretend.end(folder, State.FAILED, failure=Failure(0, "exception", "x is too large"))
        return pretend.end(folder, State.COMPLETED)
