"""Joins the group, starts 4 workers on 1 GB of arrays if asked to, and waits to be measured."""

import os
import time

import hydra
import numpy
import torch


class Arrays(torch.utils.data.Dataset):
    def __init__(self):
        self.arrays = [numpy.ones(250_000_000, "uint8") for _ in range(4)]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return sum(int(array[::4096].sum()) for array in self.arrays)  # touches every page


@hydra.main(version_base=None)
def main(cfg):
    torch.distributed.init_process_group("gloo")
    torch.optim.AdamW(torch.nn.Linear(1, 1).parameters())
    if cfg.get("arrays"):
        loader = torch.utils.data.DataLoader(Arrays(), num_workers=4, persistent_workers=True)
        list(loader)
    torch.distributed.barrier()
    open("ready", "w").close()
    while os.path.exists("ready"):
        time.sleep(0.1)


if __name__ == "__main__":
    main()
