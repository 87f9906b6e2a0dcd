"""What `Checkpoints` adds to the parts' states so that a resume is exact on each rank, and the check of that."""

import copy
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from orchestrate.training import buckets, fingerprints, group, shards
from orchestrate.training.epochs import Loader
from orchestrate.training.fingerprints import Fingerprint
from orchestrate.util import environment

_OF_A_PLACE = (".seed", ".epoch", ".position", ".order")


def of_each_rank(parts: Mapping[str, Any], states: Mapping[str, Any], unsaved: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each rank's fingerprint, and those of its entries that differ from rank 0's. Only rank 0 gets them."""
    own = {name: _fingerprint_at_save(name, part, states[name]) for name, part in parts.items()}
    first = group.from_rank_zero(own)
    entries: dict[str, Any] = {}
    for name, state in states.items():
        if own[name] != first[name]:
            entries[name] = _differing(parts[name], state, name, own[name], first[name])
    order = {name: buckets.order(buckets.wrapper_of(part)) for name, part in _models(parts)}
    return group.to_rank_zero({"fingerprint": own, "entries": entries, "buckets": order, **unsaved})


def _fingerprint_at_save(name: str, part: Any, state: Any) -> Fingerprint:
    found = fingerprints.of(state, name)
    if isinstance(part, torch.nn.Module | torch.optim.Optimizer | Iterable):
        return found
    return fingerprints.lasting(found, lambda: fingerprints.of(part.state_dict(), name))


def _differing(part: Any, state: Any, name: str, own: Fingerprint, first: Fingerprint) -> Any:
    """Return what rank 0's copy cannot stand in for: some tensors of a model, or all of any other part."""
    if isinstance(part, torch.nn.Module):
        paths = set(fingerprints.differences(own, first))
        state = {key: value for key, value in state.items() if f"{name}.{key}" in paths}
    without_shards = shards.split({name: state})[0]
    return shards.staged(without_shards, {})[name]


def states_of_this_rank(content: Mapping[str, Any], parts: Mapping[str, Any]) -> dict[str, Any]:
    states = dict(content["parts"])
    for name, entries in of_this_rank(content).get("entries", {}).items():
        if isinstance(parts.get(name), torch.nn.Module):
            states[name] = copy.copy(states[name])  # A copy keeps the state dict's metadata.
            states[name].update(entries)
        else:
            states[name] = entries
    return states


def finish_resume(content: Mapping[str, Any], parts: Mapping[str, Any], states: Mapping[str, Any], path: Path) -> None:
    """Call it when the parts have loaded these states, of the job's own latest checkpoint."""
    for name, model in _models(parts):
        order = of_this_rank(content).get("buckets", {}).get(name)
        if order:
            buckets.restore(buckets.wrapper_of(model), order)
    differing = []
    for name, part in parts.items():
        if isinstance(part, torch.optim.Optimizer):
            _undo_casts(part, states[name])
        if _shows_its_state(part):
            differing += _differences(name, part, states[name], of_this_rank(content).get("fingerprint", {}).get(name))
    regardless = fingerprints.REGARDLESS if environment.JOB_DIR in os.environ else f"load({str(path)!r})"
    of_all_ranks = [each for paths in group.from_all_ranks(differing) for each in paths]
    fingerprints.require_same(of_all_ranks, path, regardless)


def _differences(name: str, part: Any, loaded: Any, recorded: Fingerprint | None) -> list[str]:
    """Without a record, as at another world size, the state that was read is the reference."""
    state = part.state_dict()
    now = _fingerprint_at_save(name, part, state)
    then = recorded
    if then is None:
        then = {path: token for path, token in fingerprints.of(loaded, name).items() if path in now}
    if isinstance(part, Loader):  # The loader checks the rest as it reads up to its place.
        then = {path: token for path, token in then.items() if path.removeprefix(name) in _OF_A_PLACE}
    differing = fingerprints.differences(then, now)
    if differing:  # Under another sharding, a rank holds other parts of the tensors than it has saved.
        read = fingerprints.of(loaded, name)
        relaid = {path for path in differing if _layout(then[path]) != _layout(now.get(path, ""))}
        differing = [path for path in differing if path not in relaid or read.get(path) != now.get(path, "")]
    if isinstance(part, torch.nn.Module):  # A program may load its weights in another precision.
        cast = {f"{name}.{key}" for key in state if _dtype(state[key]) != _dtype(loaded.get(key))}
        return [path for path in differing if path not in cast]
    return differing


def _shows_its_state(part: Any) -> bool:
    """Other libraries' loaders and samplers take up a loaded state only at their next epoch."""
    if isinstance(part, torch.amp.GradScaler):
        return part.is_enabled()
    return isinstance(part, Loader | torch.nn.Module) or not isinstance(part, Iterable)


def _undo_casts(optimizer: torch.optim.Optimizer, loaded: Mapping[str, Any]) -> None:
    """torch casts a loaded state to its parameter's type, which rounds the fp32 moments of bf16 weights."""
    parameters = [parameter for each in optimizer.param_groups for parameter in each["params"]]
    for index, saved in loaded.get("state", {}).items():
        if not isinstance(index, int):
            continue
        state = optimizer.state[parameters[index]]
        for key, value in saved.items():
            if isinstance(state.get(key), torch.Tensor) and _dtype(value) not in (None, state[key].dtype):
                state[key] = value.to(state[key].device)


def are_finite(parts: Mapping[str, Any]) -> bool:
    """Return whether all ranks' weights are. Buffers do not count, as a mask may hold infinities."""
    extremes = []
    for _, model in _models(parts):
        for parameter in filter(fingerprints.is_readable, model.parameters()):
            values = fingerprints.local(parameter).detach()
            if values.is_floating_point() and values.element_size() > 1 and values.numel():
                extremes += values.aminmax()
    return group.true_everywhere(all(each.isfinite() for each in extremes))


def of_this_rank(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return what this rank has saved. That is nothing at another world size, or in an older checkpoint."""
    rank, world_size = group.position()
    ranks = content.get("ranks", [])
    return ranks[rank] if len(ranks) == world_size else {}


def _models(parts: Mapping[str, Any]) -> list[tuple[str, torch.nn.Module]]:
    return [(name, part) for name, part in parts.items() if isinstance(part, torch.nn.Module)]


def _layout(token: str) -> str:
    return token.rpartition(" ")[0]


def _dtype(value: Any) -> Any:
    return getattr(value, "dtype", None)
