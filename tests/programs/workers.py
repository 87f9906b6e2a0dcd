"""Each case returns what its loader's workers saw. Under fork, all but the deadlocks work."""

import argparse
import atexit
import logging
import mmap
import multiprocessing
import os
import sqlite3
import sys
import threading
from pathlib import Path

import hydra
import numpy
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

# isort: split
import helper  # It acts when imported, so before torch it would make every rank start cold.

LOCK = threading.Lock()
MISSING = object()
TOKENIZER = None
REGISTRY = {}
TABLE = numpy.zeros(3)
DATABASE = None


class Calls(Dataset):
    scale = 1

    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.function(index)


class ByRank(IterableDataset):
    def __iter__(self):
        yield dist.is_initialized(), dist.get_rank(), dist.get_world_size()


def load(dataset, **options):
    dataset = dataset if isinstance(dataset, Dataset) else Calls(dataset)
    return list(DataLoader(dataset, **{"batch_size": None, "num_workers": 2, "collate_fn": lambda x: x, **options}))


def tokenize(index):
    return TOKENIZER(index) + REGISTRY["offset"] + helper.lookup() + float(TABLE[0]) * Calls.scale


def lambdas():
    offset = 10
    seen = load(
        lambda i: i + offset,
        collate_fn=lambda x: (x, os.environ["W"]),
        worker_init_fn=lambda w: os.environ.update(W=str(w)),
    )
    return [list(pair) for pair in seen]


def local_class():
    class Local(Calls):
        def __getitem__(self, index):
            return super().__getitem__(index) * 2

    return load(Local(abs))


def persistent():
    loaders = [DataLoader(Calls(lambda _: os.getpid()), num_workers=1, persistent_workers=True) for _ in range(2)]
    passes = [[(int(a), int(b)) for a, b in zip(*loaders, strict=True)] for _ in range(2)]
    return passes[0] == passes[1] and passes[0][0][0] != passes[0][0][1]


def iterable():
    dist.init_process_group("gloo")
    return [list(item) for item in load(ByRank(), num_workers=1)]


def process_state():
    os.environ["LATE"] = "set"
    os.chdir("/usr")
    torch.set_default_dtype(torch.float64)
    return load(lambda _: [os.environ["LATE"], os.getcwd(), str(torch.ones(1).dtype)])[0]


def changed_globals():
    global TOKENIZER
    TOKENIZER = lambda index: index  # noqa: E731
    REGISTRY["offset"] = 10
    helper.VOCABULARY.append(100)
    TABLE[0] = 1000
    Calls.scale = 2
    first = load(tokenize)
    REGISTRY["offset"] = 20
    return first + load(tokenize)


def late_module():
    import late

    late.STATE["value"] = 7
    with late.LOCK:
        return load(late.read)


def closure_state():
    helper.remember(5)
    return load(lambda _: helper.recall())


def sentinel():
    missing = MISSING
    return load(lambda _: missing is MISSING)


def unnamed_global():
    helper.SETTINGS = argparse.Namespace(value=1)
    helper.PLAIN = 3
    names = {"plain": "PLAIN", "object": "SETTINGS"}
    plain = load(lambda _: getattr(helper, names["plain"]))
    return plain + load(lambda _: getattr(helper, names["object"]).value)


def holds_lock():
    dataset = Calls(abs)
    dataset.parts = {"db": threading.Lock()}
    return load(dataset) + load(dataset)


def global_database():
    global DATABASE
    DATABASE = sqlite3.connect(":memory:")
    return load(lambda _: DATABASE.execute("select 6").fetchone()[0])


def arrays():
    numpy.save("mapped.npy", numpy.arange(12).reshape(3, 4))
    mapped = numpy.load("mapped.npy", mmap_mode="r")[1:, ::2]
    strided = numpy.arange(8)[::2]
    tensor = torch.arange(6.0)
    shared = torch.zeros(2).share_memory_()

    def item(index):
        shared[index] = 9
        strided[0] = -1
        return [int(mapped[index, 1]), int(strided[index + 1]), float(tensor[2:][index]), type(mapped).__name__]

    seen = load(item) + [batch[0].tolist() for batch in DataLoader(TensorDataset(tensor), 6, num_workers=1)]
    return [*seen, shared.tolist(), int(strided[0]), tensor.is_shared()]


def shared_array():
    cache = numpy.frombuffer(mmap.mmap(-1, 16))
    load(lambda index: cache.__setitem__(index, 4))
    return cache.tolist()


def random_streams():
    import random

    draws = load(lambda _: [torch.rand(1).item(), numpy.random.rand(), random.random()])
    return len({value for draw in draws for value in draw})


def logs():
    return load(lambda _: logging.getLogger("data").info("from a worker") or hydra.utils.get_original_cwd() != "")


def explicit_context():
    return load(lambda _: os.getppid(), multiprocessing_context="fork") == [os.getpid()] * 2


def own_start_method():
    torch.multiprocessing.set_start_method("fork")
    return load(lambda _: os.getppid()) == [os.getpid()] * 2


def own_pool():
    load(abs)
    unset = multiprocessing.get_start_method(allow_none=True) is None
    with multiprocessing.Pool(1) as pool:
        python_default = "fork" if sys.version_info < (3, 14) else "forkserver"
        kept = multiprocessing.get_start_method() == python_default and pool.apply(abs, (-1,)) == 1
    return unset and kept and os.getpid() not in load(lambda _: os.getppid())


def locked(index):
    with LOCK:
        return index


def held_lock():
    held = threading.Event()
    threading.Thread(target=lambda: (LOCK.acquire(), held.set(), threading.Event().wait()), daemon=True).start()
    held.wait()
    return load(locked)


def parallel_sum(_):
    torch.set_num_threads(4)
    return int(torch.ones(1 << 22).sum())


def openmp():
    parallel_sum(0)
    return load(parallel_sum)


@hydra.main(version_base=None)
def main(cfg):
    os.chdir(Path(hydra.core.hydra_config.HydraConfig.get().runtime.output_dir))
    seen = globals()[cfg.case]()
    if cfg.get("hurries"):  # Taking torch apart takes several times as long as a case does.
        atexit.register(os._exit, 0)
    return seen


if __name__ == "__main__":
    main()
