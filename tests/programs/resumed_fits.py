"""Programs whose state or identity a framework's checkpoint does not show. tests/stopped_fits.py runs them."""

import collections
import functools
import itertools
import mmap
import os
import random
import time
from pathlib import Path

import lightning
import torch
import torch.distributed.fsdp
import transformers
from lightning.pytorch import callbacks
from programs import model_families
from programs.generated_fits import CountingStream, Module, Net, Rows, digest, trainer_result
from programs.special_fits import QUIET, data, last_in, make, train
from torch.utils.data import DataLoader, IterableDataset, Subset, random_split

from orchestrate.integrations.resume import data_place

PLAIN = {"extra": None, "scheduler": "StepLR", "interval": "step"}
seen = {"batches": 0}


def fitted(module, *loaders, chosen=(), **options):
    trainer, _ = make(chosen=chosen, **options)
    trainer.fit(module, *loaders)
    return digest(module)


class Growing(Module):
    """Its head gets a new row in the second epoch, and `on_load_checkpoint` makes room for that."""

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.rows = torch.nn.Parameter(torch.ones(2))
            self.trainer.optimizers[0].add_param_group({"params": [self.rows]})

    def on_load_checkpoint(self, checkpoint):
        if "rows" in checkpoint["state_dict"]:
            self.rows = torch.nn.Parameter(torch.zeros(2))

    def training_step(self, batch, index):
        return super().training_step(batch, index) * getattr(self, "rows", torch.ones(1)).mean()


class Curriculum(lightning.LightningDataModule):
    """It has no `state_dict`. Each new loader has more rows."""

    def train_dataloader(self):
        return data(6 + 2 * self.trainer.current_epoch)


class WarmsUpByAGlobal(Module):
    def training_step(self, batch, index):
        seen["batches"] += 1
        return super().training_step(batch, index) * seen["batches"]


class Replays(Module):
    """As in reinforcement learning, it trains on what it has gathered."""

    def setup(self, stage):
        self.memory, self.chance = collections.deque(maxlen=5), random.Random(0)

    def training_step(self, batch, index):
        self.memory.append(batch)
        return super().training_step(self.chance.choice(self.memory), index)


class Noisy(Rows):
    """Nothing seeds its augmentation."""

    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row | {"noise": torch.tensor(float(os.urandom(1)[0]))}


class Shards(IterableDataset):
    read = 0

    def __iter__(self):
        Shards.read += 1
        return map(Rows(8, Shards.read).__getitem__, range(8))


def kept_state(parts):
    lightning.seed_everything(0, verbose=False)
    what = parts["what"]
    if what == "curriculum":
        trainer, module = make(max_steps=30, reload_dataloaders_every_n_epochs=2)
        trainer.fit(module, datamodule=Curriculum())
        return digest(module)
    if what in ("own counter", "class's counter"):
        rows = Rows(8, 0)
        return fitted(Module(PLAIN, 0.05), DataLoader(CountingStream(rows) if what == "own counter" else Shards(), 2))
    if what == "background save":
        return fitted(Module(PLAIN, 0.05), data(), plugins=[lightning.pytorch.plugins.AsyncCheckpointIO()])
    if what == "mixed precision":
        return fitted(Module(PLAIN, 0.05), data(), precision="bf16-mixed")
    if what == "three ranks":
        module = Module(PLAIN, 0.05)
        return fitted(module, data(24), devices=3, strategy="ddp")
    kind = {"new parameter": Growing, "global": WarmsUpByAGlobal, "replay buffer": Replays}[what]
    return fitted(kind(PLAIN | {"scheduler": None}, 0.05), data())


class Sharded(Module):
    def configure_model(self):
        torch.distributed.fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def sharded(parts):
    lightning.seed_everything(0, verbose=False)
    module = Sharded(PLAIN, 0.05)
    strategy = lightning.pytorch.strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    trainer, _ = make(devices=2, strategy=strategy, limit_val_batches=1)
    trainer.fit(module, data(16), data())
    module.net.reshard()
    return [each.full_tensor().sum().item() for each in module.parameters()]


def slow_loader(parts):
    """It prints what it trains on. Reading past the batches would take too long."""

    class Slow(Rows):
        def __getitem__(self, index):
            with open("loaded", "a") as file:
                print(os.environ["ORCHESTRATE_ATTEMPT"], file=file)
            time.sleep(0.3 * (os.environ["ORCHESTRATE_ATTEMPT"] == "1"))
            return super().__getitem__(index)

    data_place._LONGEST_READING_S = 0
    lightning.seed_everything(0, verbose=False)
    return fitted(
        Module(PLAIN, 0.05), DataLoader(Slow(80, 0), 1, shuffle=True, num_workers=parts["workers"]), max_steps=61
    )


def unseeded(parts):
    """Its weights, its split and its folder differ in each attempt. It returns the rows that it has trained on."""

    class Watching(Module):
        def training_step(self, batch, index):
            print("rows", *batch["labels"].flatten().tolist(), flush=True)
            return super().training_step(batch, index)

    rows, _ = random_split(Rows(40, 0), [12, 28])
    module = Watching(PLAIN, 0.05)
    folder = f"out-{time.time()}"
    trainer = lightning.Trainer(max_epochs=2, default_root_dir=folder, limit_val_batches=0, **QUIET)
    trainer.fit(module, DataLoader(rows, 2, shuffle=True))
    return trainer.global_step


def unseeded_adapter(parts):
    """The frozen weights are in no checkpoint, and are drawn anew in each attempt."""
    model, task = model_families.adapted("lora")
    options = {"max_steps": 8, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments("out", **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=[model_families.item(task)] * 8)
    trainer.add_callback(model_families.Counting())
    try:
        trainer.train()
    finally:
        print("frozen", model.get_input_embeddings().weight.sum().item())
    return trainer.state.global_step


class FromAClosure(IterableDataset):
    def __init__(self, make_rows):
        self.make_rows = make_rows

    def __iter__(self):
        rows = self.make_rows()
        return (rows[index] for index in range(len(rows)))


def twins(parts):
    """Three fits that differ in one thing. `skips` leaves out any that has begun, and `reverses` turns the order."""
    results = {}
    is_resumed = os.environ["ORCHESTRATE_ATTEMPT"] == "1"
    for turn in [2, 1, 0] if is_resumed and parts.get("reverses") else [0, 1, 2]:
        if parts.get("skips") and Path(f"begun-{turn}").exists():
            continue
        Path(f"begun-{turn}").touch()
        lightning.seed_everything(turn if parts["differs"] == "seed" else 0, verbose=False)
        rows = {
            "values": Rows(8, turn),
            "fold": Subset(Rows(12, 0), [0, 1, *(each for each in range(2, 12) if each not in (2 + turn, 8 + turn))]),
            "stream": FromAClosure(functools.partial(Rows, 8, turn)),
            "seed": Rows(8, 0),
        }[parts["differs"]]
        if parts["framework"] == "trainer":
            options = {"max_steps": 12, "use_cpu": True, "save_strategy": "no", "per_device_train_batch_size": 2}
            trainer = transformers.Trainer(Net(), transformers.TrainingArguments("out", **options), train_dataset=rows)
            trainer.train()
            results[turn] = digest(trainer.model)
        else:
            module = Module(PLAIN, 0.05)
            lightning.Trainer(max_steps=12, logger=False, enable_checkpointing=False, limit_val_batches=0, **QUIET).fit(
                module, DataLoader(rows, 2)
            )
            results[turn] = digest(module)
    return results


def unseeded_folds(parts):
    """Each fold has a folder of its own, or an augmentation that nothing seeds, or data that is drawn anew."""
    for fold in range(2):
        rows = Noisy(8, fold)
        if parts["has_folder"]:
            rows.inputs = torch.randn(8, 3)
        module = Module(PLAIN, 0.05)
        module.on_before_batch_transfer = lambda batch, _: {name: batch[name] for name in ("x", "labels")}
        folder = f"fold{fold}" if parts["has_folder"] else "out"
        trainer = lightning.Trainer(max_steps=12, default_root_dir=folder, limit_val_batches=0, **QUIET)
        trainer.fit(module, DataLoader(rows, 2, shuffle=True))
    return True


def crashing(parts):
    """It returns the step in each file of its checkpoint folder, and the weights."""

    class Crash(lightning.Callback):
        def on_validation_start(self, trainer, module):
            assert (trainer.global_step, os.environ["ORCHESTRATE_ATTEMPT"]) != (parts.get("fails_validating"), "0")

    saver = callbacks.ModelCheckpoint("own", save_last=True, **parts["saver"])
    fails_at = parts.get("fails_at") if os.environ["ORCHESTRATE_ATTEMPT"] == "0" else None
    trainer, module = make(chosen=[saver, Crash()], fails_at=fails_at, max_steps=20, limit_val_batches=1)
    trainer.fit(module, data(), data(2))
    return {path.name: torch.load(path)["global_step"] for path in sorted(Path("own").glob("*.ckpt"))}, digest(module)


def renamed_after_a_crash(parts):
    """The program resumes by itself, from a checkpoint that has the Hub's names for the weights."""
    transformers.set_seed(0)
    model, task = model_families.built(parts["family"])
    options = {"max_steps": 8, "use_cpu": True, "save_steps": 4, "disable_tqdm": True, "learning_rate": 0.01}
    rows = [model_families.item(task) for _ in range(8)]
    trainer = transformers.Trainer(model, transformers.TrainingArguments("out", **options), train_dataset=rows)
    trainer.add_callback(model_families.Counting())
    return trainer_result(trainer, trainer.train(last_in("out")))["weights"]


def beyond_saving(parts):
    """Each has something that cannot be put back."""

    class InC(lightning.Callback):
        """Its count is in memory that cannot be pickled, and it forgets to load that."""

        def __init__(self):
            self.count = mmap.mmap(-1, 1)

        def on_train_batch_end(self, *_):
            self.count[0] += 1

        def state_dict(self):
            return {"count": self.count[0]}

    class SecondLoader(lightning.Callback):
        def on_train_start(self, *_):
            self.unlabelled = itertools.cycle(data())

        def on_train_batch_start(self, *_):
            next(self.unlabelled)

    class LateHook(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                module.net.head.register_forward_hook(lambda layer, inputs, output: 2 * output)

    if parts["what"] == "stream":
        epochs = mmap.mmap(-1, 1)

        def next_shard():
            epochs[0] += 1
            return Rows(8, epochs[0])

        return fitted(Module(PLAIN, 0.05), DataLoader(FromAClosure(next_shard), 2))
    chosen = {"callback": InC, "iterator": SecondLoader, "hook": LateHook}[parts["what"]]
    return fitted(Module(PLAIN, 0.05), data(), chosen=[chosen()])


def to_corrupt(parts):
    """Its order of rows and its stream are in files, which a test may change."""

    class InOrder:
        def __len__(self):
            return 8

        def __iter__(self):
            return map(int, Path("order").read_text())

    if not Path("order").exists():
        Path("order").write_text("01234567")
    rows = Rows(8, 0)
    if parts["framework"] == "trainer":
        transformers.set_seed(0)
        options = {"max_steps": 12, "use_cpu": True, "save_strategy": "no", "per_device_train_batch_size": 2}
        options |= {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
        stream = FromAClosure(lambda: Subset(rows, list(InOrder())))
        arguments, stopper = transformers.TrainingArguments("out", **options), transformers.EarlyStoppingCallback(99)
        trainer = transformers.Trainer(
            Net(), arguments, train_dataset=stream, eval_dataset=Rows(2, 9), callbacks=[stopper]
        )
        return trainer.train().global_step
    return bool(
        fitted(
            Module(PLAIN, 0.05),
            DataLoader(rows, 2, sampler=InOrder()),
            chosen=[callbacks.EMAWeightAveraging(), callbacks.ModelCheckpoint(save_top_k=0)],
        )
    )


def whole_weights_only(parts):
    """As DeepSpeed does, its strategy saves shards but would read one file with `load_full_weights`."""

    class Strategy(lightning.pytorch.strategies.SingleDeviceStrategy):
        load_full_weights = True

        def load_checkpoint(self, path, *args, **kwargs):
            assert not self.load_full_weights
            return super().load_checkpoint(path, *args, **kwargs)

    strategy = Strategy()
    lightning.seed_everything(0, verbose=False)
    return fitted(Module(PLAIN, 0.05), data(), strategy=strategy), strategy.load_full_weights


def ignoring_the_place(parts):
    return train(ignore_data_skip=True, restore_callback_states_from_checkpoint=True)


def timed(parts):
    """It returns the seconds that the Trainer reports. Only the first attempt is slow."""

    class Slow(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            time.sleep(0.2 * (os.environ["ORCHESTRATE_ATTEMPT"] == "0"))

        def on_train_end(self, args, state, control, **_):
            seen["seconds"] = state.log_history[-1]["train_runtime"]

    train(chosen=[Slow()])
    return seen["seconds"]
