"""What the Trainer's own loop holds: the epoch, the running loss and `trainer.state`.

The Trainer takes the epoch from the step, which is wrong for a stream and after an epoch that a callback has cut short.
So for a moment it is shown the step that leads to the right epoch and batch.
"""

import contextlib
import pickle
import sys
import time
from typing import Any

from orchestrate.integrations import common
from orchestrate.runs import upgrade
from orchestrate.training.objects import nodes
from orchestrate.util import patching

_SUMS = ["_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "_initial_num_input_tokens_seen"]
_SUMS += ["current_flos"]


class Progress:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._saved: dict[str, Any] = {}
        self._steps_per_epoch = 1
        self._next_epoch: int | None = None
        self.epoch = 0
        self._epochs_first_step = 0
        self._step_of_batches: int | None = None  # The latest batches were taken at this step.
        self._loss: Any = None  # The sum since the last log.
        self._earlier_s = 0.0
        self._began = time.time()

    @property
    def restores_the_place(self) -> bool:
        return self._saved.get("place") is not None

    @property
    def resumes_in_an_epoch(self) -> bool:
        if self.restores_the_place:
            return bool(self._saved["place"][1])
        return bool(self._trainer.state.global_step % self._steps_per_epoch)

    @property
    def sees_batches(self) -> bool:
        return self._step_of_batches is not None

    @property
    def is_between_steps(self) -> bool:
        """transformers 4 may ask for batches past an epoch's end, or carry gradients over from the end of a stream."""
        step: int = self._trainer.state.global_step
        return step != self._step_of_batches and 0 < step - self._epochs_first_step < self._steps_per_epoch

    def attach(self, stack: contextlib.ExitStack) -> None:
        trainer = self._trainer
        module = sys.modules["transformers.trainer"]
        stack.enter_context(common.shadowed(trainer, "set_initial_training_values", self._note_sizes))
        stack.enter_context(common.shadowed(trainer, "_maybe_log_save_evaluate", self._note_loss))
        measure = module.speed_metrics

        def speed_metrics(split: str, start_time: float, *args: Any, **kwargs: Any) -> Any:
            return measure(split, start_time - (self._earlier_s if split == "train" else 0), *args, **kwargs)

        stack.enter_context(patching.patched(module, "speed_metrics", speed_metrics))

    def begin_epoch(self) -> None:
        step = self._trainer.state.global_step
        if self._next_epoch is None:  # The program may have named a checkpoint, whose place the Trainer works out.
            self.epoch = step // self._steps_per_epoch
            step -= step % self._steps_per_epoch
        else:
            self.epoch = self._next_epoch
        self._next_epoch = self.epoch + 1
        self._epochs_first_step = step

    def note_batches(self, count: int) -> None:
        if count or self._step_of_batches is None:
            self._step_of_batches = self._trainer.state.global_step

    def capture(self, is_in_epoch: bool) -> bytes:
        trainer = self._trainer
        sums = {name: getattr(trainer, name) for name in _SUMS if hasattr(trainer, name)}
        if self._loss is not None:
            sums["_tr_loss"] = self._loss.cpu()
        state = dict(vars(trainer.state))
        if state["best_model_checkpoint"]:
            state["best_model_checkpoint"] = nodes.portable(state["best_model_checkpoint"])
        place = (self.epoch + 1, 0)
        if is_in_epoch:
            place = (self.epoch, trainer.state.global_step - self._epochs_first_step)
        seconds = self._earlier_s + time.time() - self._began
        return pickle.dumps(
            {"sums": sums, "state": state, "place": place if self.sees_batches else None, "seconds": seconds}
        )

    def prepare(
        self, saved: dict[str, Any], until_resumed: contextlib.ExitStack, until_end: contextlib.ExitStack
    ) -> None:
        """Call it before the Trainer loads the checkpoint."""
        trainer = self._trainer
        module = sys.modules["transformers.trainer"]
        self._saved = saved
        self._earlier_s = saved.get("seconds", 0)
        until_resumed.enter_context(patching.patched(trainer.args, "eval_on_start", False))
        until_resumed.enter_context(patching.patched(trainer.args, "ignore_data_skip", False))
        until_resumed.enter_context(common.shadowed(trainer, "_load_callback_state", self._show_the_place))
        self._loss = saved["sums"].get("_tr_loss")
        until_end.enter_context(common.shadowed(trainer, "training_step", self._add_saved_loss))
        if not self.restores_the_place:
            return
        until_resumed.enter_context(common.shadowed(trainer, "_load_rng_state", lambda *_: None))
        if hasattr(trainer, "get_resumed_dataloader"):
            until_resumed.enter_context(common.shadowed(trainer, "get_resumed_dataloader", lambda *_: []))
        else:
            until_resumed.enter_context(patching.patched(module, "skip_first_batches", lambda *_: []))

    def restore(self) -> None:
        trainer = self._trainer
        saved = self._saved
        vars(trainer).update({name: value for name, value in saved["sums"].items() if name != "_tr_loss"})
        state = pickle.loads(pickle.dumps(saved.get("state", {})))
        if state.get("best_model_checkpoint"):
            state["best_model_checkpoint"] = nodes.in_this_job(state["best_model_checkpoint"])
        vars(trainer.state).update(state)
        if self.restores_the_place:
            epoch, steps = saved["place"]
        else:
            epoch, steps = divmod(trainer.state.global_step, self._steps_per_epoch)
        self.epoch = epoch
        self._next_epoch = epoch + bool(steps)
        self._epochs_first_step = trainer.state.global_step - steps
        if "state" not in saved:
            upgrade.restore_trainer_state(trainer, saved)

    def _note_sizes(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        sizes = original(*args, **kwargs)
        self._steps_per_epoch = sizes[1]
        self._next_epoch = None
        return sizes

    def _note_loss(self, original: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if "_tr_loss" in self._saved.get("sums", {}):  # The resumed epoch had no step left.
            loss += self._saved["sums"].pop("_tr_loss").to(loss.device)
        self._loss = loss
        return original(loss, *args, **kwargs)

    def _show_the_place(self, _: Any) -> None:
        """The Trainer's own way to restore callbacks makes new ones, which the program's variables would not name."""
        if self.restores_the_place:
            epoch, steps = self._saved["place"]
            self._trainer.state.global_step = epoch * self._steps_per_epoch + steps

    def _add_saved_loss(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """transformers 4 keeps the sum in a local variable, so it comes back with the first step's loss."""
        loss = original(*args, **kwargs)
        saved = self._saved["sums"].pop("_tr_loss", None)
        if saved is None:
            return loss
        return saved.to(loss.device) + loss.to(saved.dtype)
