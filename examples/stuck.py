"""DDP that hangs, because the dataset of rank 1 waits for something that never comes.

python launch.py -l -n 4 --script examples/stuck.py hydra.launcher.stall_report_s=5 hydra.launcher.stall_kill_s=5
"""

import threading

import torch
import torch.distributed as dist


class Clips(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        if index == 40 and dist.get_rank() == 1:
            threading.Event().wait(3600)
        return torch.randn(4)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for batch in torch.utils.data.DataLoader(Clips(), batch_size=8, num_workers=1):
    model(batch).sum().backward()
