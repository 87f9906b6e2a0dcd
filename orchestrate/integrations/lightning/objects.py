"""Says where the state of a Lightning fit is: in the module, the optimizers, the callbacks and the data."""

import sys
from collections.abc import Callable, Container
from typing import Any

from orchestrate.integrations import common
from orchestrate.integrations.lightning.batches import Batches
from orchestrate.integrations.resume.live_state import MODEL, Objects, gradients_of, settings_of
from orchestrate.integrations.resume.loaders import roots_of
from orchestrate.training.objects.walk import Root, Rules

# Callbacks that show or time the fit, or search before it. What they hold belongs to one attempt.
_OF_THE_ATTEMPT = {"ProgressBar", "ModelSummary", "Timer", "DeviceStatsMonitor"}
_OF_THE_ATTEMPT |= {"LearningRateFinder", "BatchSizeFinder"}
_LIGHTNINGS = {"Trainer", "Strategy", "Logger", "Profiler", "Precision", "CombinedLoader", "LightningOptimizer"}
_OF_A_MODULE = {
    "_metric_attributes",
    "_current_fx_name",
    "_compiler_ctx",
    "_fabric",
    "_fabric_optimizers",
    "_hparams_name",
}
_OF_A_CALLBACK = {"log", "log_dict", "_t0s", "_throughputs"}  # The last two are ThroughputMonitor's timings.
# Settings come back before `on_train_start`, where GradientAccumulationScheduler refuses an accumulation of its own
# making. `loop_state` restores the last two later.
_NOT_SETTINGS = {"num_sanity_val_steps", "should_stop", "accumulate_grad_batches"}


def rules(package: str) -> Rules:
    def hidden(value: Any) -> Container[str]:
        if issubclass(type(value), sys.modules[package].LightningModule):
            return _OF_A_MODULE
        return _OF_A_CALLBACK

    def is_data(value: Any) -> bool:
        return issubclass(type(value), sys.modules[package].LightningDataModule)

    return Rules(lambda value: common.inherits(value, _LIGHTNINGS, package), hidden, is_data)


def settings(trainer: Any) -> dict[str, Root]:
    """A callback may change the limits or the clipping as the fit runs."""
    public = {name for name in vars(trainer) if not name.startswith("_")} - _NOT_SETTINGS
    found = settings_of(trainer, public) | settings_of(trainer.fit_loop, ("min_epochs", "max_epochs"))
    return found | settings_of(trainer.fit_loop.epoch_loop, ("min_steps", "max_steps"))


def of(package: str, trainer: Any, module: Any, batches: Batches) -> Objects:
    def callbacks() -> dict[str, Any]:
        kept = [each for each in trainer.callbacks if not common.inherits(each, _OF_THE_ATTEMPT, package)]
        return common.numbered("callback", kept)

    def roots() -> dict[str, Root]:
        found = {MODEL: module, **common.numbered("optimizer", trainer.optimizers)}
        found |= {"schedulers": trainer.lr_scheduler_configs, **callbacks()}
        found |= {"scaler": getattr(trainer.precision_plugin, "scaler", None), "datamodule": trainer.datamodule}
        made = {name: Root(value) for name, value in found.items() if value is not None}
        if not getattr(module, "automatic_optimization", True):  # The program may add them up over several steps.
            made |= gradients_of(module)
        made |= settings(trainer)
        made |= roots_of("data", batches.loaders())
        return made | roots_of("validation", batches.validation_loaders())

    def state_dicts() -> dict[str, Callable[[], Any]]:
        owners = callbacks() | {"datamodule": trainer.datamodule, "precision": trainer.precision_plugin}
        return {name: owner.state_dict for name, owner in owners.items() if owner is not None}

    is_sharded_otherwise = common.inherits(trainer.strategy, {"FSDPStrategy", "DeepSpeedStrategy"}, package)
    return Objects(roots, rules(package), state_dicts, lambda: trainer.strategy.model, is_sharded_otherwise)
