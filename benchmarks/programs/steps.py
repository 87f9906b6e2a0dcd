"""Prints the steps a second of a DDP loop. With `kit`, it calls should_stop() and log() in every step."""

import sys
import time

import torch

import orchestrate

kit = sys.argv[1:] == ["kit"]
torch.distributed.init_process_group("gloo")
layers = [layer for _ in range(4) for layer in (torch.nn.Linear(512, 512), torch.nn.ReLU())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer, inputs = torch.optim.SGD(model.parameters(), 0.01), torch.randn(128, 512)
for step in range(-50, 800):
    if step == 0:
        began = time.perf_counter()
    optimizer.zero_grad()
    loss = model(inputs).square().mean()
    loss.backward()
    optimizer.step()
    if kit:
        orchestrate.log(step=step, loss=loss)
        orchestrate.should_stop()
if torch.distributed.get_rank() == 0:
    print("figures", 800 / (time.perf_counter() - began), flush=True)
torch.distributed.barrier()
