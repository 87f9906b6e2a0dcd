import random

import numpy
import pytest
import torch
from forked_ranks import Job
from harness import PROGRAMS

import orchestrate


@pytest.fixture(scope="module")
def seen(ask, tmp_path_factory):
    training = Job(ask, tmp_path_factory.mktemp("samplers"), "script", file=str(PROGRAMS / "samplers.py"))
    outcome = training.attempt(ranks=3, config={})
    assert outcome["error"] is None
    return outcome["result"]


def items(ranks, epoch=0):
    return [item for epochs in ranks for batch in epochs[epoch] for item in batch]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("default", range(50)),
        ("workers", range(50)),
        ("own", range(50)),
        ("subset", range(10, 40)),
        ("batches", range(48)),
        ("distributed", range(48)),
    ],
)
def test_a_random_sampler_is_drawn_once_shared_out_and_redrawn(seen, name, expected):
    assert sorted(items(seen[name], 0)) == sorted(items(seen[name], 1)) == list(expected)
    assert items(seen[name], 0) != items(seen[name], 1)
    assert len({len(batches) for epochs in seen[name] for batches in epochs}) == 1


@pytest.mark.slow
def test_a_deterministic_sampler_keeps_its_order(seen):
    assert [epochs[0][0] for epochs in seen["ordered"]] == [[49 - r - 3 * i for i in range(4)] for r in range(3)]
    assert items(seen["ordered"], 0) == items(seen["ordered"], 1)


@pytest.mark.slow
def test_the_weights_hold(seen):
    drawn = items(seen["weighted"])
    assert len(drawn) == 3000
    assert 0.45 < drawn.count(0) / 3000 < 0.55


@pytest.mark.slow
def test_evaluation_sees_each_item_once_also_with_fewer_items_than_ranks(seen):
    assert sorted(items(seen["eval"])) == list(range(50))
    assert [epochs[0] for epochs in seen["eval_few"]] == [[[0]], [[1]], []]


@pytest.mark.slow
def test_uneven_iterables_end_together_in_training_only(seen):
    assert [len(epochs[1]) for epochs in seen["iterable"]] == [2, 2, 2]
    assert [len(epochs[1]) for epochs in seen["iterable_eval"]] == [2, 3, 4]


@pytest.mark.slow
def test_an_endless_sampler_is_shared_out(seen):
    assert len(items(seen["endless"])) == 60
    assert seen["endless"][0] != seen["endless"][1]


@pytest.mark.slow
def test_a_resumed_epoch_finishes_the_same_draw(seen):
    assert sorted(items(seen["resumed"])) == list(range(50))


@pytest.mark.slow
def test_rank_zero_goes_first(seen):
    assert seen["found_prepared"] == [False, True, True]


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.tensor([index, torch.rand(()), numpy.random.rand(), random.random()])


@pytest.mark.parametrize("seed", range(10))
def test_a_resume_gives_the_same_batches_and_loads_no_others(seed):
    def make():
        torch.manual_seed(seed)
        sampler = torch.utils.data.RandomSampler(range(20), generator=torch.Generator().manual_seed(seed))
        return orchestrate.loader(Augmented(), 4, sampler if seed % 2 else None, num_workers=0)

    unbroken = make()
    stop = random.Random(seed).randrange(15)
    states = []
    batches = []
    while unbroken.epoch < 3:
        for batch in unbroken:
            batches.append(batch.tolist())
            states.append(unbroken.state_dict())
    resumed = make()
    rest = []
    resumed.load_state_dict(states[stop])
    while resumed.epoch < 3:
        rest += [batch.tolist() for batch in resumed]
    assert rest == batches[stop + 1 :]
    assert len(resumed.dataset.loaded) == 4 * len(rest)


PEEKS = [
    "next(iter(batches))",
    "next(\n    iter(batches), None\n)",
    "next(iter(batches if batches else None)).shape",
    "[next(iter(each['train'])) for each in [{'train': batches}]]",
]
LOOPS = [
    "seen += [next(iter(batch)) for batch in batches]",
    "for batch in batches: seen.append(batch)  # no next(iter(batches))",
    "seen += [*iter(batches)] * next(iter([1]))",
    "rest = iter(batches)\nwhile (batch := next(rest, None)) is not None: seen.append(batch)",
]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("peek", PEEKS)
def test_after_a_save_at_the_last_batch_a_peek_gets_a_batch_and_the_loop_none(peek, loop):
    saved, batches = (orchestrate.loader(range(4), 2, num_workers=0) for _ in range(2))
    batches.load_state_dict([saved.state_dict() for _ in saved][-1])
    program = {"batches": batches, "seen": []}
    exec(f"assert ({peek}) is not None", program)
    assert batches.epoch == 0
    exec(loop, program)
    assert (program["seen"], batches.epoch) == ([], 1)
