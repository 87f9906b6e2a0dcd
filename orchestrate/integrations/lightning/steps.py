"""How many steps a Lightning fit has taken, and how many it will take unless it stops early."""

import math
from typing import Any

from orchestrate.integrations import common

_PACKAGES = ("lightning", "pytorch_lightning")


def step_and_total(trainer: Any) -> tuple[int, float | None]:
    """`estimated_stepping_batches` would load the data, and is wrong for a fit that has changed its plan."""
    step_limit = trainer.max_steps if trainer.max_steps >= 0 else None
    if trainer.lightning_module.automatic_optimization:
        step = trainer.global_step
        left = _steps_to_last_epoch(trainer, trainer.accumulate_grad_batches)
        if left is None:
            return step, None if _has_last_epoch(trainer) else step_limit
        return step, min(step + left, step_limit or step + left)
    # Under manual optimization `global_step` counts each optimizer's steps, of which a batch may have any number.
    if step_limit is not None:
        return trainer.global_step, None if _has_last_epoch(trainer) else step_limit
    batches = trainer.fit_loop.epoch_loop.batch_progress.total.completed
    left = _steps_to_last_epoch(trainer, batches_per_step=1)
    return batches, None if left is None else batches + left


def epochs_done(trainer: Any) -> float:
    """An endless loader has infinitely many batches, so then only whole epochs count."""
    completed = trainer.fit_loop.epoch_loop.batch_progress.current.completed
    return float(trainer.current_epoch + min(1, completed / max(1, trainer.num_training_batches)))


def has_time_limit(trainer: Any) -> bool:
    """`max_time` makes a `Timer`."""
    timers = [callback for callback in trainer.callbacks if common.inherits(callback, {"Timer"}, _PACKAGES)]
    return any(timer.time_remaining() is not None for timer in timers)


def _has_last_epoch(trainer: Any) -> bool:
    return trainer.max_epochs not in (None, -1)


def _steps_to_last_epoch(trainer: Any, batches_per_step: int) -> float | None:
    batches = trainer.num_training_batches
    if not _has_last_epoch(trainer) or batches == math.inf:
        return None
    per_epoch = math.ceil(batches / batches_per_step)
    completed = trainer.fit_loop.epoch_loop.batch_progress.current.completed
    taken = per_epoch if completed >= batches else completed // batches_per_step
    return float((trainer.max_epochs - trainer.current_epoch) * per_epoch - taken)
