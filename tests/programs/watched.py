"""Two ranks that train for long, hang or fail, by the first argument."""

import math
import sys
import threading
import time

import torch
import torch.distributed as dist
from tqdm import trange

import orchestrate

case = sys.argv[1]
dist.init_process_group("gloo")
rank = dist.get_rank()
print(f"[bold]hello[/bold] from {rank}")
for step in trange(3000, disable=rank > 0):
    if step == 20 and rank == 1 and case == "hangs":
        threading.Event().wait()
    if step == 10 and rank == 1 and case == "fails":
        raise ValueError("a \x1b[1mbad\x1b[0m [/batch]")
    dist.all_reduce(torch.ones(1))
    if rank == 0:
        orchestrate.log(step=step, accuracy=1 - math.exp(-step / 80), loss=math.exp(-step / len(case) / 10))
    time.sleep(0.1)
