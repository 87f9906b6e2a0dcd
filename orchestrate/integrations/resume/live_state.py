"""Saves what a framework's checkpoint lacks of a training's objects, puts it back, and checks the whole.

Each rank has a file with a description of its objects. That has a checksum for every tensor, and the tensor itself
where neither the checkpoint nor rank 0's file holds it.
"""

import functools
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import prune

from orchestrate.integrations import common
from orchestrate.integrations.resume import stored
from orchestrate.integrations.resume.checkpoint_tensors import CheckpointTensors
from orchestrate.integrations.resume.points import Loaded
from orchestrate.training import buckets, fingerprints
from orchestrate.training.fingerprints import Fingerprint
from orchestrate.training.objects import nodes
from orchestrate.training.objects.nodes import Node
from orchestrate.training.objects.tracker import Saved, Tracker
from orchestrate.training.objects.variables import is_programs
from orchestrate.training.objects.walk import Root, Rules, is_clock_reading
from orchestrate.util import randomness, stacks

MODEL = "model"
_HOOK_TABLES = ["_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"]
_HOOK_TABLES += ["_post_accumulate_grad_hooks", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"]
_PARTS = {  # The first pattern that a path matches says what it is.
    r"^model.*\._parameters\.": "the parameter {}",
    r"^model.*\._buffers\.": "the buffer {}",
    r"\.param_groups\.\d+\.lr$": "the learning rate ({})",
    r"^(checkpoint\.)?optimizer": "the optimizer's state ({})",
    r"^(checkpoint\.lr_)?scheduler": "the learning rate's schedule ({})",
    r"^callback": "the state of the {}",
    r"^checkpoint\.callbacks|stateful_callbacks": "a callback's state ({})",
    r"^checkpoint\.loops|^trainer_state\.json\.(epoch|global_step)": "the place in the data ({})",
}


@dataclass(frozen=True)
class Hook:
    function: Any
    table: dict[int, Any]
    key: int


@dataclass(frozen=True)
class Objects:
    """A framework says where a training's state is. The functions are called anew each time."""

    roots: Callable[[], Mapping[str, Root]]  # `MODEL` is the first.
    rules: Rules
    state_dicts: Callable[[], Mapping[str, Callable[[], Any]]]  # A `state_dict` may show what no attribute shows.
    wrapper: Callable[[], Any]  # The model within DDP, if there is one.
    is_sharded_otherwise: bool  # By FSDP1 or DeepSpeed, whose tensors only the framework can save and load.


@stored.record
@dataclass(frozen=True)
class State:
    objects: Saved
    state_dicts: Fingerprint
    checkpoint: Fingerprint  # Only rank 0 has it.
    hooks: list[str]
    pruned: list[tuple[str, str]]  # Each layer, with the name of its pruned parameter.
    random: dict[str, Any]
    is_restorable: bool  # Otherwise a resume is sure to fail its check.
    removed_hooks: list[str]
    buckets: list[int] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(each.numel() * each.element_size() for each in self.objects.tensors.values())


class LiveState:
    """All ranks of the team call the same methods."""

    def __init__(self, objects: Objects, team: common.Team) -> None:
        self._objects = objects
        self._team = team
        self._tracker = Tracker(dict)
        self._first_hooks: set[str] = set()

    def note_entry(self) -> None:
        """Call it when the program has made its objects, before a checkpoint is loaded or a hook sees the weights."""
        rules = replace(self._objects.rules, is_outside=self._is_outside, hidden=self._hidden)
        self._tracker = Tracker(self._roots, rules)

    def note_first_step(self) -> None:
        self._tracker.note_first_step()
        self._first_hooks |= set(self._hooks())

    def save(self, checkpoint: Path) -> State:
        """Call it once the framework has written the checkpoint, and then `share`. The other ranks take no part."""
        random = randomness.get_state()
        self._reshard()
        files = CheckpointTensors(checkpoint)
        written = {}
        if self._team.rank == 0 and not self._objects.is_sharded_otherwise:
            saved = self._tracker.save(files.holds)
            written = files.fingerprint()
        else:
            saved = self._tracker.save()
        state_dicts = fingerprints.lasting(self._state_dicts(), self._state_dicts)
        names = list(self._hooks())
        is_restorable = set(names) <= self._first_hooks and not any(map(_is_lost_iterator, saved.nodes.values()))
        removed = sorted(self._first_hooks - set(names))
        randomness.set_state(random)
        return State(saved, state_dicts, written, names, self._pruned(), random, is_restorable, removed)

    def share(self, state: State) -> State:
        """Leave the tensors that rank 0 has to rank 0, and add what only all ranks together can tell."""
        saved = state.objects
        of_first = self._team.from_first({node.checksum for node in saved.nodes.values()})
        if self._team.rank != 0:
            saved = Saved(saved.nodes, {key: each for key, each in saved.tensors.items() if key not in of_first})
        return replace(state, objects=saved, buckets=buckets.order(self._objects.wrapper()))

    def restore(self, loaded: Loaded, is_same_code: bool, only: Container[str] | None = None) -> list[str]:
        if not loaded.point.has_rank_files:
            return []
        state: State = loaded.content["live"]
        self._reshard()
        for layer, name in state.pruned:  # Unlike a new parameter, this keeps the one that DDP knows.
            if (layer, name) not in self._pruned():
                prune.identity(self._model.get_submodule(layer), name)
        return self._tracker.restore(state.objects, is_same_code, loaded.find_tensor, only)

    def resume(self, loaded: Loaded, is_same_code: bool) -> list[str]:
        """Call it at the very place of the interruption. Return the parts that differ, in words."""
        if not loaded.point.has_rank_files:
            return []
        state: State = loaded.content["live"]
        buckets.restore(self._objects.wrapper(), state.buckets)
        differing = self.restore(loaded, is_same_code)
        if state.checkpoint and not differing:  # An edit of the checkpoint must not be undone in silence.
            differing = fingerprints.differences(state.checkpoint, loaded.checkpoint.fingerprint())
        then = state.state_dicts
        if not is_same_code:  # A number may be a setting, which the new code has chosen anew.
            then = {path: token for path, token in then.items() if " " in token}
        differing += fingerprints.differences(then, self._state_dicts())
        self._first_hooks |= set(state.removed_hooks)
        for name, hook in self._hooks().items():
            if name in state.removed_hooks:
                del hook.table[hook.key]
        missing = set(state.hooks) - set(self._hooks())  # One that was added during the training cannot be put back.
        randomness.set_state(state.random)
        self.note_first_step()
        return [*map(_in_words, differing), *(f"the hook {name}" for name in sorted(missing))]

    @property
    def _model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._objects.roots()[MODEL].value
        return model

    def _is_outside(self, value: Any) -> bool:
        if self._objects.is_sharded_otherwise and isinstance(value, torch.nn.Parameter | torch.optim.Optimizer):
            return True
        return self._objects.rules.is_outside(value)

    def _hidden(self, value: Any) -> Container[str]:
        if isinstance(value, torch.optim.Optimizer):
            return ("step",)  # A scheduler's wrapper around the method.
        return self._objects.rules.hidden(value)

    def _reshard(self) -> None:
        """After a validation, FSDP2's outermost layer holds whole parameters in place of its shards."""
        for layer in self._model.modules():
            if common.inherits(layer, {"FSDPModule"}, "torch."):
                layer.reshard()  # type: ignore[operator]

    def _state_dicts(self) -> Fingerprint:
        """Texts, paths and readings of a clock are left out, as each attempt may have its own."""
        found: Fingerprint = {}
        for name, state_dict in self._objects.state_dicts().items():
            for path, value in fingerprints.leaves(state_dict(), f"{name}.state_dict()"):
                if not (isinstance(value, str) or is_clock_reading(path, value) or os.sep in path):
                    found[path] = fingerprints.token(value)
        if self._objects.is_sharded_otherwise:
            found |= fingerprints.of(_local_shards(self._model), f"{MODEL}._parameters")
        return found

    def _roots(self) -> dict[str, Root]:
        """A hook may be an object or a closure with a state of its own."""
        roots = dict(self._objects.roots())
        return roots | {
            f"hook {name}": Root(hook.function, nodes.VARIABLE) for name, hook in _programs_hooks(roots).items()
        }

    def _hooks(self) -> dict[str, Hook]:
        return _programs_hooks(self._objects.roots())

    def _pruned(self) -> list[tuple[str, str]]:
        return [
            (name, hook._tensor_name)
            for name, layer in self._model.named_modules()
            for hook in layer._forward_pre_hooks.values()
            if isinstance(hook, prune.BasePruningMethod)
        ]


def settings_of(owner: Any, names: Iterable[str]) -> dict[str, Root]:
    """Return those of an object's attributes that are numbers, or not set."""
    values = {name: getattr(owner, name, "") for name in sorted(names)}
    return {
        f"setting {name}": Root(value, nodes.VARIABLE, functools.partial(setattr, owner, name))
        for name, value in values.items()
        if value is None or type(value) in (int, float, bool)
    }


def gradients_of(module: torch.nn.Module) -> dict[str, Root]:
    return {
        f"gradient of {name}": Root(parameter.grad, assign=functools.partial(setattr, parameter, "grad"))
        for name, parameter in module.named_parameters()
        if type(parameter) is torch.nn.Parameter and type(parameter.data) is torch.Tensor
    }


def _is_lost_iterator(node: Node) -> bool:
    return node.kind == nodes.ITERATOR and node.is_changed and node.scope != nodes.DATA and not node.content[1]


def _local_shards(model: torch.nn.Module) -> dict[str, Any]:
    flat = {name: vars(layer)["_handle"] for name, layer in model.named_modules() if vars(layer).get("_handle")}
    if flat:
        return {name: handle.flat_param._local_shard for name, handle in flat.items()}
    return {name: getattr(parameter, "ds_tensor", parameter) for name, parameter in model.named_parameters()}


def _in_words(path: str) -> str:
    shown = re.sub(r"\._(modules|parameters|buffers)\b", "", path)
    return next((words.format(shown) for pattern, words in _PARTS.items() if re.search(pattern, path)), shown)


def _programs_hooks(roots: Mapping[str, Root]) -> dict[str, Hook]:
    """Return the hooks on its layers, parameters and optimizers, under names that are the same in every attempt."""
    found: dict[str, Hook] = {}
    for place, owner in _hook_owners(roots):
        for table in filter(None, (getattr(owner, name, None) for name in _HOOK_TABLES)):
            for key, function in table.items():
                name = _programs_name(function)
                if name:
                    name = f"{name} of {place}"
                    while name in found:
                        name += "'"
                    found[name] = Hook(function, table, key)
    return found


def _hook_owners(roots: Mapping[str, Root]) -> Iterator[tuple[str, Any]]:
    for name, root in roots.items():
        if isinstance(root.value, torch.nn.Module):
            yield from root.value.named_modules(prefix=name)
            yield from root.value.named_parameters(prefix=name)
        elif isinstance(root.value, torch.optim.Optimizer):
            yield name, root.value


def _programs_name(hook: Any) -> str | None:
    function = hook.func if isinstance(hook, functools.partial) else hook
    code = getattr(function, "__code__", None)
    if code:
        if stacks.is_users(code.co_filename):
            return str(code.co_name)
        return None
    if is_programs(type(function)):
        return type(function).__name__
    return None
