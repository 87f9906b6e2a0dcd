import pytest
from optuna.distributions import CategoricalDistribution, IntDistribution
from pretend_search import PretendSearch

from orchestrate.backends import control
from orchestrate.runs import metrics


@pytest.mark.parametrize(("pruner", "slots"), [("halving", 2), ("halving", 4), ("median", 2)])
def test_weak_trials_are_ended_early_and_the_best_so_far_never_is(tmp_path, pruner, slots):
    search = PretendSearch(tmp_path, 12, slots=slots, pruner=pruner)
    trials = search.play()
    pruned = [number for number, state in enumerate(search.states()) if state != "completed"]
    assert len(trials) == 12
    assert pruned
    assert {trials[number].state.name for number in pruned} == {"PRUNED"}
    assert all(metrics.latest(search.run.metrics(number))["score"] < 8 for number in pruned)
    distances = [abs(trial.params["x"] - 0.3) for trial in trials]
    assert all(distances[number] > min(distances[: number + slots]) for number in pruned)


def test_a_slow_trial_holds_up_no_other_and_a_live_search_takes_more_until_it_is_cancelled(tmp_path):
    search = PretendSearch(tmp_path, 3, slots=2, pruner="none")
    seen = []

    def user():
        yield 30
        seen.append(search.states())
        search.ask_for(5)
        yield 30
        seen.append(search.states())
        control.cancel_search(search.run)
        search.ask_for(9)

    search.held.add(0)
    search.clock.play(user())
    trials = search.play()
    assert seen == [["running", *["completed"] * count] for count in (2, 4)]
    assert search.states() == ["cancelled", *["completed"] * 4]
    assert search.loop.was_cancelled
    assert trials[0].state.name == "RUNNING", "it stays open, for `resume`"


def test_no_trial_is_planned_after_a_stop_although_slots_are_free(tmp_path):
    search = PretendSearch(tmp_path, 12, slots=3, pruner="none")
    search.is_stopping = lambda: len(search.run.job_numbers()) > 3  # The first three end together.
    assert len(search.play()) == 4


def test_failed_and_nan_trials_do_not_end_it(tmp_path, capsys):
    trials = PretendSearch(tmp_path, 10, pruner="none", seed=2, space=CategoricalDistribution([7, 0.5, -1])).play()
    assert {trial.params["x"]: trial.state.name for trial in trials} == {-1: "FAIL", 0.5: "COMPLETE", 7: "FAIL"}
    assert len(trials) == 10
    assert "counts as a failed trial: its score is" in capsys.readouterr().err


def test_it_ends_early_if_all_fail(tmp_path):
    search = PretendSearch(tmp_path, 50, space=IntDistribution(5, 99))
    search.play()
    assert search.states() == ["failed"] * 8
    assert search.loop.is_hopeless
