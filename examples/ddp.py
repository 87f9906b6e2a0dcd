"""A plain DDP script, as torchrun would run it.

python launch.py -l -n 2 --script examples/ddp.py +lr=0.1,0.01 -- --lr '${lr}'
"""

import argparse
import os

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)


def main():
    args = parser.parse_args()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), args.lr)
    for _ in range(50):
        inputs = torch.randn(32, 4, device=device)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"rank {dist.get_rank()} of {dist.get_world_size()}: lr {args.lr}, loss {loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
