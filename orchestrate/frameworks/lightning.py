"""Lightning saves a checkpoint into the job's folder at a stop, and the next attempt's `fit` goes on from it."""

import functools
import inspect
import itertools
import sys
from pathlib import Path
from typing import Any

from orchestrate.frameworks import common
from orchestrate.runs import files
from orchestrate.training import group

_fits = itertools.count()  # A program may train several models, and each has its own checkpoint.


def install(package: str) -> None:
    """A callback would not do: `fit` has chosen its checkpoint before it calls any."""
    trainer_class = sys.modules[f"{package}.trainer.trainer"].Trainer
    original = trainer_class.fit
    signature = inspect.signature(original)

    @functools.wraps(original)
    def fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        common.announce("Lightning")
        call, checkpoint = signature.bind(trainer, *args, **kwargs), group.job_dir() / f"stopped-{next(_fits)}.ckpt"
        if files.is_listed(checkpoint):
            call.arguments["ckpt_path"] = str(checkpoint)
            if "weights_only" in signature.parameters:  # It is the job's own file, and may hold its config.
                call.arguments["weights_only"] = False
        callback = _callback_class(package)(checkpoint)
        trainer.callbacks.append(callback)
        try:
            return original(*call.args, **call.kwargs)
        finally:
            trainer.callbacks = [each for each in trainer.callbacks if each is not callback]
            callback.close()

    trainer_class.fit = fit
    _record_what_loggers_get(package)


def _record_what_loggers_get(package: str) -> None:
    """This is private. One more logger would be public, but it would change where Lightning puts its files."""
    connector = sys.modules[f"{package}.trainer.connectors.logger_connector.logger_connector"]._LoggerConnector
    original = connector.log_metrics

    @functools.wraps(original)
    def log_metrics(self: Any, metrics: Any, *args: Any, **kwargs: Any) -> Any:
        if self.trainer.is_global_zero:
            common.record(self.trainer.global_step, metrics)
        return original(self, metrics, *args, **kwargs)

    connector.log_metrics = log_metrics


@functools.cache
def _callback_class(package: str) -> Any:
    base: Any = sys.modules[package].Callback

    class SaveAtStop(base):  # type: ignore[misc]
        def __init__(self, checkpoint: Path) -> None:
            self._checkpoint, self._step = checkpoint, -1
            self._watch: common.StopWatch | None = None

        def __reduce__(self) -> Any:
            """A process that Lightning spawns gets no stop signals, and so gets a callback that does nothing."""
            return base, ()

        def setup(self, trainer: Any, module: Any, stage: str) -> None:
            self._watch = common.StopWatch()

        def on_sanity_check_start(self, trainer: Any, module: Any) -> None:
            self.on_train_start(trainer, module)

        def on_train_start(self, trainer: Any, module: Any) -> None:
            self._step = trainer.global_step
            if self._watch:
                self._watch.take_sigterm_back()

        def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
            """Stop only after an optimizer's step, and not between an epoch's last batch and its validation."""
            has_stepped, self._step = trainer.global_step != self._step, trainer.global_step
            is_done = trainer.is_last_batch or 0 <= trainer.max_steps <= self._step
            if has_stepped and not is_done and self._watch and self._watch.should_stop():
                trainer._logger_connector.update_train_step_metrics()  # Lightning would log this step only afterwards.
                trainer.save_checkpoint(self._checkpoint, weights_only=False)
                print(f"saved at step {self._step}, and stopping", file=sys.stderr)
                raise SystemExit(0)

        def close(self) -> None:
            if self._watch:
                self._watch.close()

    return SaveAtStop
