"""Right and wrong trainings of Lightning, the Trainer and Accelerate, on two ranks."""

import tempfile

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset
from training_parts import FEATURES, RANK, RANKS, Augmented, Net, adam, loss_of, table, validate


class _Stream(IterableDataset):
    def __iter__(self):
        return iter(table())


def _noisy():
    return Augmented(lambda: torch.randn(FEATURES))


# Lightning


def _module(**methods):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()
            self.backbone = self.net.body

        def training_step(self, batch):
            return loss_of(self.net, batch)

        def validation_step(self, batch):
            self.log("loss", loss_of(self.net, batch), sync_dist=True)

        def configure_optimizers(self):
            return adam(self)

    return type("Classifier", (Classifier,), methods)()


def _fit(module, loader=None, **options):
    import lightning

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options = {"strategy": "ddp", "max_epochs": 4, **quiet, **options}
    trainer = lightning.Trainer(accelerator="cpu", devices=RANKS, enable_model_summary=False, **options)
    if loader is None:
        loader = DataLoader(table(), 8, shuffle=True)
    trainer.fit(module, loader, DataLoader(table(32, seed=2), 8))
    return module


def lightning_with_all_options():
    import lightning
    from lightning.pytorch.callbacks import StochasticWeightAveraging

    lightning.seed_everything(0, workers=True)
    loader = DataLoader(_noisy(), 4, shuffle=True, num_workers=1)
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "val_check_interval": 6}
    return _fit(_module(), loader, precision="bf16-mixed", callbacks=[StochasticWeightAveraging(0.01)], **options)


def _manual_step(clears):
    def training_step(self, batch):
        self.manual_backward(loss_of(self.net, batch))
        for optimizer in self.optimizers():
            optimizer.step()
            if clears:
                optimizer.zero_grad()

    def configure_optimizers(self):
        return adam(self.net.body), adam(self.net.head)

    module = _module(training_step=training_step, configure_optimizers=configure_optimizers)
    module.automatic_optimization = False
    return _fit(module)


def lightning_with_two_optimizers():
    return _manual_step(clears=True)


def lightning_without_zero_grad():
    return _manual_step(clears=False)


def lightning_unfreezes_its_backbone():
    from lightning.pytorch.callbacks import BackboneFinetuning

    module = _module(configure_optimizers=lambda self: adam(self.net.head))
    return _fit(module, callbacks=[BackboneFinetuning(unfreeze_backbone_at_epoch=1)])


def lightning_stream_not_sharded():
    return _fit(_module(), DataLoader(_Stream(), 8), max_epochs=1)


def lightning_workers_not_seeded_by_rank():
    import lightning

    lightning.seed_everything(0)
    return _fit(_module(), DataLoader(_noisy(), 8, shuffle=True, num_workers=1), max_epochs=1)


def lightning_hook_leaves_eval_mode():
    return _fit(_module(on_train_epoch_end=lambda self: validate(self.net)))


def lightning_optimizes_one_part():
    return _fit(_module(configure_optimizers=lambda self: adam(self.net.body)))


# The Trainer


class _ForTrainer(Net):
    def forward(self, inputs, labels):
        return {"loss": cross_entropy(super().forward(inputs), labels)}


def _collate(items):
    inputs, labels = torch.utils.data.default_collate(items)
    return {"inputs": inputs, "labels": labels}


def _train(model, data=None, methods=None, optimizers=(None, None), **options):
    import transformers

    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "remove_unused_columns": False}
    with tempfile.TemporaryDirectory() as folder:
        options = {"num_train_epochs": 4, "learning_rate": 0.01, **quiet, **options}
        arguments = transformers.TrainingArguments(folder, use_cpu=True, ddp_backend="gloo", **options)
        kind = type("Trainer", (transformers.Trainer,), methods or {})
        kind(model, arguments, _collate, data or table(), table(32, seed=2), optimizers=optimizers).train()
    return model


def trainer_with_all_options():
    options = {"gradient_accumulation_steps": 2, "warmup_steps": 4, "eval_strategy": "steps", "eval_steps": 3}
    return _train(_ForTrainer(), _noisy(), dataloader_num_workers=1, **options)


def trainer_with_a_stream():
    return _train(_ForTrainer(), _Stream(), max_steps=24)


def trainer_with_lora():
    import peft

    return _train(peft.get_peft_model(_ForTrainer(), peft.LoraConfig(target_modules=["head"], lora_dropout=0.1)))


def trainer_hides_a_nan():
    class Overflows(_ForTrainer):
        calls = 0

        def forward(self, inputs, labels):
            self.calls += 1
            return super().forward(inputs / (self.calls != 13 or RANK == 0), labels)

    return _train(Overflows(), logging_steps=4)


def trainer_loss_on_the_unwrapped_model():
    def compute_loss(self, model, inputs, **_):
        return self.accelerator.unwrap_model(model)(**inputs)["loss"]

    return _train(_ForTrainer(), methods={"compute_loss": compute_loss})


def trainer_with_a_short_schedule():
    import transformers

    model = _ForTrainer()
    optimizer = adam(model)
    return _train(model, optimizers=(optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 2, 8)))


# Accelerate


def _accelerated(schedule_steps=32 * RANKS, accumulation=1, clips=lambda accelerator: True, local_steps=0):
    import accelerate
    from accelerate.local_sgd import LocalSGD

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.PolynomialLR(optimizer, schedule_steps)
    loader = DataLoader(table(), 8, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    with LocalSGD(accelerator, model, local_steps, enabled=bool(local_steps)) as local_sgd:
        for _ in range(4):
            for batch in loader:
                with accelerator.no_sync(model) if local_steps else accelerator.accumulate(model):
                    accelerator.backward(loss_of(model, batch))
                    if accelerator.sync_gradients and clips(accelerator):
                        accelerator.clip_grad_norm_(model.parameters(), 0.1)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                local_sgd.step()
    return model


def accelerate_with_accumulation():
    return _accelerated(accumulation=2)


def accelerate_local_sgd():
    return _accelerated(local_steps=8)


def accelerate_schedule_runs_twice_as_fast():
    return _accelerated(schedule_steps=32)


def accelerate_clips_on_the_main_process():
    return _accelerated(clips=lambda accelerator: accelerator.is_main_process)
