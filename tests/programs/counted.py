"""Trainings of two epochs of ten batches, which wait at their eighth batch until there is a file `go`."""

import os
import sys
import time

import torch
from torch.utils.data import DataLoader, IterableDataset

import orchestrate

case, folder = sys.argv[1:]
data = torch.ones(10, 1)
calls = []


def loss_of(layer, batch):
    calls.append(None)
    if len(calls) == 8 and not os.path.exists("go"):
        print("at the gate")
        time.sleep(8)
    return layer(batch).sum()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(data)


def with_loader():
    layer = torch.nn.Linear(1, 1)
    batches = orchestrate.loader(data, 1, num_workers=0)
    checkpoints = orchestrate.Checkpoints(batches=batches)
    step = checkpoints.load()
    while batches.epoch < 2:
        for batch in batches:
            orchestrate.log(loss=loss_of(layer, batch))
            step += 1
            if orchestrate.should_stop():
                checkpoints.save(step)
                return


def with_should_stop():
    layer = torch.nn.Linear(1, 1)
    checkpoints = orchestrate.Checkpoints(layer=layer)
    for step in range(checkpoints.load() + 1, 21):
        loss_of(layer, data[0])
        if orchestrate.should_stop():
            checkpoints.save(step)
            return


def with_trainer():
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": loss_of(super().forward, x)}

    arguments = transformers.TrainingArguments(
        folder, num_train_epochs=2, per_device_train_batch_size=1, logging_steps=2, disable_tqdm=True
    )
    transformers.Trainer(Model(1, 1), arguments, train_dataset=[{"x": x} for x in data]).train()


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
            self.automatic_optimization = case != "two_optimizers"

        def training_step(self, batch):
            loss = loss_of(self.layer, batch)
            self.log("loss", loss)
            if not self.automatic_optimization:
                self.manual_backward(loss)
                for optimizer in self.optimizers():
                    optimizer.step()
                    optimizer.zero_grad()
            return loss

        def configure_optimizers(self):
            if self.automatic_optimization:
                return torch.optim.SGD(self.parameters(), 0.01)
            return [torch.optim.SGD([each], 0.01) for each in self.parameters()]

    limits = {"accumulates": {"accumulate_grad_batches": 3, "max_epochs": 3}, "max_steps": {"max_steps": 11}}
    options = {"max_epochs": 2, "default_root_dir": folder, "log_every_n_steps": 1} | limits.get(case, {})
    lightning.Trainer(**options).fit(Model(), DataLoader(Stream() if case == "stream" else data))


{"loader": with_loader, "should_stop": with_should_stop, "trainer": with_trainer}.get(case, with_lightning)()
