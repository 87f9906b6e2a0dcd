"""Programs that change something of theirs as they train, in one way each. tests/stopped_fits.py runs them."""

import functools
import random
from pathlib import Path

import lightning
import numpy
import torch
import transformers
from lightning.pytorch import callbacks
from omegaconf import OmegaConf
from programs import model_families
from programs.generated_fits import Module, Net, Rows, digest
from programs.resumed_fits import PLAIN, fitted
from programs.special_fits import data, make
from torch.utils.data import DataLoader


class Centre:
    def __init__(self):
        self.mean = torch.zeros(4)

    def __call__(self, layer, inputs, output):
        return output - self.mean.lerp_(output.detach().mean(0), 0.2)


class Changing(Module):
    """Each attribute bears on the loss, and has changed by the second epoch."""

    def __init__(self):
        super().__init__(PLAIN, 0.05)
        self.config = OmegaConf.create({"loss": {"weight": 1.0}})
        self.scale = functools.partial(torch.mul, other=1.0)
        self.counts = {}
        self.table = numpy.zeros(1, [("steps", "i4")])
        self.warm_up = 0.1
        self.net.body.register_forward_hook(Centre())
        self.doubling = self.net.head.register_forward_hook(lambda layer, inputs, output: 2 * output)

    def on_train_epoch_start(self):
        self.config.loss.weight *= 0.9
        self.scale = functools.partial(torch.mul, other=1 + self.current_epoch)
        self.trainer.gradient_clip_val *= 0.5
        if self.current_epoch == 1:
            del self.warm_up
            self.doubling.remove()
            self.trainer.fit_loop.epoch_loop.max_steps = 15

    def training_step(self, batch, index):
        self.shape = batch["x"].shape
        self.counts[numpy.int64(index)] = self.counts.get(index, 0) + 1
        self.table["steps"] += 1
        weight = self.config.loss.weight * getattr(self, "warm_up", 1) * self.counts[index]
        return self.scale(super().training_step(batch, index)) * weight + self.net.head.bias.sum() / int(
            self.table[0][0]
        )


def module_and_trainer(parts):
    lightning.seed_everything(0, verbose=False)
    return fitted(Changing(), data(), gradient_clip_val=1.0)


def table_of(rows):
    import datasets

    columns = {name: [rows[index][name].tolist() for index in range(len(rows))] for name in ("x", "labels")}
    return datasets.Dataset.from_dict(columns).with_format("torch")


def resampled(parts):
    """Each epoch has other rows of an Arrow table, which a generator of the module's own chooses."""
    trainer, module = make(reload_dataloaders_every_n_epochs=1)
    table, module.chance = table_of(Rows(40, 0)), random.Random(0)
    module.train_dataloader = lambda: DataLoader(table.select(module.chance.sample(range(40), 8)), 2, shuffle=True)
    trainer.fit(module)
    return digest(module)


def masked_words(parts):
    """The stock collator has a generator of its own, which the evaluations use too. A callback changes two settings."""

    class Annealing(model_families.Counting):
        def on_epoch_end(self, args, state, control, model, **_):
            args.max_grad_norm *= 0.1
            model.config.scale *= 2

    class Scaled(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            outputs = model(**inputs)
            loss = outputs.loss * self.model.config.scale
            return (loss, outputs) if return_outputs else loss

    transformers.set_seed(0)
    (model, task), tokenizer = model_families.built("bert"), model_families.tokenizer()
    model.config.scale, tokenizer.mask_token = 1.0, "w2"
    rows = [{"input_ids": model_families.item(task)["input_ids"]} for _ in range(16)]
    options = {"max_steps": 9, "per_device_train_batch_size": 4, "eval_strategy": "steps", "eval_steps": 2}
    arguments = transformers.TrainingArguments("out", use_cpu=True, save_strategy="no", optim="sgd", **options)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=3)
    Scaled(model, arguments, collator, rows, rows[:4], callbacks=[Annealing()]).train()
    return digest(model)


def unseeded_split(parts):
    """It prints which rows it validates on."""
    split = table_of(Rows(20, 0)).train_test_split(4)
    print("held out", [row["labels"].item() for row in split["test"]], random.random(), torch.rand(()).item())
    options = {"max_steps": 12, "per_device_train_batch_size": 2, "save_strategy": "no"}
    arguments = transformers.TrainingArguments("out", use_cpu=True, **options)
    return transformers.Trainer(Net(), arguments, train_dataset=split["train"]).train().global_step


def folds_with_files(parts):
    for fold in range(2):
        trainer, module = make(chosen=[callbacks.ModelCheckpoint(f"fold{fold}", "best", save_last=True)])
        trainer.fit(module, data())
    return sorted(map(str, Path().glob("fold*/*.ckpt")))


def stages_in_one_folder(parts):
    """The first training runs again in each attempt, and its saves remove the oldest checkpoints in the folder."""
    options = {"max_steps": 8, "use_cpu": True, "save_steps": 2, "save_total_limit": 2, "eval_steps": 2}
    options |= {"eval_strategy": "steps", "per_device_train_batch_size": 2}
    transformers.set_seed(0)
    net, rows = Net(), {"train_dataset": Rows(8, 0), "eval_dataset": Rows(2, 9)}
    transformers.Trainer(net, transformers.TrainingArguments("out", **options), **rows).train()
    options["load_best_model_at_end"] = parts["loads_best"]
    transformers.Trainer(net, transformers.TrainingArguments("out", **options), **rows).train()
    return digest(net)


def with_a_secret(parts):
    trainer, module = make()
    module.token = "made-up-token"
    trainer.fit(module, data())
