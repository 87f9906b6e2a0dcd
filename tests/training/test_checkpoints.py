import multiprocessing
import random
import resource
import signal
import time

import pytest
import torch
from harness import ROOT, wait_for
from variants import long

import orchestrate


def saved(folder, steps, scores=None, width=4):
    model = torch.nn.Linear(width, width)
    checkpoints = orchestrate.Checkpoints(folder, keep=2, model=model)
    for step in steps:
        torch.nn.init.constant_(model.weight, step)
        checkpoints.save(step, scores and scores[step])
    return checkpoints


def loaded(folder, path=None, width=4):
    model = torch.nn.Linear(width, width)
    step = orchestrate.Checkpoints(folder, model=model).load(path)
    assert not step or (model.weight == step).all()
    return step


def test_the_last_few_and_the_best_are_kept(tmp_path):
    saved(tmp_path, range(1, 6), {1: 0.1, 2: 0.9, 3: None, 4: float("nan"), 5: 0.5})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best.pt", "step-000000004.pt", "step-000000005.pt"]
    assert (loaded(tmp_path), loaded(tmp_path, tmp_path / "best.pt"), loaded(tmp_path / "none")) == (5, 2, 0)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:100], lambda data: b"", lambda data: data.replace(b"\0\0\0@" * 4, b"\0\0\0A" * 4)]
)
def test_an_unreadable_latest_falls_back_with_a_warning(tmp_path, damage):
    saved(tmp_path, [1, 2])
    latest = tmp_path / "step-000000002.pt"
    latest.write_bytes(damage(latest.read_bytes()))
    with pytest.warns(UserWarning, match="step-000000002.pt is unreadable"):
        assert loaded(tmp_path) == 1


def test_with_none_readable_it_does_not_start_afresh(tmp_path):
    (tmp_path / "step-000000001.pt").write_bytes(b"junk")
    with pytest.raises(ValueError, match="is readable"):
        loaded(tmp_path)


def test_another_models_checkpoint_is_refused(tmp_path):
    saved(tmp_path, [1])
    with pytest.raises(ValueError, match=r"model.weight is \[4, 4\] there and \[5, 5\] here"):
        loaded(tmp_path, width=5)


def test_state_that_could_not_be_loaded_is_refused_when_it_is_saved(tmp_path):
    class Part:
        def state_dict(self):
            return {"rng": random.Random()}

    with pytest.raises(TypeError, match=r"random\.Random"):
        orchestrate.Checkpoints(tmp_path, part=Part()).save(1)


def test_a_failed_write_leaves_the_last_good_one(tmp_path):
    checkpoints = saved(tmp_path, [1], width=300)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            checkpoints.save(2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert loaded(tmp_path, width=300) == 1
    assert len(list(tmp_path.iterdir())) == 1


def save_for_ever(folder):
    torch.set_num_threads(1)
    saved(folder, range(loaded(folder, width=500) + 1, 10**6), width=500)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kills", [5, *long(25)])
def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(tmp_path, kills):
    rng = random.Random(0)
    steps = [1]
    saved(tmp_path, [1], width=500)
    for _ in range(kills):
        saver = multiprocessing.get_context("fork").Process(target=save_for_ever, args=(tmp_path,))
        saver.start()
        wait_for(lambda: max(tmp_path.glob("step-*.pt")).name > f"step-{steps[-1]:09}.pt", "a save")
        time.sleep(rng.uniform(0, 0.1))
        saver.kill()
        saver.join()
        steps.append(loaded(tmp_path, width=500))
    assert steps == sorted(set(steps))


def test_a_checkpoint_of_format_1_written_on_cuda_0_loads_through_the_cpu():
    """The fixture's tensors are tagged cuda:0, so a plain torch.load of it asks for that GPU."""
    path = ROOT / "tests/fixtures/checkpoint-format-1.pt"
    places = set()
    torch.load(path, map_location=lambda storage, place: places.add(place) or storage)
    assert "cuda:0" in places
    assert loaded(None, path) == 7


def test_the_latest_save_wins_after_going_back_to_the_best(tmp_path):
    saved(tmp_path, [1, 7, 8, 9], {1: 0.9, 7: 0.1, 8: 0.1, 9: 0.1})
    model = torch.nn.Linear(4, 4)
    checkpoints = orchestrate.Checkpoints(tmp_path, keep=2, model=model)
    assert checkpoints.load(tmp_path / "best.pt") == 1
    for step in (2, 3):
        torch.nn.init.constant_(model.weight, step)
        checkpoints.save(step, score=0.5)
        assert loaded(tmp_path) == step
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best.pt", "step-000000002.pt", "step-000000003.pt"]


def test_going_back_to_an_earlier_step_keeps_a_better_best(tmp_path):
    checkpoints = saved(tmp_path, [1, 2], {1: 0.1, 2: 0.9})
    checkpoints.load(tmp_path / "step-000000001.pt")
    checkpoints.save(2, score=0.5)
    assert loaded(tmp_path, tmp_path / "best.pt") == 2


def test_a_background_save_has_the_state_of_its_moment_and_its_error_is_raised(tmp_path):
    model = torch.nn.Linear(4, 4)
    checkpoints = orchestrate.Checkpoints(tmp_path / "folder", model=model)
    for step in (1, 2):
        torch.nn.init.constant_(model.weight, step)
        checkpoints.save(step, background=True)
        torch.nn.init.constant_(model.weight, -1)
        assert loaded(tmp_path / "folder") == step
    (tmp_path / "file").touch()
    checkpoints = orchestrate.Checkpoints(tmp_path / "file", model=model)
    checkpoints.save(1, background=True)
    with pytest.raises(FileExistsError):
        checkpoints.wait()
