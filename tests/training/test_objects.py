"""The values that a training has changed come back into the next attempt's objects, and no others."""

import collections
import ctypes
import dataclasses
import enum
import io
import random
import threading
import time
from pathlib import Path

import numpy
import pytest
import torch

from orchestrate.training import fingerprints
from orchestrate.training.objects.tracker import Tracker
from orchestrate.training.objects.walk import Root
from orchestrate.util import environment


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


@dataclasses.dataclass(slots=True)
class Slotted:
    best: float = 0


Pair = collections.namedtuple("Pair", "first second")


def resumed(make, train, prepare=lambda box: None):
    """Return the trained object, the next attempt's, and what the check has found."""
    first = make()
    second = make()
    tracker = Tracker(lambda: {"box": Root(first)})
    prepare(first)
    tracker.note_first_step()
    train(first)
    torch.save(tracker.save(), file := io.BytesIO())
    file.seek(0)
    tracker = Tracker(lambda: {"box": Root(second)})
    prepare(second)
    return first, second, tracker.restore(torch.load(file, weights_only=False))


def generated(chance, depth=0):
    leaves = [
        lambda: chance.choice([None, True, 3, -0.5, "word", b"\0", Path("a/b"), Phase.MAIN, torch.float16, Box]),
        lambda: numpy.float32(chance.random()),
        lambda: torch.full((chance.randrange(3), 2), chance.random()).to(chance.choice([torch.bfloat16, torch.int64])),
        lambda: numpy.arange(chance.randrange(6000), dtype="f4"),
        lambda: {chance.randrange(9) for _ in range(3)},
        lambda: [chance.random() for _ in range(150)],
        lambda: random.Random(chance.random()),
        lambda: numpy.random.default_rng(chance.randrange(9)),
        lambda: torch.Generator().manual_seed(chance.randrange(9)),
    ]
    if depth > 2 or chance.random() < 0.4:
        return chance.choice(leaves)()
    items = [generated(chance, depth + 1) for _ in range(chance.randrange(4))]
    return chance.choice(
        [
            items,
            tuple(items),
            collections.deque(items, 5),
            Pair(items, 1),
            dict(zip([1, "1", (2, "x")], items, strict=False)),
            collections.defaultdict(list, zip(Phase, items, strict=False)),
            Box(**dict(zip("abc", items, strict=False))),
        ]
    )


def shown(value):
    if isinstance(value, Box):
        return {name: shown(item) for name, item in vars(value).items()}
    if isinstance(value, dict):
        return type(value), getattr(value, "default_factory", None), {key: shown(value[key]) for key in value}
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", None), list(map(shown, value))
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return value.dtype, tuple(value.shape), value.tolist()
    if isinstance(value, random.Random | numpy.random.Generator):
        return value.random()
    if isinstance(value, torch.Generator):
        return torch.rand((), generator=value).item()
    return type(value), value


def within(trained, restored):
    """An attribute that the training has deleted stays in the next attempt."""
    if isinstance(trained, dict):
        return isinstance(restored, dict) and all(within(trained[name], restored.get(name, ...)) for name in trained)
    if isinstance(trained, list | tuple):
        return len(trained) == len(restored) and all(map(within, trained, restored))
    return trained == restored


@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 3000), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_any_values_come_back_over_any_others(seeds):
    for seed in seeds:

        def train(box, seed=seed):
            chance = random.Random(-seed)
            for name in chance.sample("abcde", 3):
                setattr(box, name, generated(chance))

        def make(seed=seed):
            chance = random.Random(seed)
            return Box(**{name: generated(chance) for name in "abcd"})

        first, second, differing = resumed(make, train)
        assert differing == [], seed
        assert within(shown(first), shown(second)), seed


def test_a_list_and_a_tensor_that_others_refer_to_are_changed_in_place():
    outside = []

    def make():
        outside.append(([], torch.zeros(2)))
        return Box(losses=outside[-1][0], sums=outside[-1][1])

    resumed(make, lambda box: (box.losses.append(1), box.sums.add_(2)))
    assert (outside[1][0], outside[1][1].tolist()) == ([1], [2, 2])


def test_a_copy_that_began_as_a_view_does_not_overwrite_the_weights():
    def make():
        weight = torch.nn.Parameter(torch.ones(2))
        return Box(weight=weight, average=weight.data, by_id={id(weight): 0})

    def train(box):
        box.average = box.average / 2
        box.best = box.weight.detach()
        box.by_id[id(box.weight)] = 5

    _, box, differing = resumed(make, train)
    assert (box.weight.tolist(), box.average.tolist(), differing) == ([1, 1], [0.5, 0.5], [])
    assert box.best.data_ptr() == box.weight.data_ptr()
    assert box.by_id == {id(box.weight): 5}


def test_what_is_of_the_attempt_stays_the_attempts(tmp_path, monkeypatch):
    numbers = iter(range(99))

    def prepare(box):
        box.folder = f"/tmp/{next(numbers)}"
        box.port = next(numbers)
        box.started = time.monotonic()

    def train(box):
        box.last_save = time.time()
        box.lock = threading.Lock()
        box.seconds = 0.25

    first, second, differing = resumed(lambda: Box(limit=next(numbers)), train, prepare)
    assert (second.limit, second.folder, second.port, second.seconds, differing) == (1, "/tmp/4", 5, 0.25, [])
    assert second.started > first.started
    assert not hasattr(second, "last_save")


def test_a_path_follows_the_jobs_folder(tmp_path, monkeypatch):
    def prepare(box):
        monkeypatch.setenv(environment.JOB_DIR, str(tmp_path / next(names)))

    def train(box):
        box.best = {str(tmp_path / "parent/best.ckpt"): tmp_path / "parent"}

    names = iter(["parent", "child"])
    assert resumed(Box, train, prepare)[1].best == {str(tmp_path / "child/best.ckpt"): tmp_path / "child"}


def test_a_librarys_object_counts_if_it_is_plain_data():
    import pandas
    from sklearn.preprocessing import StandardScaler

    def train(box):
        box.scaler.partial_fit([[1.0], [3.0]])
        box.table = pandas.DataFrame({"a": [1]})
        box.count.value += 1
        box.slotted.best = 0.5

    _, box, differing = resumed(
        lambda: Box(scaler=StandardScaler(), table=None, count=ctypes.c_int(), slotted=Slotted()), train
    )
    assert (box.scaler.mean_.tolist(), box.table["a"].tolist(), differing) == ([2], [1], [])
    assert (box.count.value, box.slotted.best) == (1, 0.5)


def test_checksums_from_threads_are_those_of_each_tensor_in_its_order():
    large = [torch.rand(600, 600) for _ in range(5)]
    tensors = [torch.rand(3), *large, large[0].T, large[1].numpy(), torch.nn.Parameter(large[2] + 1)]
    threads = threading.active_count()
    with fingerprints.checksums_of(tensors) as checksums:
        assert list(checksums) == list(map(fingerprints.of_tensor, tensors))
    assert threading.active_count() == threads
