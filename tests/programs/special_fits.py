"""Programs that each do one thing which an interruption could get wrong. tests/stopped_fits.py runs them."""

import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import lightning
import optuna
import torch
import transformers
from lightning.pytorch import callbacks, loggers
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf
from programs.generated_fits import Module, Net, Rows, digest

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0, "accelerator": "cpu"}


class Steps(lightning.Callback):
    """It prints each step that is taken, and fails at one of them."""

    def __init__(self, fails_at=None):
        self._fails_at = fails_at

    def on_train_batch_start(self, trainer, *_):
        assert trainer.global_step != self._fails_at
        print("step", trainer.global_step, flush=True)


def make(lr=0.05, chosen=(), fails_at=None, **options):
    lightning.seed_everything(0, verbose=False)
    options = QUIET | {"max_steps": 12, "logger": False, "limit_val_batches": 0, "log_every_n_steps": 1} | options
    module = Module({"extra": None, "scheduler": "StepLR", "interval": "step"}, lr)
    return lightning.Trainer(callbacks=[Steps(fails_at), *chosen], **options), module


def data(rows=8):
    return torch.utils.data.DataLoader(Rows(rows, 0), 2, shuffle=True)


def train(folder="out", lr=0.05, named=None, chosen=(), **options):
    transformers.set_seed(0)
    options = {"max_steps": 12, "save_strategy": "no", "logging_steps": 1, "per_device_train_batch_size": 2} | options
    arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, learning_rate=lr, **options)
    trainer = transformers.Trainer(Net(), arguments, train_dataset=Rows(8, 0), callbacks=list(chosen))
    trainer.train(named)
    return digest(trainer.model)


def last_in(folder):
    return transformers.trainer_utils.get_last_checkpoint(folder) if os.path.isdir(folder) else None


def study(parts):
    """The trial that was stopped stays `running`, so the next attempt has a trial with other values."""

    def objective(trial):
        value = 0.1 / (1 + trial.number)
        if parts["varies"] == "trainer":
            trial.set_user_attr("weights", train(lr=value))
            return 0
        trainer, module = make()
        rows = 8 + 2 * trial.number if parts["varies"] == "data" else 8
        if parts["varies"] == "optimizer":
            module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), value)
        elif parts["varies"] == "dropout":
            module.net.drop.p = value
        trainer.fit(module, data(rows))
        trial.set_user_attr("weights", digest(module))
        return 0

    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("journal.log"))
    made = optuna.create_study(storage=storage, study_name="study", load_if_exists=True)
    made.optimize(objective, 2 - len(made.trials))
    return made.trials[1].user_attrs["weights"]


def own_checkpoints(parts):
    """It saves each four steps, and resumes from there."""
    fails_at = parts.get("fails_at") if os.environ["ORCHESTRATE_ATTEMPT"] == "1" else None
    saver = callbacks.ModelCheckpoint("own", every_n_train_steps=4, save_last=True)
    trainer, module = make(chosen=[saver], fails_at=fails_at, max_steps=40)
    trainer.fit(module, data(), ckpt_path="own/last.ckpt" if os.path.exists("own/last.ckpt") else None)
    return trainer.global_step


def own_trainer_checkpoints(parts):
    class Failing(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            assert (state.global_step, os.environ["ORCHESTRATE_ATTEMPT"]) != (parts["fails_at"], "1")
            print("step", state.global_step, flush=True)

    return train(named=last_in("out"), chosen=[Failing()], max_steps=40, save_strategy="steps", save_steps=4)


def two_branches(parts):
    if last := last_in("out"):
        return train(named=last, save_only_model=True, logging_steps=5)
    return train(save_only_model=True, logging_steps=5)


def folds_in_one_folder(parts):
    return [train(named=last_in("out")) for _ in range(2)]


def simple(parts):
    trainer, module = make()
    named = parts.get("ckpt_path")
    trainer.fit(module, data(parts.get("rows", 8)), ckpt_path=named)
    return digest(module)


def finder(parts):
    trainer, module = make(chosen=[callbacks.LearningRateFinder(num_training_steps=20)] * (parts["kind"] == "callback"))
    if parts["kind"] == "tuner":
        Tuner(trainer).lr_find(module, data(), num_training=20)
    trainer.fit(module, data())
    return digest(module)


def one_trainer_twice(parts):
    trainer, module = make(logger=loggers.CSVLogger("logs"))
    print(trainer.logger.log_dir)
    trainer.fit(module, data())
    trainer.fit_loop.epoch_loop.max_steps = 24
    trainer.fit(module, data())
    return digest(module)


def own_handler(parts):
    class Handler(lightning.Callback):
        def on_train_start(self, trainer, module):
            signal.signal(signal.SIGTERM, lambda *_: setattr(trainer, "should_stop", True))

    class TrainersHandler(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            signal.signal(signal.SIGTERM, lambda *_: Path("handled").touch())

    if parts["framework"] == "trainer":
        return train(chosen=[TrainersHandler()]) and os.path.exists("handled")
    trainer, module = make(chosen=[Handler()])
    trainer.fit(module, data())
    return trainer.global_step < 12


def dying_helper(parts):
    """As under Slurm, the stop's signal ends the logger's process too."""
    if parts["helper"] == "wandb":
        import psutil
        import wandb

        wandb.init(mode="offline")
        helpers = psutil.Process().children()

        def send():
            wandb.log({"a": 1})
    else:
        helpers = [subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)]

        def send():
            helpers[0].stdin.write(b"a")

    def before_step(step):
        if step == 5 and os.environ["ORCHESTRATE_ATTEMPT"] == "0":
            for helper in helpers:
                helper.terminate(), helper.wait()
            os.kill(os.getpid(), signal.SIGTERM)
        if parts["helper"] == "wandb":
            send(), send()

    class Logger(loggers.CSVLogger):
        def log_metrics(self, metrics, step=None):
            send()

    class Hook(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            before_step(trainer.global_step)

    class TrainersHook(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            before_step(state.global_step)

        def on_log(self, *_, **__):
            send()

    if parts["framework"] == "trainer":
        return train(chosen=[TrainersHook()])
    trainer, module = make(chosen=[Hook()], logger=Logger("logs"))
    trainer.fit(module, data())
    return digest(module)


def script(parts):
    """Run any `file` with its `arguments`. Given a `config`, return what its Hydra task returns for that."""
    sys.argv = [parts["file"], *parts.get("arguments", [])]
    found = runpy.run_path(parts["file"])
    if "config" in parts:
        return found["main"](OmegaConf.create(parts["config"]))
    return None
