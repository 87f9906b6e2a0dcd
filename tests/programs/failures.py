"""Rank 1 of three fails in the way that `case` names. Nothing here knows about the launcher."""

import ctypes
import os
import signal
import sys
import threading
import time

import hydra
import torch
import torch.distributed as dist


class TwoArguments(Exception):
    def __init__(self, what, lock):
        super().__init__(what)
        self.lock = lock


class Exhausting(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        segment = f"/dev/shm/torch_{os.getpid()}_1_0"  # torch names each shared tensor so, for an instant.
        open(segment, "w").close()
        print("segment", segment, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


def fail(case):
    if case in ("raise", "peers_sleep", "rank0_returned"):
        raise ValueError("bad batch")
    if case == "thread":
        threading.Thread(target=time.sleep, args=(600,)).start()
        raise ValueError("bad batch")
    if case == "unpicklable":
        raise TwoArguments("no pickle", threading.Lock())
    if case == "segfault":
        ctypes.string_at(0)
    if case == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if case == "exit3":
        sys.exit(3)
    if case == "exit0":
        sys.exit(0)
    if case == "hard_exit":
        os._exit(4)
    if case == "files":
        return [open(os.devnull) for _ in range(10**7)]
    if case == "disk":
        with open("/dev/full", "w") as file:
            file.write("weights")
    if case == "worker":
        next(iter(torch.utils.data.DataLoader(Exhausting(), num_workers=1)))
    return None


@hydra.main(version_base=None)
def main(cfg):
    rank = int(os.environ["RANK"])
    if cfg.case == "never_joins" and rank == 1:
        return None
    dist.init_process_group("gloo")
    dist.barrier()
    if cfg.case in ("rank0_returned", "first_done") and rank == 0:
        return "early"
    if cfg.case == "first_done":
        time.sleep(1.5)
    elif rank == 1:
        time.sleep(0.5)
        fail(cfg.case)
    elif cfg.case in ("peers_sleep", "rank0_returned"):
        time.sleep(600)
    else:
        dist.all_reduce(torch.ones(1))
    return None


if __name__ == "__main__":
    main()
