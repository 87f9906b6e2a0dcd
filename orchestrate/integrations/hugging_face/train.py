"""The Hugging Face Trainer saves a whole checkpoint at an interruption, and the same call resumes in the next attempt.

A training stops before it takes the batches of a step, or before an epoch, when all that was due after the last step
is done. The Trainer loads the checkpoint. The place in the data and the random generators are ours to restore, since
it works those out from the step alone.
"""

import contextlib
import functools
import inspect
import os
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed

from orchestrate.integrations import common
from orchestrate.integrations.hugging_face import checkpoints, objects
from orchestrate.integrations.hugging_face.batches import Batches
from orchestrate.integrations.hugging_face.loop_state import Progress
from orchestrate.integrations.resume import data_place, interruptions, points, training_run, traits
from orchestrate.integrations.resume.live_state import MODEL, LiveState
from orchestrate.job import step_counts
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job
from orchestrate.training import metrics
from orchestrate.util import patching, randomness

# The other arguments say where and how often to report, or differ between ranks and between attempts.
_SETTINGS = re.compile(
    r"learning_rate|weight_decay|adam_.*|optim.*|lr_scheduler_.*|warmup_.*|max_grad_norm|max_steps|num_train_epochs"
    r"|per_device_train_batch_size|gradient_accumulation_steps|label_smoothing_factor|neftune_noise_alpha|(data_)?seed"
)
_USED = ["_save_checkpoint", "_get_output_dir", "_load_from_checkpoint", "_load_optimizer_and_scheduler"]
_USED += ["_load_callback_state", "_load_rng_state", "_issue_warnings_after_load", "_maybe_log_save_evaluate"]
_USED += ["get_batch_samples", "set_initial_training_values"]
_running: list["_TrainCall"] = []


def install(run: RunFolder, job: Job) -> None:
    module = sys.modules["transformers.trainer"]
    for name in _USED:
        getattr(module.Trainer, name)
    handler = module.CallbackHandler
    data_place.install()
    patching.wrap_all(
        [
            (module.Trainer, "train", functools.partial(_train, run, job)),
            (handler, "on_train_begin", _at_event(_TrainCall.begin)),
            (handler, "on_epoch_begin", _at_event(_TrainCall.begin_epoch)),
            (handler, "on_step_begin", _at_event(_TrainCall.begin_step)),
            (handler, "on_step_end", _at_event(_TrainCall.count_steps)),
            (handler, "on_log", _on_log),
        ]
    )
    checkpoints.set_aside_partial()


def _at_event(method: Callable[["_TrainCall", Callable[[], Any]], Any]) -> Callable[..., Any]:
    """Return a wrapper that gives the event to a method of the running call, around all of the callbacks."""

    def wrapper(original: Any, handler: Any, *args: Any, **kwargs: Any) -> Any:
        proceed = functools.partial(original, handler, *args, **kwargs)
        for call in _running:
            if call.trainer.callback_handler is handler:
                return method(call, proceed)
        return proceed()

    return wrapper


def _on_log(original: Any, handler: Any, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> Any:
    if state.is_world_process_zero:
        metrics.record(state.global_step, logs, of_latest_fit=True)
    with interruptions.calling_loggers():
        return original(handler, args, state, control, logs, **kwargs)
    return control  # A logger has failed at an interruption.


def _train(run: RunFolder, job: Job, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    common.announce("The Trainer")
    if trainer.args.world_size > 1 and not torch.distributed.is_initialized():  # The ranks meet in another way.
        return original(trainer, *args, **kwargs)
    bound = inspect.signature(original).bind(trainer, *args, **kwargs)
    call = _TrainCall(run, job, trainer, bound.arguments.get("trial"))
    with contextlib.ExitStack() as stack:
        checkpoint = call.choose(bound.arguments.get("resume_from_checkpoint"))
        if checkpoint:
            bound.arguments["resume_from_checkpoint"] = checkpoint
        call.attach(stack)
        result = original(*bound.args, **bound.kwargs)
    call.training.finish()
    return result


class _TrainCall:
    """Follows one call of `train`."""

    def __init__(self, run: RunFolder, job: Job, trainer: Any, trial: Any) -> None:
        self.trainer = trainer
        self._trial = trial
        self._team = common.Team(trainer.args.process_index, trainer.args.world_size)
        self._batches = Batches(trainer, self._team, objects.rules())
        self._objects = objects.of(trainer, self._batches)
        self._live = LiveState(self._objects, self._team)
        self._live.note_entry()
        self.training = training_run.TrainingRun(self._team, run, job, self._live, "resume_from_checkpoint")
        self.training.find_needed = functools.partial(checkpoints.state_of_best, trainer)
        self._progress = Progress(trainer)
        self._listener: interruptions.StopListener | None = None
        self._first_step: int | None = None
        self._checked_step = -1
        self._programs_save: tuple[Path, int] | None = None  # The latest one, and its step.
        self._is_recorded = True  # A record follows that save, or none is to.
        self._until_resumed = contextlib.ExitStack()
        self._describe()

    def _describe(self) -> None:
        trainer = self.trainer
        args = self.trainer.args
        # A recipe such as TRL's adds its own hyperparameters to the arguments, in a subclass.
        standard = sys.modules["transformers.training_args"].TrainingArguments.__dataclass_fields__
        added = {name for name in getattr(args, "__dataclass_fields__", ()) if name not in standard}
        settings = {name: value for name, value in traits.settings(args).items() if name in added}
        settings |= {name: getattr(args, name) for name in standard if _SETTINGS.fullmatch(name)}
        self.training.call.traits |= traits.of(
            {
                "its model": [traits.structure(trainer.model), getattr(trainer.model, "name_or_path", None)],
                traits.SHAPES: traits.shapes(trainer.model.parameters()),
                traits.LIMITS: [args.max_steps, args.num_train_epochs, args.gradient_accumulation_steps],
                "its training arguments": settings,
                traits.OPTIMIZER: trainer.optimizer and traits.optimizer(trainer.optimizer),
                "its trial": getattr(self._trial, "number", self._trial),
                traits.FOLDER: os.path.abspath(args.output_dir),
                traits.DATA: traits.length(trainer.train_dataset),
            }
        )
        self.training.note_turn([os.path.abspath(args.output_dir)], settings)

    def choose(self, named: Any) -> str | None:
        """Return the checkpoint that takes the place of the one which the program has `named`."""
        if named is True:
            named = checkpoints.last(self.trainer.args.output_dir)
        if named:
            self.training.call.named = str(named)
            self.training.call.named_step = checkpoints.step_of(Path(named))
        early = Batches(self.trainer, self._team, objects.rules(), self.trainer.get_train_dataloader)
        self.training.choose(lambda: ({}, early.place))
        if self.training.loaded:
            return str(self.training.loaded.point.path)
        return None

    def attach(self, stack: contextlib.ExitStack) -> None:
        trainer = self.trainer
        _running.append(self)
        stack.callback(_running.remove, self)
        stack.callback(self._close)
        stack.enter_context(common.shadowed(trainer, "get_batch_samples", self._get_batch_samples))
        stack.enter_context(common.shadowed(trainer, "_save_checkpoint", self._save_checkpoint))
        self._progress.attach(stack)
        stack.enter_context(self._until_resumed)
        loaded = self.training.loaded
        if loaded:
            self._progress.prepare(pickle.loads(loaded.content["framework"]), self._until_resumed, stack)
        if loaded and loaded.point.has_rank_files and not self._objects.is_sharded_otherwise:
            checkpoints.tolerate_failed_loads(trainer, self._until_resumed)
        elif self.training.is_restarted:
            checkpoints.convert_renamed_weights(trainer, stack)

    def begin(self, proceed: Callable[[], Any]) -> Any:
        trainer = self.trainer
        loaded = self.training.loaded
        self._batches.loader = trainer.callback_handler.train_dataloader
        if loaded:
            self._progress.restore()
            self._restore_objects(only=[MODEL])
        self._first_step = trainer.state.global_step
        self._checked_step = -1
        folder = os.path.abspath(trainer._get_output_dir(self._trial))
        self.training.begin(trainer.state.global_step, self._batches.place, [folder], overwrites=True)
        if self._first_step == 0 and self._team.rank == 0:
            checkpoints.warn_of_unrecorded()
        if not (
            self._listener or getattr(trainer.args, "enable_jit_checkpoint", False)
        ):  # With that, it answers itself.
            self._listener = interruptions.StopListener(self._team)
        control = self.count_steps(proceed)
        self._live.note_first_step()
        return control

    def count_steps(self, proceed: Callable[[], Any]) -> Any:
        state = self.trainer.state
        ends_job = not self.training.call.is_in_loop
        step_counts.note(step_counts.Counter.TRAINER, state.global_step, state.max_steps, ends_job)
        return proceed()

    def begin_epoch(self, proceed: Callable[[], Any]) -> Any:
        if self.training.loaded and self._progress.resumes_in_an_epoch:
            return proceed()
        if self.training.loaded:
            self._resume(is_in_epoch=False)
            self._batches.set_epoch(self._progress.epoch)  # transformers 4 has done so before the data was read again.
        else:
            self._between_steps(is_in_epoch=False)
        self._progress.begin_epoch()
        self._batches.close()
        control = proceed()
        self._batches.place.begin_epoch(self._progress.epoch)
        return control

    def _get_batch_samples(self, original: Any, iterator: Any, *args: Any, **kwargs: Any) -> Any:
        self._batches.place.pause()
        if self.training.loaded:
            self._resume(is_in_epoch=True)
        elif self._progress.is_between_steps:
            self._between_steps(is_in_epoch=True)
        samples, count = original(self._batches.recorded(iterator), *args, **kwargs)
        self._progress.note_batches(len(samples))
        return samples, count

    def begin_step(self, proceed: Callable[[], Any]) -> Any:
        """A subclass with a loop of its own may take its batches itself, and must then find its place itself too."""
        if not self._progress.sees_batches:
            self._batches.place.pause()
            if self.training.loaded:
                self._resume(is_in_epoch=True)
            elif self.trainer.state.global_step != self._checked_step:
                self._between_steps(is_in_epoch=True)
        return proceed()

    def _save_checkpoint(self, original: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        """The program saves. An interruption's checkpoint must not count towards `save_total_limit`."""
        step = self.trainer.state.global_step
        checkpoint = Path(os.path.abspath(self.trainer._get_output_dir(trial)), f"checkpoint-{step}")
        if self._first_step is None or checkpoints.is_saving_aside(checkpoint):
            original(model, trial, *args, **kwargs)
            return
        if self._programs_save is None:
            self.training.move_aside(checkpoint.parent, checkpoints.ASIDE)
        self.training.note_save(checkpoint, step)
        with checkpoints.saving(checkpoint, self._team):
            original(model, trial, *args, **kwargs)
        self._programs_save = checkpoint, step
        self._is_recorded = False

    def _close(self) -> None:
        self._batches.place.pause()
        self._batches.close()
        metrics.end_fit()
        if self._listener:
            self._listener.close()

    def _restore_objects(self, only: list[str] | None = None) -> None:
        if self.training.loaded:
            self._live.restore(self.training.loaded, self.training.is_same_code, only)

    def _resume(self, is_in_epoch: bool) -> None:
        loaded = self.training.loaded
        is_same_code = self.training.is_same_code
        assert loaded
        self._checked_step = self.trainer.state.global_step
        self._progress.restore()
        differing: list[str] = []
        if self._progress.restores_the_place:
            self._batches.saved_ahead = loaded.content["ahead"]
            self._batches.start_validators(loaded.content["validators"])
            differing = self._batches.place.resume(
                loaded.content["data"], is_in_epoch, is_same_code, self._restore_objects
            )
        differing += self._live.resume(loaded, is_same_code)
        self.training.check(differing)

    def _between_steps(self, is_in_epoch: bool) -> None:
        self._until_resumed.close()
        self._checked_step = step = self.trainer.state.global_step
        checkpoint = self._programs_save[0] if self._programs_save and self._programs_save[1] == step else None
        if self._listener and self._listener.should_stop():
            self._save_and_exit(is_in_epoch, is_programs=checkpoint is not None)
        if checkpoint and not self._is_recorded and not self._objects.is_sharded_otherwise:
            self._is_recorded = True
            self._team.gather(None)  # Each rank has written its part.
            if self._team.from_first(self._team.rank == 0 and checkpoints.step_of(checkpoint) == step):
                progress = self._progress.capture(is_in_epoch)
                self.training.record_periodic(
                    step, checkpoint, lambda: self._capture(checkpoint, progress, is_in_epoch)
                )

    def _save_and_exit(self, is_in_epoch: bool, is_programs: bool) -> None:
        step = self.trainer.state.global_step
        if step == self._first_step:
            interruptions.exit_program(None)
        name = self._team.from_first(points.free_name(points.INTERRUPTED))
        progress = self._progress.capture(is_in_epoch)
        random = randomness.get_state()
        checkpoint = checkpoints.save(self.trainer, self._trial, self._team, is_programs)
        randomness.set_state(random)
        self.training.record_interruption(
            name, step, checkpoint, self._capture(checkpoint, progress, is_in_epoch), is_programs
        )
        interruptions.exit_program(step)

    def _capture(self, checkpoint: Path, progress: bytes, is_in_epoch: bool) -> dict[str, Any]:
        return {
            "framework": progress,
            "data": self._batches.place.record,
            "ahead": self._batches.ahead() if is_in_epoch else [],
            "validators": self._batches.started_validators(),
            "live": self._live.save(checkpoint),
        }
