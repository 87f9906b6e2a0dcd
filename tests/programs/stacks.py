"""A Lightning, Trainer or FSDP2 program of 40 steps. Its first attempt crawls from step 10 on, until `go` exists.

The arguments are its kind and, if it reports to one, a tracker.
"""

import os
import signal
import sys
import time

import torch

STEPS, FOLDER = 40, os.environ["ORCHESTRATE_JOB_DIR"]
TRACKERS = sys.argv[2:]
torch.manual_seed(0)
DATA = [{"x": x, "labels": x.sum()[None]} for x in torch.randn(32, 4)]


def took(step):
    print("step", step)
    if (
        step >= 10
        and "go" not in os.listdir()
        and int(os.environ.get("SLURM_RESTART_COUNT", 0)) < int(os.environ.get("CRAWLS", 1))
    ):
        print("crawling")
        time.sleep(float(os.environ.get("CRAWL_S", 0.5)))


def die():
    """Rank 0 has written the weights by now."""
    torch.distributed.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": (self.layer(x) - labels).square().mean()}


def lightning_program():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            took(self.global_step + 1)
            self.log("loss", loss := self.net(**batch)["loss"])
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    size = {"devices": int(os.environ["LOCAL_WORLD_SIZE"]), "num_nodes": int(os.environ["GROUP_WORLD_SIZE"])}
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "default_root_dir": FOLDER}
    loggers = {"wandb": lightning.pytorch.loggers.WandbLogger, "mlflow": lightning.pytorch.loggers.MLFlowLogger}
    quiet["logger"] = [loggers[name]() for name in TRACKERS] or True
    trainer = lightning.Trainer(
        accelerator="cpu", strategy="ddp", max_steps=STEPS, log_every_n_steps=1, **size, **quiet
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(DATA, 2))


def trainer_program(resumes=True):
    import transformers

    class Steps(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            took(state.global_step + 1)

    keys = {"per_device_train_batch_size": 2, "learning_rate": 0.05, "logging_steps": 1, "save_strategy": "no"}
    keys["report_to"] = TRACKERS
    if "DIES_IN_SAVE" in os.environ and "go" not in os.listdir():
        keys |= {"save_strategy": os.environ["DIES_IN_SAVE"], "save_steps": 5}
        transformers.Trainer._save_rng_state = lambda *_: die()
    args = transformers.TrainingArguments(FOLDER, max_steps=STEPS, use_cpu=True, disable_tqdm=True, **keys)
    trainer = transformers.Trainer(Net(), args, train_dataset=DATA, callbacks=[Steps])
    trainer.train(resume_from_checkpoint=transformers.trainer_utils.get_last_checkpoint(FOLDER) if resumes else None)


def forgetful_trainer_program():
    trainer_program(resumes=False)


def fsdp_program():
    from torch.distributed.fsdp import fully_shard

    import orchestrate

    orchestrate.init()
    model, batches = fully_shard(Net()), orchestrate.loader(DATA, 2, num_workers=0)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    checkpoints = orchestrate.Checkpoints(model=model, optimizer=optimizer, batches=batches)
    step = checkpoints.load()
    while step < STEPS:
        for batch in batches:
            took(step := step + 1)
            (loss := model(**batch)["loss"]).backward()
            optimizer.step(), optimizer.zero_grad()
            orchestrate.log(step=step, loss=loss)
            if orchestrate.should_stop():
                return checkpoints.save(step)
    return None


globals()[f"{sys.argv[1]}_program"]()
print("finished")
