"""Lightning saves a checkpoint into the job's folder at an interruption, and the same fit resumes in the next attempt.

No callback is called at the places that this needs, so it wraps private methods of Lightning's loops. A fit stops
before a batch or before an epoch, when all that was due after the last step is done.
"""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrate.integrations import common
from orchestrate.integrations.lightning import logger_folders, loop_state, objects, steps
from orchestrate.integrations.lightning.batches import Batches
from orchestrate.integrations.resume import data_place, interruptions, points, training_run, traits
from orchestrate.integrations.resume.live_state import MODEL, LiveState
from orchestrate.job import step_counts
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job
from orchestrate.training import group
from orchestrate.training.metrics import end_fit, note_epochs, record
from orchestrate.util import patching, randomness

_LIMITS = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "limit_train_batches")
_running: dict[int, "_Fit"] = {}  # Each trainer that is fitting has an entry, under its `id`.


def install(run: RunFolder, job: Job, package: str) -> None:
    def find(module: str, name: str) -> Any:
        return getattr(sys.modules[f"{package}.{module}"], name)

    trainer_class = find("trainer.trainer", "Trainer")
    fit_loop = find("loops.fit_loop", "_FitLoop")
    epoch_loop = find("loops.training_epoch_loop", "_TrainingEpochLoop")
    checkpoints = find("trainer.connectors.checkpoint_connector", "_CheckpointConnector")
    loggers = find("trainer.connectors.logger_connector.logger_connector", "_LoggerConnector")
    fetcher = find("loops.fetchers", "_DataFetcher")
    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        (trainer_class, "fit", functools.partial(_fit, package, run, job)),
        (trainer_class, "save_checkpoint", _save_checkpoint),
        (checkpoints, "_restore_modules_and_callbacks", _during_fit(_Fit.restore_modules_and_callbacks)),
        (trainer_class, "_run_stage", _during_fit(_Fit.run_stage)),
        (checkpoints, "restore_training_state", _during_fit(_Fit.restore_training_state)),
        (fit_loop, "setup_data", _during_fit(_Fit.setup_data)),
        (fit_loop, "run", _during_fit(_Fit.run_loop)),
        (fit_loop, "on_advance_start", _during_fit(_Fit.start_epoch)),
        (epoch_loop, "reset", _during_fit(_Fit.reset_epoch)),
        (epoch_loop, "advance", _during_fit(_Fit.run_batch)),
        (fetcher, "__iter__", _of_a_fetcher(Batches.start)),
        (fetcher, "__next__", _of_a_fetcher(Batches.fetch)),
        (loggers, "log_metrics", _log_metrics),
        (find("loggers", "CSVLogger"), "_get_next_version", logger_folders.note_numbering),
        (find("loggers", "TensorBoardLogger"), "_get_next_version", logger_folders.note_numbering),
    ]
    data_place.install()
    patching.wrap_all(wrappers)


def _fit(
    package: str, run: RunFolder, job: Job, original: Any, trainer: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    common.announce("Lightning")
    starts_processes = hasattr(trainer.strategy.launcher, "_start_method")
    if starts_processes or trainer.world_size not in (1, common.job_position()[1]):  # No signal would reach them.
        return original(trainer, model, *args, **kwargs)
    if not isinstance(getattr(model, "_orig_mod", model), sys.modules[package].LightningModule):
        return original(trainer, model, *args, **kwargs)  # Lightning says what is wrong.
    _running[id(trainer)] = fit = _Fit(package, run, job, trainer, model)
    try:
        result = original(trainer, model, *args, **kwargs)
    finally:
        del _running[id(trainer)]
        fit.close()
    fit.training.finish()
    return result


def _during_fit(method: Callable[["_Fit", Callable[[], Any]], Any]) -> Callable[..., Any]:
    """Return a wrapper that gives the call to a method of the running fit, if there is one."""

    def wrapper(original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        proceed = functools.partial(original, owner, *args, **kwargs)
        fit = _running.get(id(getattr(owner, "trainer", owner)))
        return method(fit, proceed) if fit else proceed()

    return wrapper


def _of_a_fetcher(method: Callable[[Batches, Any, Callable[[], Any]], Any]) -> Callable[..., Any]:
    def wrapper(original: Any, fetcher: Any) -> Any:
        proceed = functools.partial(original, fetcher)
        for fit in _running.values():
            if fit.batches.owns(fetcher):
                return method(fit.batches, fetcher, proceed)
        return proceed()

    return wrapper


def _save_checkpoint(original: Any, trainer: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    fit = _running.get(id(trainer))
    if fit:
        fit.note_save(filepath)
    original(trainer, filepath, *args, **kwargs)


def _log_metrics(original: Any, connector: Any, metrics: Any, *args: Any, **kwargs: Any) -> None:
    """One more logger would be public, but it would change where Lightning puts its files."""
    fit = _running.get(id(connector.trainer))
    if connector.trainer.is_global_zero and not (fit and fit.is_tuning):
        if fit:
            note_epochs(steps.epochs_done(connector.trainer), is_frameworks=True)
        record(connector.trainer.global_step, metrics, of_latest_fit=True)
    with interruptions.calling_loggers():
        original(connector, metrics, *args, **kwargs)


class _Fit:
    """Follows one call of `fit`. The methods that take `proceed` stand in for one of Lightning's, in this order."""

    def __init__(self, package: str, run: RunFolder, job: Job, trainer: Any, model: Any) -> None:
        self._trainer = trainer
        self._team = common.Team(0, 1)
        if trainer.world_size > 1:
            self._team = common.Team(*common.job_position())
        self.batches = Batches(trainer, self._team, objects.rules(package))
        self._objects = objects.of(package, trainer, getattr(model, "_orig_mod", model), self.batches)
        self._live = LiveState(self._objects, self._team)
        self.training = training_run.TrainingRun(self._team, run, job, self._live, "ckpt_path")
        self.training.call.traits |= traits.of(
            {
                "its model": traits.structure(model),
                "its hyperparameters": model.hparams,
                traits.SHAPES: traits.shapes(model.parameters()),
                traits.LIMITS: [getattr(trainer, name) for name in _LIMITS],
            }
        )
        self._unused_loggers = logger_folders.unused(trainer)
        self._listener: interruptions.StopListener | None = None
        self._loading: loop_state.Loading | None = None
        self._saved: dict[str, Any] | None = None  # The state that the fit is about to resume from.
        self._first_step: int | None = None  # None until the fit's own loop has begun.
        self._checked_step = -1
        self._programs_save: tuple[Path, int] | None = None  # The latest one that has no record yet, and its step.
        self._has_time_limit = steps.has_time_limit(trainer)
        self._is_staged = False
        self._is_stopping = False
        self._loops = 0

    @property
    def is_tuning(self) -> bool:
        """The finders of a learning rate or a batch size run the same loop, before the fit's own or within it."""
        return self._loops > int(self._is_staged)

    def restore_modules_and_callbacks(self, proceed: Callable[[], None]) -> None:
        """Lightning loads a checkpoint here, before it makes the optimizers and calls `on_fit_start`. So do we."""
        if self._is_staged:  # A hook of the fit has called `validate` or the like.
            proceed()
            return
        self._live.note_entry()
        proceed()
        trainer = self._trainer
        call = self.training.call
        folders = logger_folders.folders(trainer)
        call.traits |= traits.of({traits.FOLDER: folders})
        call.named = trainer.ckpt_path and str(trainer.ckpt_path)
        call.named_step = trainer._checkpoint_connector._loaded_checkpoint.get("global_step", 0)
        self.training.note_turn(folders, trainer.lightning_module.hparams)
        self.training.choose_early()
        self._load_modules_and_callbacks()

    def restore_training_state(self, proceed: Callable[[], None]) -> None:
        """The optimizers are still as the program made them, and Lightning has not yet set its signal handlers."""
        if not self._is_staged:
            optimizers = list(map(traits.optimizer, self._trainer.optimizers))
            self.training.call.traits |= traits.of({traits.OPTIMIZER: optimizers})
            self._listen()
        proceed()

    def run_stage(self, proceed: Callable[[], Any]) -> Any:
        """Lightning has set everything up, and has loaded any checkpoint that the program names."""
        trainer = self._trainer
        if self._is_staged:
            return proceed()
        self._is_staged = True
        self._listen().take_signals_back()
        self.batches.is_recording = True
        if not self.training.loaded:
            self._choose_late()
        if self._loading is None:
            return proceed()
        self._saved = self._loading.saved
        self._restore_objects(only=list(objects.settings(trainer)))
        self._loading.training_state()
        self._restore_objects(only=[MODEL] if self._saved["batches"]["made_in"] == 0 else None)
        trainer.fit_loop._combined_loader = None  # The program's loaders may depend on what has just been restored.
        self.batches.set_up(self._saved["batches"])
        with (
            patching.patched(trainer, "num_sanity_val_steps", 0),
            patching.patched(trainer.fit_loop, "_last_train_dl_reload_epoch", trainer.current_epoch),
        ):
            return proceed()

    def setup_data(self, proceed: Callable[[], None]) -> None:
        self.batches.note_making()
        proceed()

    def run_loop(self, proceed: Callable[[], None]) -> None:
        self._loops += 1
        try:
            with patching.patched(self.batches, "is_recording", not self.is_tuning):
                proceed()
        finally:
            self._loops -= 1

    def start_epoch(self, proceed: Callable[[], None]) -> None:
        if self._first_step is None and not self.is_tuning:
            self._begin()
        if not self._saved:
            self._between_steps(is_in_epoch=False)
        elif self._saved["is_in_epoch"]:
            self._trainer.fit_loop._restart_stage = "restarted_mid_epoch"  # The epoch's first hooks have run.
        else:
            self._resume(self._saved)
        proceed()

    def reset_epoch(self, proceed: Callable[[], None]) -> None:
        if not self._saved:
            proceed()

    def run_batch(self, proceed: Callable[[], None]) -> None:
        if self._saved:
            self._resume(self._saved)
        elif self._trainer.global_step != self._checked_step:  # Otherwise gradients are being accumulated.
            self._between_steps(is_in_epoch=True)
        elif self._checked_step == self._first_step:
            self.batches.place.note_first_batch()
        if self._trainer.global_step == self._first_step:
            self._count_steps()
        proceed()
        self._count_steps()

    def note_save(self, filepath: Any) -> None:
        if self._first_step is None or self.is_tuning or "://" in str(filepath) or self._is_stopping:
            return
        self._programs_save = Path(os.path.abspath(filepath)), self._trainer.global_step
        self.training.note_save(*self._programs_save)

    def close(self) -> None:
        end_fit()
        if self._listener:
            self._listener.close()

    def _count_steps(self) -> None:
        if not self.is_tuning:
            note_epochs(steps.epochs_done(self._trainer), is_frameworks=True)
            ends_job = not (self.training.call.is_in_loop or self._has_time_limit)
            step_counts.note(step_counts.Counter.TRAINER, *steps.step_and_total(self._trainer), ends_job)

    def _listen(self) -> interruptions.StopListener:
        self._listener = self._listener or interruptions.StopListener(self._team)
        return self._listener

    def _choose_late(self) -> None:
        """Within a loop, or with other code, only the optimizers and the data show that it is the same fit."""
        trainer = self._trainer
        has_peeked = False

        def peek_at_data() -> tuple[traits.Traits, data_place.DataPlace]:
            nonlocal has_peeked
            has_peeked = trainer.fit_loop._combined_loader is None
            self.batches.set_up()
            return traits.of({traits.DATA: self.batches.sizes()}), self.batches.place

        self.training.choose(peek_at_data)
        self._load_modules_and_callbacks()
        if self._loading is None and has_peeked:
            self.batches.start_afresh()
        if self._loading:
            for callback in trainer.callbacks:
                if common.inherits(callback, {"BaseFinetuning"}):
                    # The callback rebuilds the optimizer's groups in this hook.
                    callback.on_fit_start(trainer, trainer.lightning_module)

    def _load_modules_and_callbacks(self) -> None:
        loaded = self.training.loaded
        trainer = self._trainer
        if loaded is None:
            return
        saved = loop_state.loads(trainer, loaded.content["framework"])
        logger_folders.restore(trainer, saved["loggers"], self._unused_loggers)
        is_checked = loaded.point.has_rank_files and not self._objects.is_sharded_otherwise
        self._loading = loop_state.Loading(trainer, loaded.point.path, saved, is_checked)
        self._loading.modules_and_callbacks()

    def _begin(self) -> None:
        trainer = self._trainer
        self._first_step = trainer.global_step
        if traits.DATA not in self.training.call.traits:
            self.training.call.traits |= traits.of({traits.DATA: self.batches.sizes()})
        folders = [str(getattr(saver, "dirpath", "")) for saver in trainer.checkpoint_callbacks]
        self.training.begin(trainer.global_step, self.batches.place, folders, overwrites=False)
        self._live.note_first_step()

    def _restore_objects(self, only: list[str] | None = None) -> None:
        if self.training.loaded:
            self._live.restore(self.training.loaded, self.training.is_same_code, only)

    def _resume(self, saved: dict[str, Any]) -> None:
        loaded = self.training.loaded
        is_same_code = self.training.is_same_code
        assert loaded
        self._saved = self._loading = None
        self._checked_step = self._trainer.global_step
        data = loaded.content.get("data")
        differing = self.batches.resume(
            saved["batches"], data, saved["is_in_epoch"], is_same_code, self._restore_objects
        )
        differing += loop_state.restore(self._trainer, saved["trainer"])
        differing += self._live.resume(loaded, is_same_code)
        self.training.check(differing)

    def _between_steps(self, is_in_epoch: bool) -> None:
        trainer = self._trainer
        self._checked_step = step = trainer.global_step
        programs_save = self._programs_save
        self._programs_save = None
        if self._listen().should_stop():
            self._save_and_exit(is_in_epoch)
        if programs_save and programs_save[1] == step and not self._objects.is_sharded_otherwise:
            capture = functools.partial(self._capture, programs_save[0], is_in_epoch)
            self.training.record_periodic(step, programs_save[0], capture)

    def _save_and_exit(self, is_in_epoch: bool) -> None:
        trainer = self._trainer
        step = trainer.global_step
        if self.is_tuning or step == self._first_step:
            interruptions.exit_program(None)
        name = self._team.from_first(points.free_name(points.INTERRUPTED))
        checkpoint = group.job_dir() / f"{name}.ckpt"
        random = randomness.get_state()
        with patching.patched(self, "_is_stopping", True):
            trainer.save_checkpoint(checkpoint, weights_only=False)
        trainer.strategy.checkpoint_io.teardown()  # An asynchronous one ends its writing here.
        randomness.set_state(random)
        self.training.record_interruption(
            name, step, checkpoint, self._capture(checkpoint, is_in_epoch), is_programs=False
        )
        interruptions.exit_program(step)

    def _capture(self, checkpoint: Path, is_in_epoch: bool) -> dict[str, Any]:
        trainer = self._trainer
        saved = {
            "is_in_epoch": is_in_epoch,
            "batches": self.batches.state(is_in_epoch),
            "trainer": loop_state.capture(trainer),
            "loggers": logger_folders.capture(trainer),
        }
        live = self._live.save(checkpoint)
        return {"framework": loop_state.dumps(trainer, saved), "data": self.batches.place.record, "live": live}
