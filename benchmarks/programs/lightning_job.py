"""A Hydra program that fits a small model with Lightning, with a checkpoint and a CSV log."""

import hydra
import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(32, 32)

    def training_step(self, batch, _):
        loss = self.layer(batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@hydra.main(version_base=None)
def main(cfg):
    folder = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
    logger = lightning.pytorch.loggers.CSVLogger(folder)
    trainer = lightning.Trainer(max_epochs=1, logger=logger, log_every_n_steps=5, default_root_dir=folder)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(320, 32), batch_size=16))


if __name__ == "__main__":
    main()
