"""Prints the seconds to a loader's first batch with 4 workers, in the first epoch and in later ones."""

import os
import statistics
import time

import hydra
import torch

if os.environ.get("SLOW_IMPORT"):
    import slow_import  # noqa: F401


class Items(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.full((8,), index)


@hydra.main(version_base=None)
def main(cfg):
    torch.distributed.init_process_group("gloo")
    loader, waits = torch.utils.data.DataLoader(Items(), 4, num_workers=4), []
    for _ in range(6):
        began = time.perf_counter()
        waits.append([time.perf_counter() - began for _ in loader][0])  # noqa: RUF015
    print("figures", waits[0], statistics.median(waits[1:]))


if __name__ == "__main__":
    main()
