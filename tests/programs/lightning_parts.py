"""Every callback that Lightning ships and every scheduler of torch's, and some callbacks as people write them."""

import copy

import lightning
import torch
from lightning.pytorch import callbacks

schedulers = torch.optim.lr_scheduler
SCHEDULERS = {
    "LambdaLR": lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "MultiplicativeLR": lambda optimizer: schedulers.MultiplicativeLR(optimizer, lambda _: 0.9),
    "StepLR": lambda optimizer: schedulers.StepLR(optimizer, 1, 0.9),
    "MultiStepLR": lambda optimizer: schedulers.MultiStepLR(optimizer, [2, 7]),
    "ConstantLR": lambda optimizer: schedulers.ConstantLR(optimizer, 0.5, 3),
    "LinearLR": lambda optimizer: schedulers.LinearLR(optimizer, 0.1, 1, 6),
    "ExponentialLR": lambda optimizer: schedulers.ExponentialLR(optimizer, 0.9),
    "PolynomialLR": lambda optimizer: schedulers.PolynomialLR(optimizer, 50),
    "CosineAnnealingLR": lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 9),
    "CosineAnnealingWarmRestarts": lambda optimizer: schedulers.CosineAnnealingWarmRestarts(optimizer, 2, 2),
    "CyclicLR": lambda optimizer: schedulers.CyclicLR(optimizer, 0.01, 0.1, 3, mode="triangular2"),
    "OneCycleLR": lambda optimizer: schedulers.OneCycleLR(optimizer, 0.1, 100),
    "ReduceLROnPlateau": lambda optimizer: schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5),
    "SequentialLR": lambda optimizer: schedulers.SequentialLR(
        optimizer, [SCHEDULERS["LinearLR"](optimizer), SCHEDULERS["CosineAnnealingLR"](optimizer)], [3]
    ),
    "ChainedScheduler": lambda optimizer: schedulers.ChainedScheduler(
        [SCHEDULERS["ConstantLR"](optimizer), SCHEDULERS["ExponentialLR"](optimizer)]
    ),
    "SWALR": lambda optimizer: torch.optim.swa_utils.SWALR(optimizer, 0.01, 4),
}


class Finetuning(callbacks.BaseFinetuning):
    """Under DDP, the layer that it unfreezes drifts apart on the ranks."""

    def freeze_before_training(self, module):
        self.freeze(module.net.body)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net.body, optimizer)


class TakenUpAtFitStart(lightning.Callback):
    def __init__(self):
        self._loaded = None

    def on_fit_start(self, trainer, module):
        self._average = self._loaded or {"bias": module.net.head.bias.detach().clone()}

    def on_train_batch_end(self, trainer, module, *_):
        self._average["bias"].lerp_(module.net.head.bias.detach(), 0.1)

    def on_train_end(self, trainer, module):
        module.net.head.bias.data.copy_(self._average["bias"])

    def state_dict(self):
        return self._average

    def load_state_dict(self, state):
        self._loaded = state


class LateTeacher(lightning.Callback):
    """It has no `state_dict`, and makes its copy of the model in the second epoch."""

    teacher = None

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.teacher = copy.deepcopy(module.net)

    def on_train_batch_end(self, trainer, module, *_):
        if self.teacher is not None:
            for own, students in zip(self.teacher.parameters(), module.net.parameters(), strict=True):
                own.data.lerp_(students.data, 0.2)
                students.data.lerp_(own.data, 0.2)


class GrowingDropout(lightning.Callback):
    def on_train_epoch_start(self, trainer, module):
        module.net.drop.p += 0.05


class DataDependentStart(lightning.Callback):
    """It does not ask whether the fit resumes."""

    def on_train_start(self, trainer, module):
        module.net.head.weight.data.mul_(0.5)


def counting_lambda():
    batches = 0

    def shrink(trainer, module, *_):
        nonlocal batches
        batches += 1
        module.net.head.bias.data.mul_(1 - 0.1 / batches)

    return callbacks.LambdaCallback(on_train_batch_end=shrink)


class Writer(callbacks.BasePredictionWriter):
    def write_on_batch_end(self, *_):
        pass


def pruning(is_permanent):
    return callbacks.ModelPruning("l1_unstructured", amount=0.1, make_pruning_permanent=is_permanent)


CALLBACKS = {
    "BackboneFinetuning": lambda: callbacks.BackboneFinetuning(1, verbose=False),
    "BaseFinetuning": Finetuning,
    "BasePredictionWriter": Writer,
    "BatchSizeFinder": lambda: callbacks.BatchSizeFinder(max_trials=1, steps_per_trial=1, init_val=1),
    "DeviceStatsMonitor": lambda: callbacks.DeviceStatsMonitor(cpu_stats=False),
    "EMAWeightAveraging": lambda: callbacks.EMAWeightAveraging(decay=0.8, use_buffers=False),
    "EarlyStopping": lambda: callbacks.EarlyStopping("val", 0.3, 2),
    "GradientAccumulationScheduler": lambda: callbacks.GradientAccumulationScheduler({1: 2}),
    "LambdaCallback": counting_lambda,
    "LearningRateFinder": lambda: callbacks.LearningRateFinder(max_lr=0.1, num_training_steps=15),
    "LearningRateMonitor": callbacks.LearningRateMonitor,
    "ModelCheckpoint": lambda: callbacks.ModelCheckpoint(filename="{step}", every_n_train_steps=3, save_top_k=-1),
    "ModelPruning": lambda: pruning(is_permanent=True),
    "ModelSummary": callbacks.ModelSummary,
    "OnExceptionCheckpoint": lambda: callbacks.OnExceptionCheckpoint("exceptions"),
    "RichModelSummary": callbacks.RichModelSummary,
    "RichProgressBar": callbacks.RichProgressBar,
    "SpikeDetection": lambda: callbacks.SpikeDetection(atol=1e9, rtol=1e9),
    "StochasticWeightAveraging": lambda: callbacks.StochasticWeightAveraging(0.01, 2, annealing_epochs=2),
    "TQDMProgressBar": callbacks.TQDMProgressBar,
    "ThroughputMonitor": lambda: callbacks.ThroughputMonitor(lambda batch: 2),
    "Timer": lambda: callbacks.Timer({"hours": 1}),
    "WeightAveraging": lambda: callbacks.WeightAveraging(use_buffers=False),
    "masks that stay": lambda: pruning(is_permanent=False),
    "taken up at fit start": TakenUpAtFitStart,
    "late teacher": LateTeacher,
    "growing dropout": GrowingDropout,
    "data-dependent start": DataDependentStart,
}
