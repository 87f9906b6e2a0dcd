"""Writes the Trainer's checkpoint at an interruption, and mends how the Trainer loads one."""

import contextlib
import copy
import inspect
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrate.integrations import common
from orchestrate.runs import files, upgrade
from orchestrate.training import group, lookups
from orchestrate.util import caveats, patching, randomness

ASIDE = "stopped-"  # The Trainer neither counts nor finds a folder whose name begins so.
_STATE = "trainer_state.json"  # The Trainer writes this file last.
_SAVING = "saving-at-stop.txt"


def last(output_dir: str) -> str | None:
    if not lookups.exists(Path(output_dir)):
        return None
    return sys.modules["transformers.trainer_utils"].get_last_checkpoint(output_dir)  # type: ignore[no-any-return]


def step_of(checkpoint: Path) -> int:
    try:
        return int(json.loads(files.read_bytes(checkpoint / _STATE))["global_step"])
    except (OSError, ValueError, KeyError):  # If the Trainer is given this one, it says what is wrong.
        return 0


def state_of_best(trainer: Any) -> list[Path]:
    """Return a file that shows if the best checkpoint is still this training's, which it will load at its end."""
    best = trainer.state.best_model_checkpoint
    if best and trainer.args.load_best_model_at_end:
        return [Path(best, _STATE).absolute()]
    return []


def save(trainer: Any, trial: Any, team: common.Team, is_programs: bool) -> Path:
    """Save everything, and return where. With `is_programs`, the program has just saved this step in its own way.

    The checkpoint is written aside and then moved, so that a kill leaves no part of it, and `save_total_limit` deletes
    nothing.
    """
    state = trainer.state
    name = f"checkpoint-{trainer.state.global_step}"
    output_dir = Path(os.path.abspath(trainer._get_output_dir(trial)))
    aside = output_dir / f"{ASIDE}{os.urandom(4).hex()}"
    if team.rank == 0:  # Ranks that make it together would each look it up first, and NFS remembers that.
        (aside / name).mkdir(parents=True)
    aside, is_taken = team.from_first((aside, team.rank == 0 and files.is_listed(output_dir / name)))
    if getattr(state, "best_global_step", None) == state.global_step:
        state.best_global_step = None  # The best checkpoint is one that the program has saved, as if uninterrupted.
    with saving(aside / name, team):
        _write(trainer, trial, team, aside / name)
        if is_taken and not is_programs:  # Another `train` call has a checkpoint of that name.
            return aside / name
        if team.rank == 0:
            if is_taken:
                _merge(aside / name, output_dir / name)
            else:
                (aside / name).rename(output_dir / name)
            shutil.rmtree(aside, ignore_errors=True)
    return output_dir / name


def _write(trainer: Any, trial: Any, team: common.Team, checkpoint: Path) -> None:
    with (
        common.shadowed(trainer, "_get_output_dir", lambda *_, **__: str(checkpoint.parent)),
        _under_live_names(trainer),
        patching.patched(trainer.args, "save_only_model", False),
        patching.patched(trainer.args, "push_to_hub", False),
    ):
        trainer._save_checkpoint(trainer.model_wrapped, trial)
    if team.rank == 0 and not files.is_listed(checkpoint / _STATE):  # A subclass may save only its adapter.
        trainer.state.save_to_json(str(checkpoint / _STATE))
    team.gather(None)  # Each rank has written its part.


def _merge(whole: Path, programs: Path) -> None:
    """Add what the program's checkpoint lacks, as under `save_only_model`."""
    for name in set(files.listing(whole)) - set(files.listing(programs)) | {_STATE}:
        (whole / name).replace(programs / name)


def is_saving_aside(checkpoint: Path) -> bool:
    return bool(re.fullmatch(f"{ASIDE}[0-9a-f]{{8}}", checkpoint.parent.name))


@contextlib.contextmanager
def _under_live_names(trainer: Any) -> Iterator[None]:
    """`save_pretrained` would rename and split tensors to the Hub's layout, which the Trainer cannot load."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    save = getattr(model, "save_pretrained", None)
    with contextlib.ExitStack() as stack:
        if save and "save_original_format" in inspect.signature(save).parameters:

            def save_pretrained(original: Any, *args: Any, **kwargs: Any) -> Any:
                return original(*args, **kwargs | {"save_original_format": False})

            stack.enter_context(common.shadowed(model, "save_pretrained", save_pretrained))
        yield


def tolerate_failed_loads(trainer: Any, stack: contextlib.ExitStack) -> None:
    """The Trainer cannot load all that it saves. Whatever is then missing is put back, or named, by the check."""

    def tolerant(original: Any, *args: Any, **kwargs: Any) -> None:
        with contextlib.suppress(RuntimeError, ValueError, KeyError):
            original(*args, **kwargs)

    def load_weights(original: Any, *args: Any, **kwargs: Any) -> None:
        """Loading freezes all adapters but one, and the optimizer and DDP would then be made without them."""
        learning = {name: parameter.requires_grad for name, parameter in trainer.model.named_parameters()}
        tolerant(original, *args, **kwargs)
        for name, parameter in trainer.model.named_parameters():
            parameter.requires_grad_(learning.get(name, parameter.requires_grad))

    stack.enter_context(common.shadowed(trainer, "_load_from_checkpoint", load_weights))
    stack.enter_context(common.shadowed(trainer, "_load_optimizer_and_scheduler", tolerant))


def convert_renamed_weights(trainer: Any, stack: contextlib.ExitStack) -> None:
    """Where a checkpoint has the Hub's names for the weights, the Trainer would keep their first values in silence."""

    def load(original: Any, checkpoint: str, *args: Any, **kwargs: Any) -> None:
        unexpected: list[str] = []

        def note(warn: Any, result: Any) -> None:
            unexpected.extend(result.unexpected_keys)
            if not unexpected:
                warn(result)

        with common.shadowed(trainer, "_issue_warnings_after_load", note):
            original(checkpoint, *args, **kwargs)
        model = trainer.model
        if unexpected and hasattr(model, "from_pretrained"):
            with randomness.seeded(0):
                converted = type(model).from_pretrained(checkpoint, config=copy.deepcopy(model.config), dtype="auto")
            model.load_state_dict(converted.state_dict())

    stack.enter_context(common.shadowed(trainer, "_load_from_checkpoint", load))


@contextlib.contextmanager
def saving(checkpoint: Path, team: common.Team) -> Iterator[None]:
    """Note a save while it lasts."""
    if team.rank == 0:
        files.write_bytes(group.job_dir() / _SAVING, os.fsencode(checkpoint))
    yield
    if team.rank == 0:
        (group.job_dir() / _SAVING).unlink(missing_ok=True)


def warn_of_unrecorded() -> None:
    checkpoint = upgrade.unrecorded_trainer_checkpoint(group.job_dir())
    if checkpoint:
        caveats.warn(f"it starts from step 0. To resume from {checkpoint}, pass that as resume_from_checkpoint=")


def set_aside_partial() -> None:
    """The Trainer writes in place, so a job that was killed as it saved would fail on that folder at every start."""
    if not files.is_listed(group.job_dir() / _SAVING):
        return
    checkpoint = Path(os.fsdecode(files.read_bytes(group.job_dir() / _SAVING)))
    names = lookups.listing(checkpoint)
    if not names or _STATE in names:
        return
    with contextlib.suppress(FileNotFoundError):  # Another rank has done it.
        partial = checkpoint.rename(checkpoint.with_name(f"partial-{checkpoint.name}-{os.urandom(4).hex()}"))
        if is_saving_aside(checkpoint):  # The save was ours, and each preemption would leave another.
            shutil.rmtree(partial.parent, ignore_errors=True)
            caveats.warn(f"it was killed while it saved {checkpoint.name} at an interruption, so that save is lost")
        else:
            caveats.add(f"it was killed while it saved {checkpoint.name}, which was set aside")
