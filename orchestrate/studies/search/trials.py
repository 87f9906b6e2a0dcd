"""A search's Optuna study. It proposes values, and says which trials to prune."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, check_distribution_compatibility
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import Trial, TrialState

from orchestrate.console.report import is_finite
from orchestrate.runs.locks import Lock
from orchestrate.runs.records import Search
from orchestrate.util.errors import Refused

_NAME = "search"
_RANDOM_TRIALS = 10
_ALL_REPORTED = 20  # After so many values, each report comes a tenth later than the one before.


class _WhileLeading:
    """Only the search's leader writes the journal. Optuna's lock file would outlive one that is killed."""

    def __init__(self, sweep: Lock) -> None:
        self._sweep = sweep

    def acquire(self) -> bool:
        self._sweep.renew()
        return True

    def release(self) -> None:
        return


class Trials:
    def __init__(self, sweep: Lock, search: Search, space: Mapping[str, BaseDistribution]) -> None:
        optuna.logging.set_verbosity(logging.ERROR)
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        self._search = search
        self._space = dict(space)
        run = sweep.run
        if run.study.exists() and not (journal := run.study.read_bytes()).endswith(b"\n"):  # A full disk has cut it.
            with run.study.open("ab") as file:
                file.truncate(journal.rfind(b"\n") + 1)
        self._storage = JournalStorage(JournalFileBackend(str(run.study), _WhileLeading(sweep)))  # type: ignore[arg-type]
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=_NAME,
            pruner=_pruner(search.pruner),
            direction="maximize" if search.maximizes else "minimize",
            load_if_exists=True,
        )
        self._open = {trial.number: self._reopened(trial.number) for trial in self._in_state(TrialState.RUNNING)}
        self._reported = {t.number: max(t.intermediate_values, default=0) for t in self._in_state(TrialState.RUNNING)}
        self._doomed: set[int] = set()
        self._longest = max(
            (trial.user_attrs.get("values", 0) for trial in self._in_state(TrialState.COMPLETE)), default=0
        )
        self._check_space()

    @property
    def unfinished(self) -> set[int]:
        return set(self._open)

    @property
    def any_has_value(self) -> bool:
        return bool(self._in_state(TrialState.COMPLETE))

    def ask(self, job: int) -> tuple[int, dict[str, Any]]:
        """Return a new trial's number and values. Each has a seed of its own, so a resume repeats no draw."""
        seed = (self._search.seed * 1_000_003 + len(self._study.get_trials(deepcopy=False))) % 2**32
        self._study.sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=min(_RANDOM_TRIALS, max(4, self._search.trials // 4)), constant_liar=True
        )
        trial = self._study.ask(self._space)
        trial.set_user_attr("job", job)
        self._open[trial.number] = trial
        self._reported[trial.number] = 0
        return trial.number, trial.params

    def should_prune(self, number: int, values: Sequence[float]) -> bool:
        """Until a trial has completed, the others' values are held back, and then reported in their order.

        Halving places its rungs only then. It would enter a running trial's latest value at every rung that the trial
        has passed, and later trials, however good, would lose against that.
        """
        return bool(self._longest) and self._report(number, values)

    def _report(self, number: int, values: Sequence[float]) -> bool:
        """Return whether the trial is weak. Values are counted, as the steps of two batch sizes never meet."""
        trial = self._open.get(number)
        while trial and number not in self._doomed and (count := _next_report(self._reported[number])) <= len(values):
            trial.report(values[count - 1], count)
            self._reported[number] = count
            if trial.should_prune() and count != self._longest:  # At its last value, a job has done its work.
                self._doomed.add(number)
        return number in self._doomed

    def finish(self, number: int, value: Any, values: Sequence[float], is_pruned: bool) -> None:
        """A job that ended before its pruning took effect counts as pruned, so that a seed repeats a search."""
        is_pruned = self._report(number, values) or is_pruned
        if (trial := self._open.pop(number, None)) is None:
            return
        if is_pruned:
            self._study.tell(trial, state=TrialState.PRUNED)
        elif is_finite(value):
            trial.set_user_attr("values", len(values))
            self._longest = max(self._longest, len(values))
            self._study.tell(trial, value)
        else:
            self._study.tell(trial, state=TrialState.FAIL)

    def _in_state(self, state: TrialState) -> list[optuna.trial.FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=[state])

    def _reopened(self, number: int) -> Trial:
        study = self._storage.get_study_id_from_name(_NAME)
        return Trial(self._study, self._storage.get_trial_id_from_study_id_trial_number(study, number))

    def _check_space(self) -> None:
        earlier = {k: d for trial in self._study.get_trials(deepcopy=False) for k, d in trial.distributions.items()}
        for key in earlier.keys() & self._space.keys():
            try:
                check_distribution_compatibility(earlier[key], self._space[key])
            except ValueError:
                raise Refused(f"a search cannot change the kind or the choices of {key}. Start a new one.") from None


def _next_report(count: int) -> int:
    return count + 1 if count < _ALL_REPORTED else count + count // 10


def _pruner(name: str) -> optuna.pruners.BasePruner:
    if name == "halving":
        return optuna.pruners.SuccessiveHalvingPruner(reduction_factor=3)
    return optuna.pruners.MedianPruner(n_startup_trials=3) if name == "median" else optuna.pruners.NopPruner()
