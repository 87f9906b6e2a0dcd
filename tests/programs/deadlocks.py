"""Each case returns the batches of a loader whose forked workers get stuck, and those of one whose workers do not."""

import atexit
import ctypes
import logging
import multiprocessing
import multiprocessing.pool
import os
import random
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import hydra
import numpy
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

LOCK = threading.Lock()
EXECUTOR = ThreadPoolExecutor(1)


class Items(Dataset):
    """From item `first` on, each calls `obstacle`. Its values come from every kind of generator."""

    def __init__(self, obstacle, first, count=12):
        self.obstacle = obstacle
        self.first = first
        self.count = count
        self.own = random.Random(1)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index >= self.first:
            self.obstacle(self)
        return torch.tensor([index, random.random(), numpy.random.rand(), torch.rand(()), self.own.random()])


class Stream(Items, IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        indices = list(range(self.count))[worker.id :: worker.num_workers]
        return map(self.__getitem__, indices)


class Rows(Items, IterableDataset):
    """It reads a source that was opened before the workers started."""

    def __iter__(self):
        return (self[int(line)] for line in self.source)


def batches(dataset, **options):
    torch.manual_seed(0)
    loader = DataLoader(dataset, **{"batch_size": 2, "num_workers": 2, **options})
    return [[batch.tolist() for batch in loader] for _ in range(2)]


def hold(lock, seconds=None):
    """Have another thread take the lock, and keep it for that long."""
    held = threading.Event()

    def keep():
        with lock:
            held.set()
            threading.Event().wait(seconds)

    threading.Thread(target=keep, daemon=True).start()
    held.wait()


def take_lock(_):
    with LOCK:  # the global lock
        pass


def take_own_lock(dataset):
    with dataset.lock:
        pass


def mutex():
    """Return a mutex of the C library's, of which each interpreter has its own."""
    kept = logging.getLogger("mutex").filters
    if not kept:
        kept.append(ctypes.create_string_buffer(64))
    return kept[0]


def take_mutex_with_the_gil(_):
    libc = ctypes.PyDLL(None)
    libc.pthread_mutex_lock(mutex())
    libc.pthread_mutex_unlock(mutex())


def use_openmp(_):
    torch.set_num_threads(4)
    torch.ones(1 << 20).sum()


def use_cuda(_):
    """Raise as torch does in a child of a process that has initialised CUDA."""
    if os.getppid() == int(os.environ["RANK_PID"]):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, ...")


def first_batch():
    hold(LOCK)
    return Items(take_lock, 0), {}


def later_batch():
    hold(LOCK)
    return Items(take_lock, 7), {}


def iterable():
    hold(LOCK)
    return Stream(take_lock, 7), {}


def persistent_iterable():
    hold(LOCK)
    return Stream(take_lock, 9), {"persistent_workers": True}


def after_many_batches():
    hold(LOCK)
    return Items(take_lock, 1200, count=1210), {"batch_size": 1, "num_workers": 1, "persistent_workers": True}


def database():
    """The server cannot take a database, so only a fork can cure this."""
    hold(LOCK)
    dataset = Items(take_lock, 5)
    dataset.database = sqlite3.connect(":memory:")
    return dataset, {}


def lock_in_dataset():
    dataset = Items(take_own_lock, 3)
    dataset.lock = threading.RLock()
    hold(dataset.lock)
    return dataset, {}


def with_the_gil():
    ctypes.CDLL(None).pthread_mutex_lock(mutex())
    return Items(take_mutex_with_the_gil, 6), {}


def openmp():
    use_openmp(None)
    return Items(use_openmp, 4), {}


def executor():
    EXECUTOR.submit(int).result()
    return Items(lambda _: EXECUTOR.submit(int).result(), 4), {}


def thread_pool():
    dataset = Items(lambda dataset: dataset.pool.apply(int), 4)
    dataset.pool = multiprocessing.pool.ThreadPool(1)
    return dataset, {}


def cuda():
    """On a busy machine, a worker that is killed may die before its killer runs again. Here it always does."""
    sys.addaudithook(lambda event, given: event == "os.kill" and (ctypes.CDLL(None).kill(*given), time.sleep(0.2)))
    os.environ["RANK_PID"] = str(os.getpid())
    return Items(use_cuda, 5), {}


def open_file():
    hold(LOCK)
    with open("rows", "w") as file:
        file.write("0\n" * 5000 + "7\n" * 20000)
    dataset = Rows(take_lock, 7)
    dataset.source = open("rows")  # noqa: SIM115
    return dataset, {"num_workers": 1, "batch_size": 100}


def global_file():
    """No batch has come yet, so only the file's position shows that its first lines are gone."""
    hold(LOCK)
    source = open(__file__)  # noqa: SIM115
    return Items(lambda dataset: (source.readline(), take_lock(dataset)), 0), {}


def pipe():
    hold(LOCK)
    dataset = Rows(take_lock, 0)
    dataset.source = subprocess.Popen(["seq", "5000"], stdout=subprocess.PIPE).stdout
    return dataset, {"num_workers": 1}


def unseeded():
    hold(LOCK)
    dataset = Items(take_lock, 7)
    dataset.own = random.SystemRandom()
    return dataset, {}


def no_exact_copy():
    dataset, _ = with_the_gil()
    dataset.database = sqlite3.connect(":memory:")
    return dataset, {"num_workers": 1}


def hashes():
    dataset, _ = with_the_gil()
    dataset.labels = {"cat", "dog"}
    return dataset, {"num_workers": 1}


def unpicklable():
    return [0], {"num_workers": 1, "collate_fn": lambda _: lambda: 0}


def slow():
    """One worker waits in each of the ways that will end by themselves."""
    shared = multiprocessing.Lock()
    hold(shared, 2)
    waits = [
        lambda: time.sleep(2),
        lambda: threading.Event().wait(2),
        lambda: ThreadPoolExecutor().submit(time.sleep, 2).result(),
        lambda: subprocess.run(["sleep", "2"]),
        lambda: (shared.acquire(), shared.release()),
        lambda: (timer := threading.Timer(2, int), timer.start(), timer.join()),
    ]
    dataset = Items(lambda _: waits[torch.utils.data.get_worker_info().id](), 0, count=6)
    return dataset, {"batch_size": 1, "num_workers": 6}


@hydra.main(version_base=None)
def main(cfg):
    dataset, options = globals()[cfg.case]()
    troubled = batches(dataset, **options)
    dataset.first = dataset.count
    untroubled = batches(dataset, **options, multiprocessing_context="fork")
    if cfg.case not in ("first_batch", "executor"):  # Taking torch apart takes longer than a case does.
        atexit.register(os._exit, 0)
    return [troubled, untroubled]


if __name__ == "__main__":
    main()
