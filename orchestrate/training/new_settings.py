"""Lets a job that continues another train with its own learning rate and schedule, which loading would replace."""

import copy
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from orchestrate.training import fingerprints

# The settings of each optimizer and scheduler when a `Checkpoints` first saw it.
_as_made: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def note(parts: Mapping[str, Any]) -> None:
    for part in parts.values():
        if isinstance(part, torch.optim.Optimizer) and part not in _as_made:
            groups = [{key: each[key] for key in each if key != "params"} for each in part.param_groups]
            _as_made[part] = copy.deepcopy(groups)
        elif isinstance(part, LRScheduler) and part not in _as_made:
            _as_made[part] = copy.deepcopy(part.state_dict())


def as_made(parts: Mapping[str, Any]) -> dict[str, Any]:
    """Return them for a checkpoint: each group's numbers, and each scheduler's fingerprint."""
    found: dict[str, Any] = {}
    for name, part in parts.items():
        if isinstance(part, torch.optim.Optimizer):
            found[name] = [{key: _plain(value) for key, value in each.items()} for each in _as_made[part]]
        elif isinstance(part, LRScheduler):
            found[name] = fingerprints.of(_as_made[part])
    return found


def apply(parts: Mapping[str, Any], parents: Mapping[str, Any]) -> None:
    """Call it after loading the parent's checkpoint. Only what this job was made with differently changes."""
    own = as_made(parts)
    changed = {name for name in own.keys() & parents.keys() if own[name] != parents[name]}
    for name, optimizer in parts.items():
        if not isinstance(optimizer, torch.optim.Optimizer):
            continue
        schedulers = {key: each for key, each in parts.items() if getattr(each, "optimizer", None) is optimizer}
        by_step = [each for each in schedulers.values() if _goes_by_step(each)]
        if name in changed:
            _set_groups(optimizer, own[name], parents[name])
        if by_step and changed & {name, *schedulers}:
            _schedule_again(optimizer, by_step)


def _set_groups(optimizer: torch.optim.Optimizer, own: list[Any], parents: list[Any]) -> None:
    """The learning rate keeps the share to which the parent's had fallen."""
    for group, made, ours, theirs in zip(optimizer.param_groups, _as_made[optimizer], own, parents, strict=False):
        rate = group["lr"]
        group.update({key: made[key] for key in made if ours[key] != theirs.get(key)})
        if ours["lr"] != theirs["lr"] and theirs["lr"]:
            group["lr"] = made["lr"] * (rate / theirs["lr"])


def _schedule_again(optimizer: torch.optim.Optimizer, schedulers: list[Any]) -> None:
    for group, made in zip(optimizer.param_groups, _as_made[optimizer], strict=False):
        group.update(made)
    for scheduler in schedulers:
        steps = scheduler.last_epoch - _as_made[scheduler]["last_epoch"]
        scheduler.load_state_dict(copy.deepcopy(_as_made[scheduler]))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch expects a step of the optimizer in between.
            for _ in range(steps):
                scheduler.step()


def _goes_by_step(scheduler: Any) -> bool:
    """One that watches a metric would need all of its values again."""
    if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ReduceLROnPlateau):
        return False
    return "last_epoch" in _as_made[scheduler]


def _plain(value: Any) -> Any:
    if isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1):
        return float(value)
    return ascii(fingerprints.of(value))
