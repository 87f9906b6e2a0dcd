"""Rank 1 of three holds the others up in the way that `case` names: for ever, or in good health."""

import atexit
import ctypes
import inspect
import os
import pdb
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import hydra
import torch
import torch.distributed as dist

SILENCE_S = 7


class Items(torch.utils.data.Dataset):
    def __init__(self, count, stuck=False):
        self.count = count
        self.stuck = stuck

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.stuck and index == 3:
            threading.Event().wait()  # in the worker
        return torch.ones(2)


def hold_up(case):
    if case in ("own_code", "torch_timeout"):
        time.sleep(600)  # in its own code
    elif case == "deep":  # the probe's own work grows with the stack and with the collectives so far
        hold_up("deep" if len(inspect.stack(0)) < 400 else "own_code")
    elif case == "polling":
        while not os.path.exists("/no/such/file"):
            time.sleep(0.1)
    elif case == "gil":
        ctypes.PyDLL(None).system(b"exec sleep 600")  # with the GIL held
    elif case == "sigstop":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif case == "mismatch":
        dist.broadcast(torch.ones(1), 0)
    elif case == "computes":
        end = time.monotonic() + SILENCE_S
        while time.monotonic() < end:
            sum(range(3_000_000))
    elif case == "compiles":
        subprocess.run([sys.executable, "-c", f"import time\nwhile time.process_time() < {SILENCE_S / 3}: pass"])
    elif case == "saves":
        with open(os.devnull, "wb", buffering=0) as file:
            for _ in iter(lambda end=time.monotonic() + SILENCE_S: time.monotonic() > end, True):  # noqa: B008
                file.write(bytes(1 << 20))
                time.sleep(0.1)
    elif case == "slow_loop":
        for _step in range(SILENCE_S * 4):
            time.sleep(0.25)
    elif case == "debugger":
        reader, writer = os.pipe()
        threading.Timer(SILENCE_S, os.write, (writer, b"continue\n")).start()
        debugger = pdb.Pdb(stdin=os.fdopen(reader), stdout=sys.stdout)
        debugger.use_rawinput = False
        debugger.set_trace()


@hydra.main(version_base=None)
def main(cfg):
    odd = os.environ["RANK"] == "1"
    if cfg.case == "never_joins" and odd:
        time.sleep(600)  # before joining
    dist.init_process_group("gloo", timeout=timedelta(seconds=1800))
    dist.barrier()
    for _ in range(2000 if cfg.case == "deep" else 0):
        dist.barrier()
    if cfg.case == "all_sleep":
        time.sleep(SILENCE_S)
    if cfg.case in ("worker", "short_epoch"):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        items = Items(4 if odd and cfg.case == "short_epoch" else 8, stuck=odd and cfg.case == "worker")
        for batch in torch.utils.data.DataLoader(items, num_workers=2 if cfg.case == "worker" else 0):
            model(batch).sum().backward()
        dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=1)) if cfg.case == "torch_timeout" else None
    if odd:
        hold_up(cfg.case)
    dist.all_reduce(torch.ones(1), group=group)
    atexit.register(os._exit, 0)  # Taking torch apart takes longer than a case does.


if __name__ == "__main__":
    main()
