"""DDP whose last rank pauses, or fails, in the way that its argument names."""

import os
import socket
import sys

import torch
import torch.distributed as dist


def train(way):
    secret = 40 + dist.get_rank()
    is_last = dist.get_rank() == dist.get_world_size() - 1
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    if way == "breakpoint" and is_last:
        breakpoint()
    if way == "torch":
        dist.breakpoint(dist.get_world_size() - 1)
    if way == "raise" and is_last:
        raise ValueError("a bad batch")
    if way == "crash" and is_last:
        os.abort()
    model(torch.ones(1, 2)).sum().backward()
    print("version 1 has stepped with", secret, "on", socket.gethostname(), "GPU", os.environ["ORCHESTRATE_GPUS"])


dist.init_process_group("gloo")
try:
    train(sys.argv[1])
finally:
    dist.destroy_process_group()
