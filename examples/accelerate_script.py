"""Hugging Face Accelerate, without `accelerate launch`.

python launch.py -l -n 2 --script examples/accelerate_script.py
"""

import torch
from accelerate import Accelerator


def main():
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model = torch.nn.Linear(4, 1)
    batches = torch.utils.data.DataLoader(torch.randn(256, 4), batch_size=16, num_workers=1)
    model, optimizer, batches = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), batches)
    for inputs in batches:
        optimizer.zero_grad()
        accelerator.backward((model(inputs) - inputs.sum(1, keepdim=True)).square().mean())
        optimizer.step()
    print(f"rank {accelerator.process_index} of {accelerator.num_processes}: {len(batches)} batches")
    accelerator.end_training()


if __name__ == "__main__":
    main()
