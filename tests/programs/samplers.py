"""Returns, for each kind of sampler, every rank's batches in two passes."""

import random

import hydra
import numpy
import torch
from torch.utils import data

import orchestrate

ITEMS = 50


class OwnGenerator:
    """Differently seeded on each rank, and without set_epoch."""

    def __init__(self):
        self.random = random.Random()

    def __len__(self):
        return ITEMS

    def __iter__(self):
        return iter(numpy.array(self.random.sample(range(ITEMS), ITEMS)))


class Uneven(data.IterableDataset):
    def __iter__(self):
        return iter(range(8 + 4 * torch.distributed.get_rank()))


def endless():
    while True:
        yield random.randrange(ITEMS)


@hydra.main(version_base=None)
def main(_):
    me, items = orchestrate.init(), list(range(ITEMS))
    torch.manual_seed(me.rank)
    options = {
        "default": {},
        "workers": {"num_workers": 2},
        "subset": {"sampler": data.SubsetRandomSampler(range(10, 40))},
        "own": {"sampler": OwnGenerator()},
        "ordered": {"sampler": items[::-1]},
        "weighted": {"sampler": data.WeightedRandomSampler([49] + [1] * 49, 3000)},
        "batches": {"batch_sampler": data.BatchSampler(data.RandomSampler(range(48)), 4, False), "batch_size": None},
        "distributed": {"sampler": data.DistributedSampler(range(48))},
        "eval": {"train": False},
        "eval_few": {"train": False, "dataset": [0, 1]},
        "iterable": {"dataset": Uneven()},
        "iterable_eval": {"dataset": Uneven(), "train": False},
    }
    seen = {}
    for name, given in options.items():
        loader = orchestrate.loader(**{"dataset": items, "batch_size": 4, "num_workers": 0, **given})
        seen[name] = [[batch.tolist() for batch in loader] for _ in range(2)]
        assert "iterable" in name or len(loader) == len(seen[name][0]), name
    batches = iter(orchestrate.loader(items, 4, endless(), num_workers=0))
    seen["endless"] = [[next(batches).tolist() for _ in range(5)]]

    first = orchestrate.loader(items, 4, OwnGenerator(), num_workers=1)
    interrupted = iter(first)
    begun = [next(interrupted).tolist() for _ in range(2)]
    orchestrate.Checkpoints(batches=first).save(2)
    second = orchestrate.loader(items, 4, OwnGenerator(), num_workers=0)
    orchestrate.Checkpoints(batches=second).load()
    seen["resumed"] = [begun + [batch.tolist() for batch in second]]

    with orchestrate.rank_zero_first():
        seen["found_prepared"] = (me.job_dir / "prepared").exists()
        (me.job_dir / "prepared").touch()
    torch.distributed.all_gather_object(gathered := [None] * me.world_size, seen)
    return {name: [each[name] for each in gathered] for name in seen}


if __name__ == "__main__":
    main()
