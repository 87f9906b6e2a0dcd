"""A job that is stopped and resumed sees the batches of one that never stopped, or it fails."""

import itertools
import json
import multiprocessing
import os
import random
import signal
import warnings

import numpy
import pytest
import torch
from torch.utils import data
from variants import long, long_but_for

import orchestrate
from orchestrate.util import environment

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


def job(make, folder, stop=None, limit=None, peek=""):
    """Return the batches of three epochs. With a `limit` they are left early, and saves come only between them."""
    torch.manual_seed(0)
    random.seed(0)
    numpy.random.seed(0)
    batches = make()
    sampler = getattr(getattr(batches, "_order", None), "_sampler", None)
    checkpoints = orchestrate.Checkpoints(
        folder, batches=batches, sampler=sampler if type(sampler) is Savable else None
    )
    step = checkpoints.load()
    seen = []
    for _ in range(peek.count("first")):
        next(iter(batches))
    while batches.epoch < 3:
        for batch in itertools.islice(batches, limit):
            seen.append([batch.tolist(), torch.rand(()).item()])  # The model draws too.
            step += 1
            if peek == "within" and step % 4 == 0:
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


PEEKS = ["", "first", "first, first", "within"]
PEEKS_IN_CI = [  # Each loader once, and each kind of peek.
    ("map", ""),
    ("map", "first, first"),
    ("map, workers", "within"),
    ("stream, python", "first, first"),
    ("stream, numpy, worker", "first"),
    ("stream, lazy", "within"),
    ("stream, lazy, workers", "within"),
    ("stream, new workers", ""),
    ("batches without a length", "first"),
    ("sampler that is a part", ""),
]


@pytest.mark.filterwarnings("error:this loader's")
@pytest.mark.parametrize(("name", "peek"), long_but_for(PEEKS_IN_CI, itertools.product(LOADERS, PEEKS)))
def test_a_resume_at_any_step_is_exact_and_a_peek_changes_nothing(tmp_path, name, peek):
    whole = job(LOADERS[name], tmp_path / "whole")
    assert len(whole) == 18
    assert [batch for batch, _ in whole[:6]] != [batch for batch, _ in whole[6:12]]
    for stop in {6, random.Random(name + peek).randrange(1, 18)}:
        assert resumed(LOADERS[name], tmp_path / str(stop), stop, peek=peek) == whole


@pytest.mark.filterwarnings("ignore:this loader's")
@pytest.mark.parametrize(
    "name", long_but_for(["map", "stream, lazy", "stream, numpy, worker", *ENDLESS], LOADERS | ENDLESS)
)
def test_an_epoch_that_is_left_early_has_ended(tmp_path, name):
    make = (LOADERS | ENDLESS)[name]
    whole = job(make, tmp_path / "whole", limit=4)
    assert len(whole) == 12
    for stop in (4, 8):
        assert resumed(make, tmp_path / str(stop), stop, limit=4) == whole


@pytest.mark.long
def test_an_endless_sampler_is_resumed_beyond_its_first_chunk(tmp_path):
    whole = job(ENDLESS["batches"], tmp_path / "whole", limit=1500)
    assert resumed(ENDLESS["batches"], tmp_path / "parts", 3000, limit=1500) == whole


def test_a_program_that_takes_one_batch_from_each_epoch_gets_new_ones(tmp_path):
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


class Counting(data.IterableDataset):
    epochs = 0

    def __iter__(self):
        self.epochs += 1
        return iter(range(self.epochs, self.epochs + 12))


class Noisy(Augmented):
    def __init__(self):
        self.noise = numpy.random.default_rng(0)

    def __getitem__(self, index):
        return index + 100 * int(self.noise.integers(9))


class Mixing:
    def __init__(self):
        self.chance = random.Random(0)

    def __call__(self, items):
        return torch.tensor(items) + 1000 * self.chance.randrange(9)


class Paired(Augmented):
    """It draws new partners after each twelve items."""

    def __init__(self):
        self.partners = list(range(12))
        self.count = 0

    def __getitem__(self, index):
        self.count += 1
        if self.count % 12 == 0:
            self.partners = random.sample(range(12), 12)
        return self.partners[index]


KEEPING_STATE = {
    "collate function": lambda: loader(Augmented(), collate_fn=Mixing()),
    "map with a list": lambda: loader(Paired()),
    "own generator": lambda: loader(OwnGenerator()),
    "shuffled in place": lambda: loader(InPlace()),
    "counter": lambda: loader(Counting()),
    "counter in a worker": lambda: loader(Counting(), num_workers=1),
    "generator in a worker": lambda: loader(OwnGenerator(), num_workers=1),
    "map with a generator": lambda: loader(Noisy()),
}


@pytest.fixture
def launched(tmp_path, monkeypatch):
    monkeypatch.setenv(environment.JOB_DIR, str(tmp_path))


@pytest.mark.parametrize("stops", [[8], *long([3, 6, 14])], ids=str)
@pytest.mark.parametrize("name", KEEPING_STATE)
def test_what_a_dataset_keeps_in_itself_comes_back(tmp_path, launched, name, stops):
    whole = job(KEEPING_STATE[name], tmp_path / "whole")
    for stop in stops:
        assert resumed(KEEPING_STATE[name], tmp_path / str(stop), stop) == whole


def test_a_stream_that_gives_other_items_fails_the_resume(tmp_path, launched):
    job(lambda: loader(Stream(lambda: range(12))), tmp_path, stop=8)
    with pytest.raises(RuntimeError, match="the dataset has not repeated"):
        job(lambda: loader(Stream(lambda: range(1, 13))), tmp_path)


def test_a_stream_that_nothing_seeds_resumes(tmp_path, launched):
    def make():
        return loader(Stream(lambda: random.SystemRandom().sample(range(10**6), 12)))

    assert len(resumed(make, tmp_path, 8)) == 18


def limited_job(folder, stop=None):
    """Four epochs of four batches, of six. It saves in the middle of an epoch."""
    torch.manual_seed(0)
    batches = LOADERS["map"]()
    seen = []
    checkpoints = orchestrate.Checkpoints(folder, batches=batches)
    step = checkpoints.load()
    while batches.epoch < 4:
        for batch in itertools.islice(batches, 4):
            seen.append(batch.tolist())
            step += 1
            if step == stop:
                checkpoints.save(step)
                return seen
    return seen


@pytest.mark.parametrize("stop", [6, 8, 11])
def test_a_limit_does_not_count_anew_from_a_resume(tmp_path, launched, stop):
    assert limited_job(tmp_path, stop) + limited_job(tmp_path) == limited_job(tmp_path / "whole")


@pytest.mark.parametrize("stop", [1, 3])
def test_a_limit_that_no_earlier_epoch_has_shown_fails_the_job(tmp_path, launched, stop):
    limited_job(tmp_path, stop)
    with pytest.raises(RuntimeError, match="did not end where it would have"):
        limited_job(tmp_path)


def test_the_rest_of_an_epoch_is_not_skipped_in_silence(tmp_path, launched):
    batches = LOADERS["map"]()
    list(itertools.islice(batches, 2))
    orchestrate.Checkpoints(tmp_path, batches=batches).save(2)
    with pytest.raises(RuntimeError, match="the rest of that epoch was skipped"):
        job(LOADERS["map"], tmp_path)


def one_epoch_with_a_signal(folder):
    """Runs in a process of its own, as `should_stop` takes the signals."""
    warnings.filterwarnings("error", "this loader's")
    torch.manual_seed(0)
    batches = orchestrate.loader(range(12), 2, num_workers=0)
    checkpoints = orchestrate.Checkpoints(folder, batches=batches)
    step = checkpoints.load()
    seen = []
    for batch in batches:
        step += 1
        seen += batch.tolist()
        if orchestrate.should_stop():
            break
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
    checkpoints.save(step)
    (folder / "seen.json").write_text(json.dumps(seen))


def test_an_epoch_that_is_left_in_order_to_stop_is_resumed(tmp_path):
    seen = []
    for _ in range(2):
        attempt = multiprocessing.get_context("fork").Process(target=one_epoch_with_a_signal, args=[tmp_path])
        attempt.start()
        attempt.join()
        assert attempt.exitcode == 0
        seen.append(json.loads((tmp_path / "seen.json").read_text()))
    assert len(seen[0]) == 6
    assert sorted(seen[0] + seen[1]) == list(range(12))
