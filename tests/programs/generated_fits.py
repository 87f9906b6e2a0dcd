"""Builds Lightning and Trainer programs from parts. Each returns what an unbroken run of it must also return."""

import functools
import hashlib
import json
import os
import random
import signal
from pathlib import Path

import lightning
import numpy
import torch
import torchmetrics
import transformers
from lightning.pytorch import callbacks, loggers
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from programs.lightning_parts import CALLBACKS, SCHEDULERS

import orchestrate

LOOPS = ["one"] * 6 + ["two lines", "folds", "folds that skip", "rates", "rates that skip", "folders"]
LOADERS = ["plain", "workers", "persistent workers", "stream", "noisy stream", "counting stream", "persistent stream"]
LOADERS += ["own generator", "datasets' stream"]
COMMON = {
    "ranks": [1, 1, 2],
    "accumulate": [1, 1, 2, 3],
    "log_every": [1, 1, 3],
    "names_last": [False, False, True],
    "crashes": [False, False, False, True],
}
OF_SMALL_NETS = {"loop": LOOPS, "rows": [2, 8, 12, 14, 20], "limit": ["epochs", "steps"], "patience": [None, 2]}
PARTS = {
    "lightning": OF_SMALL_NETS
    | {
        "interval": ["step", "epoch"],
        "logger": [None, "csv", "csv with a version", "tensorboard"],
        "validate_every": [1.0, 1.0, 0.5, "3 batches", "2 epochs"],
    },
    "trainer": OF_SMALL_NETS
    | {
        "strategy": ["steps", "rarer saves", "epoch", "best", "no"],
        "save_only_model": [False, True],
        "save_total_limit": [None, 1, 2],
        "eval_on_start": [False, False, True],
    },
    "family": {"strategy": ["no", "steps"], "save_total_limit": [None, 2]},
}
# Successive seeds take each of these in turn, so that a campaign covers all.
IN_TURN = {
    "lightning": {
        "extra": [*CALLBACKS, None, "lr_find", "manual"],
        "scheduler": [*SCHEDULERS, None],
        "loader": [*LOADERS, "shuffled", "generator", "ours", "cycled", "shortest", "stateful", "stateful stream"],
    },
    "trainer": {
        "scheduler": [each.value for each in transformers.SchedulerType],
        "loader": LOADERS,
        "extra": [None, "short epochs", "average", "adapter only", "late group", "tensorboard", "progress bar", "jit"],
    },
}


def parts_of(seed, cases):
    choose, turn = random.Random(seed).choice, seed // len(PARTS)
    framework = list(PARTS)[seed % len(PARTS)]
    parts = {"framework": framework} | {name: choose(each) for name, each in (COMMON | PARTS[framework]).items()}
    for name, each in IN_TURN.get(framework, {"case": cases}).items():
        parts[name] = each[turn % len(each)]
    return parts | _what_works_together(parts)


def _what_works_together(parts):
    """The frameworks themselves refuse the other combinations."""
    extra, changes = parts.get("extra"), {}
    if parts["framework"] == "trainer":
        if "stream" in parts["loader"]:
            changes["limit"] = "steps"
        if extra == "adapter only":
            changes |= {"strategy": "no", "patience": None, "names_last": False}
        if extra == "jit":  # That callback answers a signal by itself.
            changes["crashes"] = True
        if extra == "late group":
            changes |= {"scheduler": "reduce_lr_on_plateau", "ranks": 1}
    if extra in ("StochasticWeightAveraging", "lr_find", "LearningRateFinder", "BatchSizeFinder"):
        changes |= {"limit": "epochs", "loader": "shuffled"}
    if extra in ("BatchSizeFinder", "BackboneFinetuning"):
        changes["ranks"] = 1
    if extra in ("manual", "BaseFinetuning", "BackboneFinetuning", "lr_find", "LearningRateFinder"):
        changes["scheduler"] = None
    if extra in ("LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor"):
        changes |= {"logger": "tensorboard", "accumulate": 1}
    if extra in ("manual", "GradientAccumulationScheduler"):
        changes["accumulate"] = 1
    if extra in ("OnExceptionCheckpoint", "ModelPruning", "masks that stay", "SpikeDetection"):
        changes |= {"loop": "one", "names_last": False}
    if extra == "BatchSizeFinder" and parts["loop"].startswith(("folds", "rates")):
        changes["loop"] = "folders"  # Nothing else would show which iteration was interrupted, so it would start again.
    if parts.get("loader") == "stateful":
        changes["ranks"] = 1
    return changes


class Stopper:
    """It signals its own process, or ends it, in the forward pass with that number, of training or of validation."""

    at, passes, crashes = None, 0, False

    @classmethod
    def count(cls):
        cls.passes += 1
        if cls.passes == cls.at:
            os.kill(os.getpid(), signal.SIGKILL if cls.crashes else signal.SIGTERM)


class Rows(torch.utils.data.Dataset):
    def __init__(self, count, fold, noise=0.0):
        self.inputs = torch.randn(count, 3, generator=torch.Generator().manual_seed(fold))
        self.fold, self.noise = fold, noise

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        x = self.inputs[index] + (self.noise * torch.randn(3) if self.noise else 0)
        return {"x": x, "labels": x.sum()[None] + self.fold}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in torch.randperm(len(self.rows)))


class CountingStream(Stream):
    """Each epoch starts one item later."""

    epochs = 0

    def __iter__(self):
        self.epochs += 1
        return (self.rows[(index + self.epochs) % len(self.rows)] for index in range(len(self.rows)))


class WithOwnGenerator(Rows):
    def __init__(self, count, fold):
        super().__init__(count, fold)
        self.generator = numpy.random.default_rng(0)

    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row | {"x": row["x"] + float(self.generator.random())}


def dataset_of(kind, count, fold):
    if kind == "datasets' stream":
        import datasets

        rows = [
            {name: value.tolist() for name, value in row.items()}
            for row in map(Rows(count, fold).__getitem__, range(count))
        ]
        return datasets.Dataset.from_list(rows).to_iterable_dataset().shuffle(0, buffer_size=4).with_format("torch")
    if kind in ("counting stream", "persistent stream"):
        return CountingStream(Rows(count, fold, noise=0.1))
    if kind == "stateful stream":
        return Ordered(Rows(count, fold))
    if "stream" in kind:
        return Stream(Rows(count, fold, noise=0.1 * (kind == "noisy stream")))
    return WithOwnGenerator(count, fold) if kind == "own generator" else Rows(count, fold, noise=0.1)


class Ordered(Stream):
    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.drop, self.head = torch.nn.Linear(3, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1)
        self.norm = torch.nn.BatchNorm1d(2)

    def forward(self, x, labels):
        Stopper.count()
        hidden = self.norm(self.body(x).view(-1, 2, 2)).flatten(1)
        return {"loss": (self.head(self.drop(hidden)) - labels).square().mean()}


def digest(model):
    values = [each.detach().flatten().double().numpy().tobytes() for each in model.state_dict().values()]
    return hashlib.sha256(b"".join(values)).hexdigest()


class Module(lightning.LightningModule):
    def __init__(self, parts, lr, fold=0):
        super().__init__()
        self.parts, self.lr, self.net, self.mean = parts, lr, Net(), torchmetrics.MeanMetric()
        self.fold, self.batch_size = fold, 2
        self.automatic_optimization = parts["extra"] != "manual"
        self.register_buffer("validated", torch.zeros(200))

    @property
    def backbone(self):
        return self.net.body

    def train_dataloader(self):
        return lightning_loader(self.parts["loader"], self.parts["rows"], self.fold, self.batch_size)

    def training_step(self, batch, index):
        if isinstance(batch, list):
            batch = {name: torch.cat([each[name] for each in batch]) for name in batch[0]}
        loss = self.net(**batch)["loss"]
        self.mean(loss.detach())
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        if not self.automatic_optimization:
            self.manual_backward(loss)
            self.optimizers().step()
            if index % 3 == 2:  # Until then, the gradients add up.
                self.optimizers().zero_grad()
        return loss

    def validation_step(self, batch):
        self.validated[self.global_step] += 1
        self.log("val", self.net(**batch)["loss"], sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], self.lr)
        kind = self.parts["scheduler"]
        if kind is None:
            return optimizer
        config = {"scheduler": SCHEDULERS[kind](optimizer), "interval": self.parts["interval"]}
        if kind == "ReduceLROnPlateau":
            config |= {"monitor": "loss_epoch", "interval": "epoch"}
        return {"optimizer": optimizer, "lr_scheduler": config}


def lightning_loader(kind, count, fold, batch_size=2):
    if "stream" in kind:  # Lightning does not shard a stream.
        fold += int(os.environ["RANK"])
    dataset = dataset_of(kind, count, fold)
    if kind == "ours":
        return orchestrate.loader(dataset, batch_size, num_workers=0)
    if kind in ("cycled", "shortest"):
        loaders = [lightning_loader("shuffled", count, fold), lightning_loader("shuffled", 6, fold + 1)]
        return CombinedLoader(loaders, "max_size_cycle" if kind == "cycled" else "min_size")
    options = {
        "num_workers": int("workers" in kind or "persistent" in kind),
        "persistent_workers": "persistent" in kind,
    }
    options["shuffle"] = kind != "plain" and "stream" not in kind
    if kind in ("generator", "stateful", "stateful stream"):
        options["generator"] = torch.Generator().manual_seed(5)
    if kind.startswith("stateful"):
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(dataset, batch_size, **options)
    return torch.utils.data.DataLoader(dataset, batch_size, **options)


def lightning_fit(parts, fold, lr, folder):
    lightning.seed_everything(fold, workers=parts["ranks"] > 1, verbose=False)
    module, extra, every = Module(parts, lr, fold), parts["extra"], parts["validate_every"]
    best = callbacks.ModelCheckpoint(monitor="val", save_last=parts["names_last"] or parts["crashes"])
    chosen = [best, callbacks.EarlyStopping("val", 0.3, parts["patience"])] if parts["patience"] else [best]
    options = {"max_epochs": 4} if parts["limit"] == "epochs" else {"max_steps": 11}
    if extra in CALLBACKS:
        chosen = [*(each for each in chosen if type(each).__name__ != extra or each is best), CALLBACKS[extra]()]
    options["accumulate_grad_batches"] = parts["accumulate"]
    if every == "3 batches":
        options |= {"val_check_interval": 3, "check_val_every_n_epoch": None}
    elif every == "2 epochs":
        options["check_val_every_n_epoch"] = 2
    elif "stream" not in parts["loader"]:
        options["val_check_interval"] = every
    logger = {
        None: lambda: False,
        "csv": lambda: loggers.CSVLogger(folder),
        "csv with a version": lambda: loggers.CSVLogger(folder, version=f"{fold}-{lr}"),
        "tensorboard": lambda: loggers.TensorBoardLogger(folder),
    }[parts["logger"]]()
    options |= {"devices": parts["ranks"], "strategy": "ddp" if parts["ranks"] > 1 else "auto", "accelerator": "cpu"}
    options |= {
        "enable_progress_bar": "ProgressBar" in str(extra),
        "enable_model_summary": False,
        "log_every_n_steps": parts["log_every"],
    }
    trainer = lightning.Trainer(default_root_dir=folder, logger=logger, callbacks=chosen, **options)
    if extra == "lr_find":
        Tuner(trainer).lr_find(module, num_training=4, update_attr=False)
    last = "last" if parts["names_last"] and parts["loop"] == "one" else None
    persists = parts["loader"] == "persistent workers"
    validation = torch.utils.data.DataLoader(Rows(2, 9), 2, num_workers=int(persists), persistent_workers=persists)
    module.val_dataloader = lambda: validation
    trainer.fit(module, ckpt_path=last)
    result = {
        "weights": digest(module),
        "step": trainer.global_step,
        "validated": module.validated.nonzero().flatten().tolist(),
    }
    result["validations"] = module.validated.sum().item()
    result["best"] = [best.best_model_score and best.best_model_score.item(), Path(best.best_model_path).is_file()]
    if parts["loop"] == "one" and trainer.is_global_zero:
        result["files"] = sorted(str(each.relative_to(folder)) for each in Path(folder).rglob("*.ckpt"))
        result["tables"] = [each.read_text() for each in Path(folder).rglob("metrics.csv")]
    return result


class ShortEpochs(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step % 5 == 0


class Average(transformers.TrainerCallback):
    """It has no `state`, and starts from whatever the weights are when the training begins."""

    def on_train_begin(self, args, state, control, model, **_):
        self.weights = [each.detach().clone() for each in model.parameters()]

    def on_step_end(self, args, state, control, model, **_):
        for average, parameter in zip(self.weights, model.parameters(), strict=True):
            parameter.data.lerp_(average.lerp_(parameter.data, 0.3), 0.1)


class LateGroup(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, optimizer, lr_scheduler, **_):
        if state.global_step == 3:
            optimizer.optimizer.add_param_group({"params": model.body.requires_grad_().parameters()})
            lr_scheduler.min_lrs.append(0)


class SavesItsHeadOnly(transformers.Trainer):
    def _save_checkpoint(self, model, trial):
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        folder.mkdir(parents=True, exist_ok=True)
        if self.args.should_save:
            torch.save(self.model.head.state_dict(), folder / "head.bin")


TRAINER_CALLBACKS = {"short epochs": ShortEpochs, "average": Average, "late group": LateGroup}
SCHEDULER_OPTIONS = {
    "cosine_with_min_lr": {"min_lr": 0.001},
    "cosine_warmup_with_min_lr": {"min_lr": 0.001},
    "warmup_stable_decay": {"num_decay_steps": 2},
    "reduce_lr_on_plateau": {"patience": 0, "threshold": 0.5},
    "greedy": {"patience": 1},
}


def trainer_result(trainer, output):
    state = trainer.state
    result = {"weights": digest(trainer.model), "step": state.global_step, "loss": output.training_loss}
    result["best"] = [state.best_metric, state.best_global_step, os.path.basename(state.best_model_checkpoint or "")]
    result["log"] = [{name: row[name] for name in row if not is_a_timing(name)} for row in state.log_history]
    result["files"] = sorted(each.name for each in Path(trainer.args.output_dir).glob("checkpoint-*"))
    if os.environ["RANK"] != "0":
        del result["files"]
    return result


def is_a_timing(name):
    return any(word in name for word in ("time", "per_sec", "throughput", "device/"))


def trainer_fit(parts, fold, lr, folder):
    transformers.set_seed(fold)
    strategy = parts["strategy"]
    options = {"num_train_epochs": 4} if parts["limit"] == "epochs" else {"max_steps": 11}
    options |= {"eval_strategy": "epoch" if strategy == "epoch" else "steps", "eval_steps": 2}
    options |= {"save_strategy": "steps" if strategy == "rarer saves" else strategy}
    options |= {"save_steps": 4 if strategy == "rarer saves" else 2, "metric_for_best_model": "loss"}
    options |= {name: parts[name] for name in ("save_only_model", "save_total_limit", "eval_on_start")}
    options |= {"lr_scheduler_type": parts["scheduler"], "gradient_accumulation_steps": parts["accumulate"]}
    options |= {"use_cpu": True, "disable_tqdm": True, "report_to": [], "logging_steps": parts["log_every"]}
    options |= {"load_best_model_at_end": strategy in ("steps", "rarer saves", "epoch"), "learning_rate": lr}
    loader, extra = parts["loader"], parts["extra"]
    options |= {"dataloader_num_workers": int("workers" in loader or "persistent" in loader), "warmup_steps": 2}
    options |= {"dataloader_persistent_workers": "persistent" in loader, "per_device_train_batch_size": 2}
    options |= {"lr_scheduler_kwargs": dict(SCHEDULER_OPTIONS.get(parts["scheduler"], {}))}
    options |= {"report_to": ["tensorboard"] if extra == "tensorboard" else [], "disable_tqdm": extra != "progress bar"}
    if extra == "jit" and hasattr(transformers.TrainingArguments, "enable_jit_checkpoint"):
        options["enable_jit_checkpoint"] = True
    arguments = transformers.TrainingArguments(folder, seed=fold, **options)
    chosen = [transformers.EarlyStoppingCallback(parts["patience"], 0.1)] if parts["patience"] else []
    if extra in TRAINER_CALLBACKS:
        chosen.append(TRAINER_CALLBACKS[extra]())
    data = {"train_dataset": dataset_of(loader, max(parts["rows"], 4), fold), "eval_dataset": Rows(2, 9)}
    net = Net()
    net.body.requires_grad_(extra != "late group")
    kind = SavesItsHeadOnly if extra == "adapter only" else transformers.Trainer
    trainer = kind(net, arguments, callbacks=chosen, **data)
    last = None
    if parts["names_last"] and parts["loop"] == "one" and os.path.isdir(folder):
        last = transformers.trainer_utils.get_last_checkpoint(folder)
    return trainer_result(trainer, trainer.train(resume_from_checkpoint=last))


def program(parts):
    fit = functools.partial({"lightning": lightning_fit, "trainer": trainer_fit}[parts["framework"]], parts)
    loop, results = parts["loop"], []
    if loop == "one":
        return [fit(0, 0.05, "out")]
    if loop == "two lines":
        first = fit(0, 0.05, "first")
        return [first, fit(1, 0.05, "second")]
    for number in range(3):
        done = Path(f"done-{number}-{os.environ['RANK']}.json")
        if not (loop.endswith("skip") and done.exists()):
            lr = 0.05 / (1 + number) if loop.startswith("rates") else 0.05
            is_shared = loop != "folders" and parts["framework"] == "lightning"
            done.write_text(json.dumps(fit(number, lr, "out" if is_shared else f"out-{number}")))
        results.append(json.loads(done.read_text()))
    return results
