"""DDP whose last rank is killed after its first step. The benchmark puts an opening before this text.

It prints the seconds from BEGAN to the end of the first step, and from the fault to the end of the next one.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

began = float(os.environ["BEGAN"])
times = Path(f"times-{began}")
# torchrun keeps its store over a restart, with the addresses of the dead ranks in it.
store, rank, ranks = next(dist.rendezvous("env://"))
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
optimizer = torch.optim.AdamW(model.parameters())
model(torch.randn(16, 32)).square().mean().backward()
optimizer.step()
dist.barrier()
stepped = time.time()
if rank == ranks - 1 and "no fault" in sys.argv:
    times.write_text(f"{stepped} {stepped}")
if rank == ranks - 1 and not times.exists():
    time.sleep(1)
    times.write_text(f"{stepped} {time.time()}")
    os.kill(os.getpid(), signal.SIGKILL)
if rank == ranks - 1:
    first_step, fault = map(float, times.read_text().split())
    print("figures", first_step - began, stepped - fault)
dist.barrier()
dist.destroy_process_group()
