"""When an interrupted training saves, and which checkpoint it resumes from."""

import re

import pytest
from variants import long

from orchestrate.runs import metrics
from orchestrate.runs.folder import RunFolder

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("varies", ["optimizer", "trainer", *long("dropout", "data")])
def test_the_next_trial_of_a_programs_own_study_does_not_get_the_stopped_trials_checkpoint(job, varies):
    study = job("study", varies=varies)
    assert "saved at step 5" in study.attempt(stop_at=5)["output"]
    second = study.attempt()
    (warning,) = second["warnings"]
    assert second["result"] == study.unbroken()
    assert re.search(r"stopped-0\.ckpt|out/checkpoint-5", warning)


@pytest.mark.parametrize(
    ("program", "fails_at", "resumes_from"),
    [
        ("own_checkpoints", 34, 32),
        ("own_trainer_checkpoints", 7, 6),
        *long(("own_checkpoints", 7, 6), ("own_trainer_checkpoints", 34, 32)),
    ],
)
def test_the_later_of_an_interruptions_checkpoint_and_the_programs_counts(job, program, fails_at, resumes_from):
    fit = job(program, fails_at=fails_at)
    fit.attempt(stop_at=6)
    assert fit.attempt()["steps"][0] == 6
    last = fit.attempt()
    assert last["steps"] == list(range(resumes_from, 40))
    assert not last["warnings"]
    assert not list(fit.folder.glob("stopped-*"))
    assert not (fit.folder / "out/checkpoint-6").exists()


def test_a_trainer_that_is_called_from_another_line_to_resume_gets_everything_back(job):
    fit = job("two_branches")
    fit.attempt(stop_at=7)
    assert (fit.folder / "out/checkpoint-7/optimizer.pt").exists()
    second = fit.attempt()
    assert (second["result"], second["warnings"], second["passes"]) == (fit.unbroken(), [], 5)
    assert [step for step, _ in metrics.points(RunFolder(fit.folder).metrics(0), "loss")] == [5, 10]


def test_a_program_that_hands_one_folds_checkpoint_to_another_is_warned(job):
    folds = job("folds_in_one_folder")
    folds.attempt(stop_at=17)
    assert "may have been saved for another training" in folds.attempt()["warnings"][0]


def test_a_checkpoint_without_a_record_is_named_and_can_be_passed(job):
    """Earlier releases wrote no record."""
    fit = job("simple")
    fit.attempt(stop_at=4)
    for name in ("stopped-0.json", "stopped-0.rank0.state"):
        (fit.folder / name).unlink()
    second = fit.attempt()
    assert second["steps"][0] == 0
    assert "stopped-0.ckpt" in second["warnings"][0]
    third = fit.attempt(ckpt_path="stopped-0.ckpt")
    assert third["steps"] == list(range(4, 12))
    assert not third["warnings"]


def test_a_trainers_checkpoint_of_an_earlier_release_is_named(job):
    fit = job("study", varies="trainer")
    fit.attempt(stop_at=4)
    (fit.folder / "stopped-0.json").unlink()
    (fit.folder / "stopped-at-step.txt").write_text("4")
    (fit.folder / "saving-at-stop.txt").write_text(str(fit.folder / "out/checkpoint-4"))
    assert "out/checkpoint-4" in fit.attempt()["warnings"][0]


def test_a_fit_with_one_batch_an_epoch_saves(job):
    fit = job("simple", rows=2)
    assert fit.attempt(stop_at=5)["steps"] == list(range(5))
    second = fit.attempt()
    assert (second["steps"], second["result"]) == (list(range(5, 12)), fit.unbroken())


@pytest.mark.parametrize("kind", ["callback", *long("tuner")])
def test_an_interruption_during_the_search_for_a_learning_rate_is_heeded(job, kind):
    fit = job("finder", kind=kind)
    first = fit.attempt(stop_at=3)
    assert (first["result"], first["passes"], list(fit.folder.glob("*.ckpt"))) == (None, 3, [])
    finder_passes = fit.attempt()["passes"] - 12
    assert fit.attempt(stop_at=finder_passes + 5)["steps"] == list(range(5))
    last = fit.attempt()
    assert (last["steps"], last["result"], last["warnings"]) == (list(range(5, 12)), fit.unbroken(), [])


def test_an_interruption_in_a_fits_last_step_stops_the_next_fit_and_one_trainer_may_fit_twice(job):
    fits = job("one_trainer_twice")
    assert fits.attempt(stop_at=12)["steps"] == list(range(12))
    assert fits.attempt(stop_at=18)["steps"] == list(range(18))
    last = fits.attempt()
    assert (last["steps"], last["result"]) == ([*range(12), *range(18, 24)], fits.unbroken())
    assert [step for step, _ in sorted(metrics.points(RunFolder(fits.folder).metrics(0), "loss_step"))] == [
        *range(1, 25)
    ]


@pytest.mark.parametrize("framework", ["lightning", "trainer"])
def test_a_handler_that_the_program_sets_as_the_training_begins_runs(job, framework):
    outcome = job("own_handler", framework=framework).attempt(stop_at=5)
    assert outcome["result"] is True
    assert "saved at step" not in outcome["output"]


@pytest.mark.parametrize("framework", ["lightning", "trainer"])
@pytest.mark.parametrize("helper", ["pipe", *long("wandb")])
def test_a_fit_saves_although_the_interruption_has_ended_its_loggers_process(job, framework, helper):
    fit = job("dying_helper", framework=framework, helper=helper)
    first = fit.attempt()
    assert "saved at step 6" in first["output"]
    assert first["warnings"]
    assert fit.attempt()["passes"] == 6
