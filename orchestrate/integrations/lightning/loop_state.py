"""Saves and restores what Lightning's own loops and logs hold, and loads an interrupted fit's checkpoint."""

import contextlib
import copy
import inspect
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from orchestrate.integrations import common
from orchestrate.util import patching

_STOCK = ("lightning.", "pytorch_lightning.", "lightning_fabric.")
_OF_THE_TRAINER = ("should_stop", "accumulate_grad_batches")
_OF_THE_LOG = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter", "_current_fx")
# A loop that knows of a restart skips work, to make up for where Lightning saves. It must not know of this one.
_OF_A_LOOP = ("_restarting", "_restart_stage", "_loaded_from_state_dict", "_resuming_from_checkpoint")
_OF_THE_EPOCHS = ("max_batches", "_skip_backward")  # Stochastic weight averaging changes these in its last epoch.
_OF_A_SAVER = ("_last_global_step_saved", "_defer_save_until_validation", "current_score")


def capture(trainer: Any) -> dict[str, Any]:
    module = trainer.lightning_module
    return {
        "attributes": [
            {name: getattr(owner, name) for name in names if hasattr(owner, name)} for owner, names in _owners(trainer)
        ],
        "loops": copy.deepcopy(trainer.fit_loop.state_dict()),
        "sums": _sums(trainer),
        "modes": {name: layer.training for name, layer in module.named_modules()},
        "learning": {name: parameter.requires_grad for name, parameter in module.named_parameters()},
    }


class Loading:
    """Loads a checkpoint in Lightning's two steps, with its own code.

    That code fails on a fit whose shape has changed: a pruned layer, a new group of parameters, a stock callback that
    cannot load its own state. Where the fit `is_checked` afterwards, whatever is missing is put back or named then.
    """

    def __init__(self, trainer: Any, path: Path, saved: dict[str, Any], is_checked: bool) -> None:
        self.saved = saved
        self._trainer = trainer
        self._path = path
        self._tolerated = (RuntimeError, ValueError, KeyError, AttributeError) if is_checked else ()
        self._checkpoint: dict[str, Any] = {}

    def modules_and_callbacks(self) -> None:
        trainer = self._trainer
        connector = self._trainer._checkpoint_connector
        options = {}
        if "weights_only" in inspect.signature(connector.resume_start).parameters:
            options["weights_only"] = False  # The file is the job's own, and may hold its config.
        with self._as_ours():
            connector.resume_start(str(self._path), **options)
            self._checkpoint = connector._loaded_checkpoint
            with contextlib.ExitStack() as stack:
                stack.enter_context(common.shadowed(trainer.strategy, "load_model_state_dict", self._tolerant))
                for callback in trainer.callbacks:
                    if getattr(callback.load_state_dict, "__module__", "").startswith(_STOCK):
                        stack.enter_context(common.shadowed(callback, "load_state_dict", self._tolerant))
                connector.restore_model()
                connector.restore_datamodule()
                connector.restore_callbacks()

    def training_state(self) -> None:
        """The program may have saved the checkpoint within a step, while our loops are of the place between two."""
        connector = self._trainer._checkpoint_connector
        loops = self.saved["trainer"].get("loops")
        if loops:
            self._checkpoint.setdefault("loops", {})["fit_loop"] = loops
        with self._as_ours():
            connector._loaded_checkpoint = self._checkpoint
            connector.restore_precision_plugin_state()
            connector.restore_loops()
            self._tolerant(connector.restore_optimizers_and_schedulers)
        self._checkpoint = {}
        self._trainer.fit_loop._combined_loader_states_to_load = []

    def _tolerant(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        with contextlib.suppress(*self._tolerated):
            load(*args, **kwargs)

    @contextlib.contextmanager
    def _as_ours(self) -> Iterator[None]:
        """`trainer.ckpt_path` stays the program's. DeepSpeed has saved shards, whatever the program's own file is."""
        strategy = self._trainer.strategy
        connector = self._trainer._checkpoint_connector
        programs_path = connector._ckpt_path
        with contextlib.ExitStack() as stack:
            if getattr(strategy, "load_full_weights", False):
                stack.enter_context(patching.patched(strategy, "load_full_weights", False))
            yield
        connector._ckpt_path = programs_path
        connector._loaded_checkpoint = {}


def restore(trainer: Any, state: dict[str, Any]) -> list[str]:
    """Call it at the very place where the fit was interrupted. Return what could not be saved."""
    module = trainer.lightning_module
    for (owner, _), attributes in zip(_owners(trainer), state["attributes"], strict=False):
        for name, value in attributes.items():
            setattr(owner, name, value)
    for name, layer in module.named_modules():
        layer.training = state["modes"].get(name, layer.training)
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(state["learning"].get(name, parameter.requires_grad))
    if state["sums"] is None:
        return ["what self.log has added up in this epoch"]
    _restore_sums(trainer, state["sums"])
    return []


def _owners(trainer: Any) -> list[tuple[Any, tuple[str, ...]]]:
    savers = [(callback, _OF_A_SAVER) for callback in trainer.checkpoint_callbacks]
    epochs = trainer.fit_loop
    loops = [
        (epochs, _OF_A_LOOP + _OF_THE_EPOCHS),
        (epochs.epoch_loop, _OF_A_LOOP),
        (epochs.epoch_loop.val_loop, _OF_A_LOOP),
    ]
    return [(trainer, _OF_THE_TRAINER), (trainer._logger_connector, _OF_THE_LOG), *loops, *savers]


def _torchmetrics(trainer: Any) -> dict[str, Any]:
    base = sys.modules["torchmetrics"].Metric
    return {name: layer for name, layer in trainer.lightning_module.named_modules() if isinstance(layer, base)}


def _sums(trainer: Any) -> bytes | None:
    """Return what `self.log` and the module's torchmetrics have added up in this epoch, if that can be pickled."""
    states = {}
    for name, metric in _torchmetrics(trainer).items():
        states[name] = {key: getattr(metric, key) for key in (*metric._defaults, "_update_count")}
    try:
        return dumps(trainer, (dict(trainer.fit_loop.epoch_loop._results), states))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        return None


def _restore_sums(trainer: Any, sums: bytes) -> None:
    results, states = loads(trainer, sums)
    trainer.fit_loop.epoch_loop._results.update(results)
    for name, metric in _torchmetrics(trainer).items():
        for key, value in states.get(name, {}).items():
            setattr(metric, key, value)


def _live_objects(trainer: Any) -> dict[str, Any]:
    """A pickle refers to these by name, as the next attempt has its own."""
    return {".strategy": trainer.strategy, **_torchmetrics(trainer)}


def dumps(trainer: Any, value: Any) -> bytes:
    names = {id(each): name for name, each in _live_objects(trainer).items()}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, each: Any) -> str | None:
            return names.get(id(each))

    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()


def loads(trainer: Any, data: bytes) -> Any:
    live = _live_objects(trainer)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return live[name]

    return Unpickler(io.BytesIO(data)).load()
