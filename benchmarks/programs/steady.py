"""`steady.py KIND STEPS`: steps of a tenth of a second, after a slow first one. Each kind but `logs` can be resumed."""

import json
import os
import sys
import time
from pathlib import Path

import orchestrate

KIND = sys.argv[1]
STEPS = int(sys.argv[2])
JOB_DIR = Path(os.environ["ORCHESTRATE_JOB_DIR"])
TAKEN = JOB_DIR / "steps.jsonl"
first_step_s = [2]  # As if it compiled.


def work():
    time.sleep(first_step_s.pop() if first_step_s else 0.1)
    with TAKEN.open("a") as file:
        print(json.dumps({"time": time.time(), "attempt": int(os.environ["ORCHESTRATE_ATTEMPT"])}), file=file)


def logs():
    for step in range(STEPS):
        time.sleep(0.1)
        print(f"step {step}/{STEPS}")
        orchestrate.log(step=step, loss=1 / (1 + step), accuracy=step / (10 + step))


def tqdm():
    from tqdm import trange

    taken = len(TAKEN.read_text().splitlines()) if TAKEN.exists() else 0
    for _ in trange(taken, STEPS, initial=taken, total=STEPS):
        work()


def lightning():
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            work()
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    batches = torch.utils.data.DataLoader(torch.ones(STEPS // 8, 1))
    lightning.Trainer(max_epochs=8, default_root_dir=JOB_DIR).fit(Model(), batches)


def trainer():
    import torch
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def forward(self, x):
            work()
            return {"loss": self.layer(x).sum()}

    arguments = transformers.TrainingArguments(JOB_DIR, num_train_epochs=8, per_device_train_batch_size=1)
    transformers.Trainer(Model(), arguments, train_dataset=[{"x": torch.ones(1)}] * (STEPS // 8)).train()


globals()[KIND]()
