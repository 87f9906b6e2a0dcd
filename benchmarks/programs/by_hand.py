"""The built-in task's work on Fashion-MNIST as one would write it by hand: training, then validation."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from orchestrate.reference import data, models

dist.init_process_group("gloo")
sets = [data.fashion_mnist("/usr/share/datasets/fashion-mnist", train) for train in (True, False)]
train, val = (DataLoader(s, 128, sampler=DistributedSampler(s), num_workers=1, persistent_workers=True) for s in sets)
model = torch.nn.parallel.DistributedDataParallel(models.mlp([1, 28, 28], 10, [256, 128, 100]))
optimizer = torch.optim.AdamW(model.parameters(), 0.002)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4 * len(train))
for epoch in range(4):
    train.sampler.set_epoch(epoch)
    for images, targets in train:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), targets).backward()
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        dist.all_reduce(correct := sum((model.module(images).argmax(1) == targets).sum() for images, targets in val))
    print(f"epoch {epoch + 1}/4 {correct}", flush=True)
