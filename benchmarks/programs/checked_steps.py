"""A DDP loop over a loader, with a model of 50 tensors whose steps take about 10 ms. Prints the time of a step in ms.

With `timed`, it is launched without the training checks, and starts them itself with a clock around each hook. It then
also prints their share of the loop in percent, and the ms that their start and the first step have taken.
"""

import sys
import time

import torch
from torch import nn

STEPS = 2000
spent = 0.0


def timed(function):
    def call(*arguments):
        global spent
        began = time.perf_counter()
        result = function(*arguments)
        spent += time.perf_counter() - began
        return result

    return call


def start_checks():
    from orchestrate.checks.rank import hooks
    from orchestrate.runs.settings import CHECKS

    hooks.install(CHECKS, ranks=2)
    hooks._call = timed(hooks._call)
    hooks._tell = timed(hooks._tell)


if sys.argv[1:] == ["timed"]:
    timed(start_checks)()
torch.distributed.init_process_group("gloo")
torch.manual_seed(torch.distributed.get_rank())
blocks = [layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Dropout(0.1))]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*blocks, nn.Linear(64, 1)))
optimizer = torch.optim.AdamW(model.parameters())
data = torch.randn(2 * 256 * 100, 64)
loader = torch.utils.data.DataLoader(data, 256, sampler=torch.utils.data.DistributedSampler(data))
at_start = None
for epoch in range(STEPS // len(loader)):
    loader.sampler.set_epoch(epoch)
    for inputs in loader:
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :1]).square().mean().backward()
        optimizer.step()
        if at_start is None:
            at_start = spent
            began = time.perf_counter()
elapsed = time.perf_counter() - began
if torch.distributed.get_rank() == 0:
    print("figures", 1000 * elapsed / (STEPS - 1), 100 * (spent - at_start) / elapsed, 1000 * at_start, flush=True)
torch.distributed.barrier()
