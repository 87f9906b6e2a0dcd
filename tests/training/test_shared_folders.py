"""Checkpoints in a folder that another job, or another training, has used."""

import os
import shutil

import pytest
import torch

import orchestrate
from orchestrate.util import caveats, environment

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def become(tmp_path, monkeypatch):
    """Return a function that makes this process the job of that name, and gives it a `Checkpoints`."""
    monkeypatch.setattr(caveats, "_caveats", set())

    def job(name, folder=None, parent=None):
        monkeypatch.setenv(environment.JOB_KEY, name), monkeypatch.setenv(environment.JOB_DIR, str(tmp_path / name))
        monkeypatch.setenv(environment.PARENT, parent) if parent else monkeypatch.delenv(environment.PARENT, False)
        return orchestrate.Checkpoints(folder, keep=2, model=torch.nn.Linear(1, 1))

    return job


def train(checkpoints, steps):
    for step in steps:
        checkpoints.save(step, score=step)


def contents(folder):
    return {path.read_bytes() for path in folder.iterdir()}


def steps_in(folder):
    return sorted(int(path.name[5:14]) for path in folder.glob("step-*.pt"))


@pytest.mark.parametrize("steps", [range(4, 9), range(1, 9), range(3, 9)])
@pytest.mark.parametrize("parent", [None, "first"])
def test_the_checkpoints_of_a_parent_or_of_a_job_that_was_not_loaded_are_never_lost(become, tmp_path, steps, parent):
    train(become("first", shared := tmp_path / "shared"), range(1, 4))
    before, second = contents(shared), become("second", shared, parent)
    if parent:
        assert second.load() == 3
    train(second, steps)
    assert before <= contents(shared) and steps_in(shared)[-2:] == [7, 8] and 6 not in steps_in(shared)


def test_a_job_that_goes_on_from_another_gets_a_warning_and_keeps_the_last_few_as_ever(become, tmp_path):
    train(become("first", shared := tmp_path / "shared"), range(1, 4))
    assert become("first", shared).load() == 3 and not caveats.so_far()
    second = become("second", shared)
    assert second.load() == 3 and "which another job has written" in caveats.so_far()[0]
    train(second, range(4, 9))
    assert steps_in(shared) == [7, 8] and len(os.listdir(shared)) == 3


def test_what_continue_has_copied_is_the_jobs_own_and_a_named_file_needs_no_warning(become, tmp_path):
    train(become("first"), range(1, 4))
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    assert become("third").load(tmp_path / "first/checkpoints/best.pt") == 3
    second = become("second", parent="first")
    train(second, range(second.load() + 1, 6))
    assert len(os.listdir(folder := tmp_path / "second/checkpoints")) == 3 and steps_in(folder) == [4, 5]
    assert not caveats.so_far()


def test_a_checkpoint_that_was_moved_in_from_another_folder_is_not_pruned(become, tmp_path):
    become("job", tmp_path / "other").save(5000)
    moved = contents(tmp_path / "other")
    train(become("job", (tmp_path / "other").rename(tmp_path / "here")), range(1, 5))
    assert moved <= contents(tmp_path / "here") and steps_in(tmp_path / "here") == [3, 4]


def test_a_better_best_is_kept_by_a_training_that_starts_afresh(become, tmp_path):
    become("job", tmp_path).save(100, score=0.99)
    with pytest.warns(UserWarning, match="had a higher score"):
        become("job", tmp_path).save(1, score=0.1)
    assert [torch.load(tmp_path / name)["best"] for name in ("best.kept", "best.pt")] == [0.99, 0.1]


def test_one_checkpoints_does_not_replace_the_files_of_another_in_silence(become, tmp_path):
    become("job")
    model, other = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    orchestrate.Checkpoints(model=model).save(1)
    with pytest.raises(ValueError, match="all parts in one"):
        orchestrate.Checkpoints(optimizer=torch.optim.SGD(model.parameters(), lr=1)).save(1)
    orchestrate.Checkpoints(tmp_path / "named", model=model).save(1)
    with pytest.warns(UserWarning, match="step 1 of the first is replaced"):
        orchestrate.Checkpoints(tmp_path / "named", model=other).save(1)


def test_a_new_checkpoints_for_each_save_keeps_the_one_best(tmp_path):
    model = torch.nn.Linear(1, 1)
    for step, score in enumerate([0.5, 0.9, 0.3, 0.1]):
        orchestrate.Checkpoints(tmp_path, keep=1, model=model).save(step, score)
    assert len(os.listdir(tmp_path)) == 2 and torch.load(tmp_path / "best.pt")["step"] == 1


def test_checkpoints_that_name_no_folder_and_no_job_are_pruned_as_ever(become, tmp_path):
    become("old", tmp_path).save(1)
    content = torch.load(path := tmp_path / "step-000000001.pt")
    torch.save({key: value for key, value in content.items() if key not in ("folder", "job")}, path)
    train(become("new", tmp_path), [2, 3])
    assert steps_in(tmp_path) == [2, 3]
