"""The program in the picture of `watch`. At one learning rate it diverges, and at another a rank's data never comes."""

import queue
import sys
import time

import torch
import torch.distributed as dist
from tqdm import trange

import orchestrate

lr = float(sys.argv[1])
dist.init_process_group("gloo")
torch.manual_seed(0)
teacher = torch.randn(16, 1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr)
prefetched = queue.Queue()
torch.manual_seed(1 + dist.get_rank())

for step in trange(600, disable=dist.get_rank() > 0):
    inputs = torch.randn(4096, 16)
    if (lr, step, dist.get_rank()) == (0.01, 120, 1):
        inputs = prefetched.get()
    loss = (model(inputs) - inputs @ teacher).square().mean()
    if lr > 1 and step:
        raise FloatingPointError("the loss has diverged")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    orchestrate.log(step=step, loss=loss)
    if step % 30 == 0:
        print(f"{4096 * step} samples, loss {loss:.3f}")
    time.sleep(0.1)
