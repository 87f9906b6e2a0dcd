"""Trains a sharded model from its latest checkpoint, and returns the step and a digest of all its state."""

import os

import hydra
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import orchestrate


def digest(model, optimizer):
    tensors = [*model.parameters(), *(state["exp_avg"] for state in optimizer.state.values())]
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors]
    return [each.detach().double().flatten().cumsum(0).sum().item() for each in whole]


@hydra.main(version_base=None)
def main(cfg):
    me = orchestrate.init()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(7, 600), torch.nn.ReLU(), torch.nn.Linear(600, 5))
    mesh = init_device_mesh("cpu", (me.world_size,))
    if cfg.kind == "fsdp":
        fully_shard(model, mesh=mesh)
    elif cfg.kind == "tensor":
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    if cfg.kind == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    checkpoints = orchestrate.Checkpoints("saved", keep=2, model=model, optimizer=optimizer)
    start = checkpoints.load()
    loaded = digest(model, optimizer)
    for step in range(start + 1, start + cfg.steps + 1):
        model(torch.ones(2, 7)).square().sum().backward()
        optimizer.step(), optimizer.zero_grad()
        orchestrate.log(step=step, digest=sum(digest(model, optimizer)))
        checkpoints.save(step, score=-step, background=step % 2 == 0)
        print("saved", os.getpid())
    ended = digest(model, optimizer)
    if cfg.get("waits", True):
        checkpoints.wait()
    torch.distributed.destroy_process_group()
    return {"start": start, "loaded": loaded, "ended": ended}


if __name__ == "__main__":
    main()
