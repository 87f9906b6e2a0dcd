"""DDP that completes with a silent mistake: it never calls the sampler's `set_epoch`.

python launch.py -l -n 2 --script examples/unshuffled.py
"""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dataset = torch.randn(256, 4)
batches = torch.utils.data.DataLoader(dataset, batch_size=8, sampler=torch.utils.data.DistributedSampler(dataset))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
