"""A job that is stopped and resumed sees the batches of one that never stopped, or is told that it may not."""

import itertools
import random
import warnings

import numpy
import pytest
import torch
from torch.utils import data

import orchestrate

pytestmark = pytest.mark.slow


class Augmented(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + 100 * random.randrange(9)


class Stream(data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def shuffle_buffer():
    buffer = []
    for item in range(12):
        buffer.append(item)
        if len(buffer) == 4:
            yield buffer.pop(int(torch.randint(4, ())))
    yield from buffer


class Batches:
    """It has a generator of its own, and no length."""

    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        for _ in range(6):
            yield self.rng.sample(range(12), 2)


class Savable(Batches):
    def state_dict(self):
        return {"rng": self.rng.getstate()}

    def load_state_dict(self, state):
        self.rng.setstate(state["rng"])


class Endless:
    def __init__(self):
        self.rng = numpy.random.default_rng(0)

    def __iter__(self):
        while True:
            yield from self.rng.permutation(12)


class EndlessWithLength(Endless):
    def __len__(self):
        return 12


def loader(dataset, **options):
    return orchestrate.loader(dataset, **{"batch_size": 2, "num_workers": 0, **options})


LOADERS = {
    "map": lambda: loader(Augmented()),
    "map, workers": lambda: loader(Augmented(), num_workers=2),
    "stream, python": lambda: loader(Stream(lambda: random.sample(range(12), 12))),
    "stream, numpy, worker": lambda: loader(Stream(lambda: numpy.random.permutation(12)), num_workers=1),
    "stream, lazy": lambda: loader(Stream(shuffle_buffer)),
    "stream, lazy, workers": lambda: loader(Stream(shuffle_buffer), num_workers=2, batch_size=4),
    "stream, new workers": lambda: loader(Stream(shuffle_buffer), num_workers=1, persistent_workers=False),
    "batches without a length": lambda: loader(Augmented(), batch_sampler=Batches()),
    "sampler that is a part": lambda: loader(Augmented(), batch_sampler=Savable(), num_workers=1),
}
ENDLESS = {
    "batches": lambda: loader(Augmented(), batch_sampler=data.BatchSampler(Endless(), 2, drop_last=True)),
    "with a length": lambda: loader(Augmented(), sampler=EndlessWithLength()),
}


def job(make, folder, stop=None, limit=None, look=""):
    """Return the batches of three passes. With a `limit` passes are left early, and saves come only between them."""
    torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
    batches = make()
    sampler = getattr(getattr(batches, "_order", None), "_sampler", None)
    checkpoints = orchestrate.Checkpoints(
        folder, batches=batches, sampler=sampler if type(sampler) is Savable else None
    )
    step, seen = checkpoints.load(), []
    for _ in range(look.count("first")):
        next(iter(batches))
    while batches.epoch < 3:
        for batch in itertools.islice(batches, limit):
            seen.append([batch.tolist(), torch.rand(()).item()])  # The model draws too.
            step += 1
            if look == "within" and step % 4 == 0:
                next(iter(batches))
            if step == stop and not limit:
                checkpoints.save(step)
                return seen
        checkpoints.save(step)
        if step == stop:
            break
    return seen


def resumed(make, folder, stop, **options):
    return job(make, folder, stop, **options) + job(make, folder, **options)


@pytest.mark.filterwarnings("error:this loader's")
@pytest.mark.parametrize("look", ["", "first", "first, first", "within"])
@pytest.mark.parametrize("name", LOADERS)
def test_a_resume_at_any_step_is_exact_and_a_look_changes_nothing(tmp_path, name, look):
    whole = job(LOADERS[name], tmp_path / "whole")
    assert len(whole) == 18 and [batch for batch, _ in whole[:6]] != [batch for batch, _ in whole[6:12]]
    for stop in {6, random.Random(name + look).randrange(1, 18)}:
        assert resumed(LOADERS[name], tmp_path / str(stop), stop, look=look) == whole


@pytest.mark.filterwarnings("ignore:this loader's")
@pytest.mark.parametrize("name", LOADERS | ENDLESS)
def test_a_pass_that_is_left_early_has_ended(tmp_path, name):
    make = (LOADERS | ENDLESS)[name]
    whole = job(make, tmp_path / "whole", limit=4)
    assert len(whole) == 12
    for stop in (4, 8):
        assert resumed(make, tmp_path / str(stop), stop, limit=4) == whole


@pytest.mark.long
def test_an_endless_sampler_is_resumed_beyond_its_first_chunk(tmp_path):
    whole = job(ENDLESS["batches"], tmp_path / "whole", limit=1500)
    assert resumed(ENDLESS["batches"], tmp_path / "parts", 3000, limit=1500) == whole


def test_a_program_that_takes_one_batch_from_each_pass_gets_new_ones(tmp_path):
    whole = job(LOADERS["map"], tmp_path / "whole", limit=1)
    assert len({str(batch) for batch, _ in whole}) == 3
    assert resumed(LOADERS["map"], tmp_path / "parts", 4, limit=1) == whole


class OwnGenerator(data.IterableDataset):
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return iter(self.rng.sample(range(12), 12))


class InPlace(data.IterableDataset):
    def __init__(self):
        self.items = list(range(12))

    def __iter__(self):
        random.shuffle(self.items)
        return iter(self.items)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (OwnGenerator, "OwnGenerator.rng is a generator"),
        (InPlace, "changes the dataset's attributes"),
        (lambda: Stream(lambda: random.SystemRandom().sample(range(10**6), 12)), "has not repeated"),
    ],
)
def test_where_a_resume_cannot_be_exact_it_says_so_once(tmp_path, make, words):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        resumed(lambda: loader(make()), tmp_path, 8)
    assert [words in str(each.message) for each in said] == [True]


def test_a_resume_in_the_middle_of_a_short_pass_says_that_the_limit_counts_anew():
    first, second = LOADERS["map"](), LOADERS["map"]()
    list(itertools.islice(first, 4))
    states = [first.state_dict() for _ in itertools.islice(first, 4)]
    second.load_state_dict(states[1])
    with pytest.warns(UserWarning, match="islice"):
        list(itertools.islice(second, 4))


def test_a_pass_that_is_left_in_order_to_stop_is_continued(project):
    script = """
        import os, signal, sys, torch, orchestrate
        torch.manual_seed(0)
        batches = orchestrate.loader(range(12), 2, num_workers=0)
        checkpoints = orchestrate.Checkpoints(batches=batches)
        step = checkpoints.load()
        for step, batch in enumerate(batches, step + 1):
            print(*batch.tolist())
            if orchestrate.should_stop():
                break
            if step == 2:
                os.kill(os.getpid(), signal.SIGTERM)
        checkpoints.save(step)
    """
    first, second = (project.python(project.write("stops.py", script)) for _ in range(2))
    assert len(first.out.split()) == 6 and sorted(map(int, (first.out + second.out).split())) == list(range(12))
    assert "may differ" not in second.err
