"""Says where the state of the Trainer's `train` is: in the model, the optimizer, the callbacks and a subclass."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Container
from typing import Any

from orchestrate.integrations import common
from orchestrate.integrations.hugging_face.batches import Batches
from orchestrate.integrations.resume.live_state import MODEL, Objects, gradients_of, settings_of
from orchestrate.integrations.resume.loaders import roots_of
from orchestrate.training.objects.walk import Root, Rules

_THE_TRAINERS = {"TrainingArguments", "TrainerState", "TrainerControl", "CallbackHandler", "PreTrainedTokenizerBase"}
_THE_TRAINERS |= {"ProcessorMixin", "Accelerator", "AcceleratedOptimizer"}
_THE_TRAINERS |= {"DataLoaderAdapter"}
_SET_FOR_A_RESUME = {"eval_on_start", "ignore_data_skip"}
_OF_A_SERVER = {"_last_loaded_step"}  # TRL notes which weights its vLLM has, and that starts anew.


def rules() -> Rules:
    def hidden(value: Any) -> Container[str]:
        if isinstance(value, sys.modules["transformers.trainer"].Trainer):
            return _set_by_the_trainer()
        return ()

    return Rules(lambda value: common.inherits(value, _THE_TRAINERS, ("transformers.", "accelerate.")), hidden)


def of(trainer: Any, batches: Batches) -> Objects:
    def callbacks() -> dict[str, Any]:
        return common.numbered("callback", filter(_has_training_state, trainer.callback_handler.callbacks))

    def roots() -> dict[str, Root]:
        found = {MODEL: trainer.model, "optimizer": _unwrapped(trainer.optimizer, "optimizer")}
        found |= {"scheduler": _unwrapped(trainer.lr_scheduler, "scheduler"), "scaler": trainer.accelerator.scaler}
        found |= callbacks() | {"trainer": trainer}
        found |= {"compute_metrics": trainer.compute_metrics, "compute_loss_func": trainer.compute_loss_func}
        made = {name: Root(value) for name, value in found.items() if value is not None}
        made |= settings_of(trainer.args, trainer.args.__dataclass_fields__.keys() - _SET_FOR_A_RESUME)
        made |= gradients_of(trainer.model)  # transformers 4 carries them over from the end of a stream.
        return made | roots_of("data", batches.loaders())

    def state_dicts() -> dict[str, Callable[[], Any]]:
        return {name: callback.state for name, callback in callbacks().items() if is_exportable(callback)}

    is_fsdp1 = trainer.is_fsdp_enabled and getattr(trainer.accelerator.state.fsdp_plugin, "fsdp_version", 1) == 1
    return Objects(roots, rules(), state_dicts, lambda: trainer.model_wrapped, is_fsdp1 or trainer.is_deepspeed_enabled)


def is_exportable(callback: Any) -> bool:
    return isinstance(callback, sys.modules["transformers.trainer_callback"].ExportableState)


def _has_training_state(callback: Any) -> bool:
    """The library's other callbacks show the training or report it."""
    return is_exportable(callback) or not type(callback).__module__.startswith(("transformers.", "orchestrate."))


def _unwrapped(value: Any, attribute: str) -> Any:
    if type(value).__module__.startswith("accelerate."):
        return getattr(value, attribute, value)
    return value


@functools.cache
def _set_by_the_trainer() -> set[str]:
    """Return the base class's attributes. The others are a subclass's, such as TRL's reference model and counters."""
    source = inspect.getsource(sys.modules["transformers.trainer"])
    return set(re.findall(r"\bself\.(\w+)", source)) | _OF_A_SERVER
