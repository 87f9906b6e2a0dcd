"""Trains until it is stopped, with a loader worker, `should_stop()`, and a line and a metric each second."""

import itertools
import os
import time

import torch

import orchestrate


def mark(_=None):
    open(f"user-{os.getpid()}", "w").close()


mark()
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512))
optimizer, due = torch.optim.SGD(model.parameters(), 0.01), 0
batches = itertools.repeat([0] * 128)
loader = torch.utils.data.DataLoader(torch.randn(1, 512), batch_sampler=batches, num_workers=1, worker_init_fn=mark)
for step, inputs in enumerate(loader):
    optimizer.zero_grad()
    loss = model(inputs).square().mean()
    loss.backward()
    optimizer.step()
    if time.monotonic() > due:
        due = time.monotonic() + 1
        orchestrate.log(step=step, loss=loss)
        print(f"step {step}")
    if orchestrate.should_stop():
        break
