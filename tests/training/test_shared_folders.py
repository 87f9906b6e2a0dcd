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

    def job(name, folder=None, parent=None, number=0):
        monkeypatch.setenv(environment.JOB_KEY, f"{name}/{number}")
        monkeypatch.setenv(environment.JOB_DIR, str(tmp_path / name))
        if parent:
            monkeypatch.setenv(environment.PARENT, parent)
        else:
            monkeypatch.delenv(environment.PARENT, False)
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
    before = contents(shared)
    second = become("second", shared, parent)
    if parent:
        assert second.load() == 3
    train(second, steps)
    assert before <= contents(shared)
    assert steps_in(shared)[-2:] == [7, 8]
    assert 6 not in steps_in(shared)


def test_a_job_that_resumes_from_another_runs_gets_a_warning_and_removes_none_of_its_files(become, tmp_path):
    train(become("first", shared := tmp_path / "shared"), range(1, 4))
    assert become("first", shared).load() == 3
    assert not caveats.so_far()
    before = contents(shared)
    second = become("second", shared)
    assert second.load() == 3
    assert "which another job has written" in caveats.so_far()[0]
    train(second, range(4, 9))
    assert steps_in(shared) == [2, 3, 7, 8]
    assert before <= contents(shared)


def test_a_job_does_not_resume_from_another_of_its_sweep(become, tmp_path):
    train(become("run", shared := tmp_path / "shared"), range(1, 4))
    sibling = become("run", shared, number=1)
    with pytest.raises(ValueError, match="an empty folder of its own"):
        sibling.load()
    assert sibling.load(shared / "best.pt") == 3


@pytest.mark.parametrize("exists", [False, True])
def test_a_parent_without_the_checkpoints_is_no_new_job(become, tmp_path, exists):
    folder = tmp_path / "parent/checkpoints"
    if exists:
        folder.mkdir(parents=True)
    with pytest.raises(FileNotFoundError, match="nothing to load from the parent"):
        become("child", folder, parent=str(tmp_path / "parent")).load()


def test_a_job_that_only_loads_from_a_missing_folder_gets_a_warning(become, tmp_path):
    checkpoints = become("job", tmp_path / "moved")
    assert checkpoints.load() == 0
    assert "no weights were loaded" in caveats.so_far()[0]
    checkpoints.save(1)
    assert not caveats.so_far()


@pytest.mark.parametrize(
    ("keeps", "expected"), [((1000, 1), [5, 10, 15, 20, 22]), ((2, 2), [15, 20, 21, 22]), ((3, 1), [10, 15, 20, 22])]
)
@pytest.mark.parametrize("saves_twice", [False, True])
def test_each_checkpoints_in_a_folder_keeps_its_own_number(tmp_path, keeps, expected, saves_twice):
    model = torch.nn.Linear(1, 1)
    for last in (12, 22):  # The second attempt resumes the first.
        archive, latest = (orchestrate.Checkpoints(tmp_path, keep=keep, model=model) for keep in keeps)
        for step in range(latest.load() + 1, last + 1):
            if step % 5 == 0:
                archive.save(step)
            if step % 5 or saves_twice:
                latest.save(step)
    assert steps_in(tmp_path) == expected


@pytest.mark.parametrize(("diverges_at", "kept"), [(4, [3, 6, 7]), (0, [6, 7])])
@pytest.mark.parametrize("value", [float("nan"), -float("inf")])
def test_the_last_finite_checkpoint_stays_and_load_names_it(become, tmp_path, diverges_at, kept, value):
    become("job")
    model = torch.nn.Linear(2, 2)
    model.register_buffer("mask", torch.tensor(-float("inf")))
    checkpoints = orchestrate.Checkpoints(tmp_path, keep=2, model=model)
    for step in range(1, 8):
        if step >= diverges_at:
            model.bias.data[1] = value
        checkpoints.save(step)
    assert steps_in(tmp_path) == kept
    assert checkpoints.load() == 7
    (warning,) = caveats.so_far()
    assert ("step-000000003.pt" if diverges_at else "No checkpoint in that folder has finite weights") in warning


def test_what_continue_has_copied_is_the_jobs_own_and_a_named_file_needs_no_warning(become, tmp_path):
    train(become("first"), range(1, 4))
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    assert become("third").load(tmp_path / "first/checkpoints/best.pt") == 3
    second = become("second", parent="first")
    train(second, range(second.load() + 1, 6))
    assert len(os.listdir(folder := tmp_path / "second/checkpoints")) == 3
    assert steps_in(folder) == [4, 5]
    assert not caveats.so_far()


@pytest.mark.parametrize(("lr", "length"), [(0.1, 10), (0.01, 10), (0.1, 20), (0.01, None), (0.1, None)])
def test_a_job_that_continues_another_has_its_own_rate_and_schedule(become, tmp_path, lr, length):
    def rate_after(steps, lr, length, decay=0):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr, weight_decay=decay)
        scheduler = length and torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length, 0.001)
        checkpoints = orchestrate.Checkpoints(model=model, optimizer=optimizer, scheduler=scheduler)
        for _ in range(checkpoints.load(), steps):
            optimizer.step()
            if scheduler:
                scheduler.step()
            else:
                optimizer.param_groups[0]["lr"] /= 2
        checkpoints.save(steps)
        return optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"]

    become("first")
    rate_after(4, 0.1, length and 10)
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    become("second", parent="first")
    continued = rate_after(6, lr, length, decay=lr - 0.01)
    become("alone")
    assert continued == rate_after(6, lr, length, decay=lr - 0.01)


def test_a_checkpoint_that_was_moved_in_from_another_folder_is_not_pruned(become, tmp_path):
    become("job", tmp_path / "other").save(5000)
    moved = contents(tmp_path / "other")
    train(become("job", (tmp_path / "other").rename(tmp_path / "here")), range(1, 5))
    assert moved <= contents(tmp_path / "here")
    assert steps_in(tmp_path / "here") == [3, 4]


def test_a_better_best_is_kept_by_a_training_that_starts_afresh(become, tmp_path):
    become("job", tmp_path).save(100, score=0.99)
    with pytest.warns(UserWarning, match="had a higher score"):
        become("job", tmp_path).save(1, score=0.1)
    assert [torch.load(tmp_path / name)["best"] for name in ("best.kept", "best.pt")] == [0.99, 0.1]


def test_one_checkpoints_does_not_replace_the_files_of_another_in_silence(become, tmp_path):
    become("job")
    model = torch.nn.Linear(1, 1)
    other = torch.nn.Linear(1, 1)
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
    assert len(os.listdir(tmp_path)) == 2
    assert torch.load(tmp_path / "best.pt")["step"] == 1


def test_checkpoints_that_name_no_folder_and_no_job_are_pruned_as_ever(become, tmp_path):
    become("old", tmp_path).save(1)
    content = torch.load(path := tmp_path / "step-000000001.pt")
    torch.save({key: value for key, value in content.items() if key not in ("folder", "job")}, path)
    train(become("new", tmp_path), [2, 3])
    assert steps_in(tmp_path) == [2, 3]
