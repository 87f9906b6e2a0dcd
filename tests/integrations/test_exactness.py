"""A resumed training ends as one that was never interrupted, or the job fails and names what differs."""

import json
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from variants import long, long_but_for

pytestmark = pytest.mark.slow
EQUAL = ("equal", "equal, from step 0", "ended before the stop")
SAMPLE = {  # Each seed chooses the rest of its program.
    "swa": (0, {"extra": "StochasticWeightAveraging", "loader": "shuffled", "limit": "epochs", "scheduler": "StepLR"}),
    "pruning": (36, {}),
    "fit start": (72, {}),
    "streams": (12, {}),
    "accumulation": (114, {}),
    "trainer's stream": (10, {"extra": "average"}),
    "adapter only": (40, {"extra": "adapter only", "strategy": "no", "patience": None, "names_last": False}),
    "vit": (2, {"case": "vit"}),
    "experts": (5, {"case": "mixtral", "strategy": "steps"}),
    "two adapters": (8, {"case": "two adapters", "ranks": 2}),
    "grpo": (14, {"case": "grpo with reused rollouts"}),
}


@pytest.mark.parametrize("name", long_but_for(["accumulation", "trainer's stream", "vit", "two adapters"], SAMPLE))
def test_a_generated_program_resumes_and_ends_as_without_its_interruptions(ask, tmp_path, name):
    seed, changes = SAMPLE[name]
    assert ask(tmp_path, seed=seed, **{"crashes": False, "loop": "one", "ranks": 1} | changes) == "equal"


@pytest.mark.parametrize("seed", range(400, 440))
@pytest.mark.long
def test_so_does_one_that_is_chosen_whole_by_its_seed(ask, tmp_path, seed):
    assert ask(tmp_path, seed=seed) in EQUAL


@pytest.mark.parametrize(
    ("program", "parts", "stop_at"),
    [
        ("kept_state", {"what": "new parameter"}, 6),
        ("kept_state", {"what": "global"}, 6),
        ("kept_state", {"what": "replay buffer"}, 7),
        ("kept_state", {"what": "own counter"}, 2),
        ("kept_state", {"what": "curriculum"}, 13),
        ("whole_weights_only", {}, 6),
        *long(
            ("kept_state", {"what": "class's counter"}, 10),
            ("kept_state", {"what": "background save"}, 6),
            ("kept_state", {"what": "mixed precision"}, 6),
            ("kept_state", {"what": "three ranks", "ranks": 3}, 6),
            ("module_and_trainer", {}, 6),
            ("resampled", {}, 6),
            ("masked_words", {}, 6),
            ("sharded", {"ranks": 2}, 5),
            ("ignoring_the_place", {}, 6),
        ),
    ],
    ids=str,
)
def test_what_no_checkpoint_holds_comes_back(job, program, parts, stop_at):
    fit = job(program, **parts)
    assert "saved at step" in fit.attempt(stop_at=stop_at)["output"]
    second = fit.attempt()
    assert "resuming after step" in second["output"]
    assert (second["error"], second["warnings"]) == (None, [])
    assert second["result"] == fit.unbroken()


@pytest.mark.parametrize("workers", [0, *long(1)])
def test_a_slow_loader_skips_to_its_place_without_loading(job, workers):
    fit = job("slow_loader", workers=workers)
    fit.attempt(stop_at=60)
    assert fit.attempt()["result"] == fit.unbroken()
    assert (fit.folder / "loaded").read_text().count("1") < 20


def test_the_trainers_runtime_counts_all_attempts(job):
    fit = job("timed")
    fit.attempt(stop_at=5)
    assert fit.attempt()["result"] >= 1


def test_a_program_without_a_seed_resumes_and_keeps_its_split(job):
    fit = job("unseeded")
    first = fit.attempt(stop_at=4)
    second = fit.attempt()
    rows = " ".join(re.findall(r"(?m)^rows (.*)", first["output"] + second["output"])).split()
    assert (second["result"], second["passes"]) == (12, 8)
    assert len(set(rows[:12])) == 12
    assert sorted(rows[:12]) == sorted(rows[12:])


def test_a_program_without_a_seed_draws_again_what_it_drew_before_its_training(job):
    fit = job("unseeded_split")
    first = fit.attempt(stop_at=4)
    second = fit.attempt()
    assert second["passes"] == 8
    assert re.findall("held out .*", first["output"]) == re.findall("held out .*", second["output"])
    assert re.findall("held out .*", first["output"]) != re.findall("held out .*", fit.attempt()["output"])


def test_a_setting_that_the_training_has_not_changed_is_not_written(job):
    fit = job("with_a_secret")
    fit.attempt(stop_at=6)
    assert (fit.folder / "stopped-0.rank0.state").exists()
    assert not [path for path in fit.folder.glob("stopped-*") if b"made-up-token" in path.read_bytes()]


def test_a_finished_fold_that_runs_again_leaves_no_stale_file(job):
    folds = job("folds_with_files")
    folds.attempt(stop_at=18)
    assert folds.attempt()["result"] == folds.unbroken()


@pytest.mark.parametrize("loads_best", [False, *long(True)])
def test_an_earlier_training_in_the_same_folder_removes_no_interruptions_checkpoint(job, loads_best):
    stages = job("stages_in_one_folder", loads_best=loads_best)
    assert "saved at step 5" in stages.attempt(stop_at=19)["output"]
    second = stages.attempt()
    assert second["result"] == stages.unbroken()
    assert ("resuming after step 5" in second["output"]) != loads_best  # Its best checkpoint is gone by then.
    assert bool(list(stages.folder.glob("out/stopped-*"))) == loads_best


def test_frozen_weights_that_were_drawn_without_a_seed_come_back(job):
    fit = job("unseeded_adapter")
    first = fit.attempt(stop_at=4)
    second = fit.attempt()
    assert second["passes"] == 4
    assert re.findall("frozen .*", first["output"]) == re.findall("frozen .*", second["output"])


@pytest.mark.parametrize(
    ("framework", "differs"),
    [
        ("lightning", "values"),
        ("trainer", "stream"),
        *long(("lightning", "fold"), ("lightning", "stream"), ("lightning", "seed"), ("trainer", "values")),
    ],
)
def test_a_turn_of_a_loop_takes_only_its_own_checkpoint(job, framework, differs):
    fits = job("twins", framework=framework, differs=differs)
    expected = fits.unbroken()
    fits.attempt(stop_at=5)
    skipping = fits.attempt(skips=True)
    assert skipping["result"] == {turn: expected[turn] for turn in "12"}
    assert "no training resumed from" in skipping["warnings"][0]
    last = fits.attempt()
    assert (last["result"], last["passes"], last["warnings"]) == (expected, 31, [])


def test_a_loop_in_another_order_resumes_the_right_turn(job):
    fits = job("twins", framework="lightning", differs="values", reverses=True)
    fits.attempt(stop_at=5)
    second = fits.attempt()
    assert (second["result"], second["passes"], second["warnings"]) == (fits.unbroken(), 31, [])


@pytest.mark.parametrize("has_folder", [False, *long(True)])
def test_a_loop_without_a_seed_resumes(job, has_folder):
    fits = job("unseeded_folds", has_folder=has_folder)
    fits.attempt(stop_at=5)
    second = fits.attempt()
    assert (second["passes"], second["warnings"], second["error"]) == (19, [], None)


@pytest.mark.parametrize(
    ("parts", "first_step"),
    [
        ({"saver": {}, "fails_at": 14}, 12),
        *long(({"saver": {"every_n_train_steps": 5, "save_top_k": -1}, "fails_at": 12}, 10)),
        ({"saver": {"save_weights_only": True, "monitor": "val"}, "fails_at": 6}, 4),
        ({"saver": {"every_n_train_steps": 4}, "fails_validating": 12}, 0),  # The last record's file is replaced.
    ],
    ids=str,
)
def test_after_a_crash_a_fit_resumes_or_starts_again_and_its_files_are_the_true_ones(job, parts, first_step):
    fit = job("crashing", **parts)
    assert "AssertionError" in fit.attempt()["error"]
    second = fit.attempt()
    assert second["steps"][0] == first_step
    assert ("starts again from step 0" in second["output"]) == (first_step == 0)
    assert second["result"] == fit.unbroken()
    assert bool(list(fit.folder.glob("own/abandoned-*"))) == (first_step == 0)
    assert not list(fit.folder.glob("saved-*"))


def test_other_code_does_not_resume_from_a_crashed_attempt(job):
    fit = job("crashing", saver={}, fails_at=14)
    fit.attempt()
    second = fit.attempt(launch=1)
    assert second["steps"][0] == 0
    assert second["result"] == fit.unbroken()


@pytest.mark.parametrize("family", ["vit", *long("mixtral")])
def test_a_programs_own_resume_after_a_crash_gets_its_renamed_weights(job, family):
    fit = job("renamed_after_a_crash", family=family, crashes=True)
    fit.attempt(stop_at=6)
    second = fit.attempt(launch=1)  # Other code has no record of ours to resume from.
    assert (second["passes"], second["result"]) == (4, fit.unbroken())


@pytest.mark.parametrize(
    ("what", "words"),
    [
        ("callback", "the state of the callback InC.state_dict().count"),
        ("iterator", "the state of the callback SecondLoader.unlabelled"),
        ("stream", "the place in the data"),
        ("hook", "the hook <lambda> of model.net.head"),
    ],
)
def test_what_cannot_be_put_back_fails_the_job(job, what, words):
    fit = job("beyond_saving", what=what)
    fit.attempt(stop_at=6)
    assert words in fit.attempt()["error"]


def edit(path, keys):
    """Add one to the value at those keys, or to the last entry of the tensor there."""
    if path.suffix == ".json":
        content = json.loads(path.read_text())
    else:
        content = safetensors.torch.load(path.read_bytes()) if path.suffix == ".safetensors" else torch.load(path)
    owner = content
    for key in keys[:-1]:
        owner = owner[key]
    if isinstance(owner[keys[-1]], torch.Tensor):
        owner[keys[-1]].view(-1)[-1] += 1
    else:
        owner[keys[-1]] += 1
    if path.suffix == ".json":
        path.write_text(json.dumps(content))
    else:
        (safetensors.torch.save_file if path.suffix == ".safetensors" else torch.save)(content, path)


OURS = Path("stopped-0.ckpt")
TRAINERS = Path("out/checkpoint-6")
EARLY_STOPPING = ["stateful_callbacks", "EarlyStoppingCallback", "attributes", "early_stopping_patience_counter"]
CORRUPTIONS = [
    ("lightning", OURS, ["current_model_state", "net.head.bias"], "the parameter model.net.head.bias"),
    ("lightning", OURS, ["current_model_state", "net.norm.running_var"], "the buffer model.net.norm.running_var"),
    ("lightning", OURS, ["optimizer_states", 0, "state", 0, "exp_avg"], "the optimizer's state"),
    ("lightning", OURS, ["optimizer_states", 0, "param_groups", 0, "lr"], "the learning rate ("),
    ("lightning", OURS, ["state_dict", "net.head.bias"], "the state of the callback EMAWeightAveraging"),
    ("lightning", None, None, "the place in the data"),
    ("trainer", TRAINERS / "model.safetensors", ["head.bias"], "the parameter model.head.bias"),
    ("trainer", TRAINERS / "model.safetensors", ["norm.running_var"], "the buffer model.norm.running_var"),
    ("trainer", TRAINERS / "optimizer.pt", ["state", 0, "exp_avg"], "the optimizer's state"),
    ("trainer", TRAINERS / "optimizer.pt", ["param_groups", 0, "lr"], "the learning rate ("),
    ("trainer", TRAINERS / "trainer_state.json", EARLY_STOPPING, "a callback's state"),
    ("trainer", None, None, "the place in the data"),
]
CORRUPTIONS_IN_CI = [CORRUPTIONS[index] for index in (0, 2, 5, 7, 9, 10, 11)]  # Each part, under one framework.


@pytest.mark.parametrize(("framework", "file", "keys", "words"), long_but_for(CORRUPTIONS_IN_CI, CORRUPTIONS), ids=str)
def test_a_corrupted_part_fails_the_job_is_named_and_loses_nothing(job, framework, file, keys, words):
    fit = job("to_corrupt", framework=framework)
    assert "saved at step 6" in fit.attempt(stop_at=6 if framework == "lightning" else 8)["output"]
    if file:
        edit(fit.folder / file, keys)
    else:
        (fit.folder / "order").write_text("76543210")
    second = fit.attempt()
    checkpoint = fit.folder / (OURS if framework == "lightning" else TRAINERS)
    assert words in second["error"]
    assert f"The checkpoint is kept: {checkpoint}" in second["error"]
    assert "check_resume=false" in second["error"]
    assert second["passes"] == 0
    assert checkpoint.exists()
    if file is None:
        regardless = fit.attempt(check_resume=False)
        assert regardless["result"]
        assert words in regardless["warnings"][0]
