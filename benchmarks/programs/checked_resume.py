"""Prints the seconds that the check of a resume takes, and the save, for GPT-2 (124M parameters) with AdamW."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import lightning
import torch
import transformers

import orchestrate
from orchestrate.integrations import common
from orchestrate.integrations.hugging_face import batches as trainer_batches
from orchestrate.integrations.hugging_face import objects as trainer_objects
from orchestrate.integrations.lightning import batches as lightning_batches
from orchestrate.integrations.lightning import objects as lightning_objects
from orchestrate.integrations.resume import stored
from orchestrate.integrations.resume.live_state import LiveState
from orchestrate.training import checkpoint_check


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def record(live, checkpoint):
    torch.save(stored.to_plain(live.share(live.save(folder / checkpoint))), folder / "record")


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def of_checkpoints():
    optimizer = torch.optim.AdamW(model.parameters())
    model(words, labels=words).loss.backward()
    optimizer.step()
    parts = {"model": model, "optimizer": optimizer}

    def check():
        checkpoint_check.are_finite(parts)
        checkpoint_check.of_each_rank(parts, {name: part.state_dict() for name, part in parts.items()}, {})

    return check, lambda: orchestrate.Checkpoints(folder, **parts).save(1)


def of_lightning():
    trainer, module = lightning.Trainer(max_steps=1, barebones=True), Module()
    trainer.fit(module, torch.utils.data.DataLoader(words))
    batches = lightning_batches.Batches(trainer, alone, lightning_objects.rules("lightning.pytorch"))
    live = LiveState(lightning_objects.of("lightning.pytorch", trainer, module, batches), alone)
    live.note_entry()
    return lambda: record(live, "last.ckpt"), lambda: trainer.save_checkpoint(folder / "last.ckpt")


def of_trainer():
    arguments = transformers.TrainingArguments(folder, max_steps=1, use_cpu=True, save_strategy="no", disable_tqdm=True)
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": words[0], "labels": words[0]}])
    trainer.train()
    batches = trainer_batches.Batches(trainer, alone, trainer_objects.rules())
    live = LiveState(trainer_objects.of(trainer, batches), alone)
    live.note_entry()
    return lambda: record(live, "checkpoint-1"), lambda: trainer._save_checkpoint(model, None)


model, words, alone = transformers.GPT2LMHeadModel(transformers.GPT2Config()), torch.arange(8)[None], common.Team(0, 1)
with tempfile.TemporaryDirectory(dir=".") as name:
    folder = Path(name)
    check, save = {"Checkpoints": of_checkpoints, "Lightning": of_lightning, "Trainer": of_trainer}[sys.argv[1]]()
    saves, checks = zip(*[(seconds(save), seconds(check)) for _ in range(5)], strict=True)
print("figures", statistics.median(checks), statistics.median(saves))
