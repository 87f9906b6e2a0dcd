"""Lightning under Hydra, with a weighted sampler that draws a rare class as often as the common one.

python launch.py -l -n 2 --app examples/lightning_app.py lr=0.1,0.01
python launch.py -g --nodes 2 -n 2 --app examples/lightning_app.py
"""

import os
from dataclasses import dataclass

import hydra
import lightning
import torch
from hydra.core.config_store import ConfigStore
from torch.utils.data import TensorDataset, WeightedRandomSampler

import orchestrate


@dataclass
class Config:
    lr: float = 0.1


ConfigStore.instance().store("config", Config)


class Classifier(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr = lr
        self.layer = torch.nn.Linear(1, 2)
        self.seen = []

    def train_dataloader(self):
        labels = (torch.arange(1000) < 50).long()
        sampler = WeightedRandomSampler((1 / labels.bincount()[labels]).tolist(), len(labels))
        # Lightning leaves this loader as it is, so the sampler is sharded once and keeps its weights.
        return orchestrate.loader(TensorDataset(labels.float().unsqueeze(1), labels), 50, sampler)

    def training_step(self, batch):
        inputs, labels = batch
        self.seen += labels.tolist()
        return torch.nn.functional.cross_entropy(self.layer(inputs), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


@hydra.main(config_name="config", version_base=None)
def main(cfg):
    trainer = lightning.Trainer(
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        strategy="ddp",
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(model := Classifier(cfg.lr))
    rare = sum(model.seen) / len(model.seen)
    print(f"rank {trainer.global_rank} of {trainer.world_size}: {len(model.seen)} items, {rare:.2f} rare")


if __name__ == "__main__":
    main()
