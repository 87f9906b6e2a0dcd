"""Prints the seconds for which a save of a 500 MB sharded model blocks the step: in the background, and plainly."""

import statistics
import time

import torch
from torch.distributed.fsdp import fully_shard

import orchestrate

orchestrate.init()
model = fully_shard(torch.nn.Sequential(*(torch.nn.Linear(2500, 2500, bias=False) for _ in range(20))))
checkpoints, seconds = orchestrate.Checkpoints(keep=1, model=model), {True: [], False: []}
for step in range(6):
    began = time.perf_counter()
    checkpoints.save(step, background=step % 2 == 1)
    seconds[step % 2 == 1].append(time.perf_counter() - began)
    checkpoints.wait()
    torch.distributed.barrier()
print("figures", *map(statistics.median, seconds.values()))
