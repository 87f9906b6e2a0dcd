"""An ordinary Hydra program: DDP, AdamW, 20 steps. It reads and sets variables first, and loads compiled code."""

import os

GPUS = os.environ.get("CUDA_VISIBLE_DEVICES", "")
os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"

import hydra  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


@hydra.main(version_base=None)
def main(cfg):
    if cfg.get("stock"):  # what a program does under hydra-submitit-launcher
        import submitit

        submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
    import sqlite3

    sqlite3.connect(":memory:").close()
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(20):
        optimizer.zero_grad()
        model(torch.randn(16, 32)).square().mean().backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
