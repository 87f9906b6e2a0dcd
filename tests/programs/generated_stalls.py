"""Four ranks on a 2x2 mesh. A seed chooses a rank, the step and the call before which it hangs or is slow, and how."""

import atexit
import contextlib
import http.server
import multiprocessing
import os
import random
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import hydra
import psutil
import torch
import torch.distributed as dist

SLOW_S = 7


def waits():
    threading.Event().wait()


def spins():
    while True:
        pass


def polls():
    tries = 0
    while not os.path.exists("never"):
        tries += 1
        time.sleep(0.2)


def loses_its_pool():
    multiprocessing.Pool(1).map(os._exit, [1])


def loops_over_names():
    for _name in [f"file{n}" for n in range(3 * SLOW_S)]:
        time.sleep(1 / 3)


def runs_short_children():
    return [subprocess.run(["sleep", "0.5"]) for _name in map(str, range(2 * SLOW_S))]


def uses_a_thread_pool():
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(time.sleep, [0.5] * 4 * SLOW_S))


def computes():
    end = time.monotonic() + SLOW_S
    while time.monotonic() < end:
        sum(range(100_000))


def downloads():
    urllib.request.urlopen(os.environ["SLOW_SERVER"]).read()


def uploads():
    urllib.request.urlopen(os.environ["SLOW_SERVER"], bytes(SLOW_S * 3_000_000)).read()


class SlowServer(http.server.BaseHTTPRequestHandler):
    """The test runs this, outside the job."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        for _ in range(10 * SLOW_S):
            self.wfile.write(bytes(20_000))
            time.sleep(0.1)

    def do_POST(self):
        for _ in range(10 * SLOW_S):
            self.rfile.read(300_000)
            time.sleep(0.1)
        self.send_response(200)
        self.end_headers()


def heartbeat():
    while True:
        print("alive")
        time.sleep(0.3)


def monitor():
    while True:
        psutil.Process().memory_full_info()
        psutil.net_io_counters()
        time.sleep(0.5)


HANGS = [waits, spins, polls, loses_its_pool]
HEALTHY = [loops_over_names, runs_short_children, uses_a_thread_pool, computes, downloads, uploads]
CALLS = ["world", "row", "column", "pipeline", "batch", "store", "backward"]


def plan(seed, kinds):
    """Return the rank, the step, the call, what the rank does there, and every rank's background thread."""
    rng = random.Random(seed)
    rank = rng.randrange(4)
    call = CALLS[seed % len(CALLS)]
    background = rng.choice([None, heartbeat, monitor])
    return rank, rng.randrange(3), call, kinds[seed % len(kinds)], background if kinds is HANGS else None


@hydra.main(version_base=None)
def main(cfg):
    odd, odd_step, odd_call, trouble, background = plan(cfg.seed, HANGS if cfg.hangs else HEALTHY)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    one = torch.ones(1)
    rows, columns = ([dist.new_group(each) for each in pairs] for pairs in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    store = dist.distributed_c10d._get_default_store()
    if background:
        threading.Thread(target=background, daemon=True).start()

    @contextlib.contextmanager
    def at(step, call):
        if (rank, step, call) == (odd, odd_step, odd_call):
            trouble()
        yield

    for step in range(3):
        with at(step, "world"):
            dist.all_reduce(one)
        with at(step, "row"):
            dist.all_reduce(one, group=rows[rank // 2])
        with at(step, "column"):
            dist.all_gather([torch.ones(1), torch.ones(1)], one, group=columns[rank % 2])
        with at(step, "pipeline"):
            dist.recv(one, rank - 1) if rank else None
            dist.send(one, rank + 1) if rank < 3 else None
        with at(step, "batch"):
            ring = [dist.P2POp(dist.isend, one, (rank + 1) % 4), dist.P2POp(dist.irecv, torch.ones(1), (rank - 1) % 4)]
            for work in dist.batch_isend_irecv(ring):
                work.wait()
        with at(step, "store"):
            store.set(f"{step}", "") if rank == odd else store.get(f"{step}")
        with at(step, "backward"):
            model(torch.ones(1)).backward()
    atexit.register(os._exit, 0)  # Taking torch apart takes longer than a case does.


if __name__ == "__main__":
    main()
