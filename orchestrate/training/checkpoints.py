"""`orchestrate.Checkpoints`: atomic saves, and resumes that are exact."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.nn.parallel import DistributedDataParallel

from orchestrate.job import rank_state
from orchestrate.job.patches import torch_hooks
from orchestrate.job.rank import stop_signal
from orchestrate.runs import checkpoint_files
from orchestrate.training import (
    checkpoint_check,
    checkpoint_folder,
    group,
    lookups,
    metrics,
    new_settings,
    shards,
    stopping,
)
from orchestrate.training.folder_use import FolderUse
from orchestrate.training.unsaved import Unsaved
from orchestrate.util import caveats, environment, randomness

WHOLE_FORMAT = 1
SHARDED_FORMAT = 2
_SHARDED_OTHERWISE = {"FlatParameter", "FullyShardedDataParallel", "ShardedTensor", "ZeroRedundancyOptimizer"}
_writer = ThreadPoolExecutor(1, "orchestrate-save")  # One thread keeps all background saves in order.


class Checkpoints:
    """Saves and restores `parts`, each with a `state_dict`, and every rank's random state.

    Every rank must call `save` and `load`. Each writes its shards of any DTensor, and rank 0 writes the rest.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, keep: int = 3, **parts: Any) -> None:
        if keep < 1:
            raise ValueError(f"keep is {keep}. Keep at least 1 checkpoint.")
        self._folder = Path(folder) if folder else group.job_dir() / checkpoint_files.DEFAULT_FOLDER
        self._is_named = bool(folder)
        self._never_used = (
            f"load() found no folder {self._folder}, and nothing was saved there. So no weights were loaded"
        )
        self._parts = {name: _unwrapped(part) for name, part in parts.items() if part is not None}
        self._use = FolderUse(self, self._folder, self._parts.values(), keep, is_default=not folder)
        self._unsaved = Unsaved(self._parts)
        new_settings.note(self._parts)
        self._best: float | None = None  # Only rank 0's counts.
        self._buffers: dict[shards.Key, Any] = {}

    def save(self, step: int, score: float | None = None, background: bool = False) -> None:
        """Save a checkpoint of this step. The one with the highest `score` is also kept, as best.pt.

        With `background`, return once the state is copied, and write it while training continues. The next save and the
        program's end wait for that write.
        """
        step = int(step)
        if step < 0:
            raise ValueError(f"step is {step}. Give a step of 0 or more.")
        self.wait()
        self._refuse_other_sharding()
        if self._best is None and self._use.succeeds_one_of_its_model():
            self._best = checkpoint_folder.best_score(self._folder)
        self._use.before_save(step)
        caveats.withdraw(self._never_used)
        content: dict[str, Any] = {
            "format": WHOLE_FORMAT,
            "step": step,
            "job": os.environ.get(environment.JOB_KEY),
            "as_made": new_settings.as_made(self._parts),
            "series": self._use.series,
            "finite": checkpoint_check.are_finite(self._parts),
            "random": group.from_all_ranks(randomness.get_state()),
        }
        is_best = self._note_score(score)
        is_first = group.position()[0] == 0
        background = background and not stop_signal.was_notified()
        states = {name: _without_numpy(part.state_dict()) for name, part in self._parts.items()}
        content["ranks"] = checkpoint_check.of_each_rank(self._parts, states, self._unsaved.state())
        whole, sharded = shards.split(states)
        if background:
            sharded = shards.staged({"sharded": sharded}, self._buffers)["sharded"]
            whole = shards.staged({"whole": whole}, self._buffers)["whole"] if is_first else {}
        content |= {"best": self._best, "parts": whole}
        writers = None
        if sharded:  # The name is new, so that the same step's earlier shards stay whole until these are.
            name = checkpoint_files.new_shards_name(step)
            if is_first:  # Ranks that make it together would each look it up first, and NFS remembers that.
                (self._folder / name).mkdir(parents=True)
            name = group.from_rank_zero(name)
            content |= {"format": SHARDED_FORMAT, "shards": name}
            writers = group.for_saving()

        def write() -> None:
            if sharded:
                shards.write(sharded, self._folder / name, writers)
            if is_first:
                self._folder.mkdir(parents=True, exist_ok=True)
                checkpoint_folder.commit(self._folder, content | {"folder": _place_of(self._folder)}, is_best)

        if background:
            rank_state.add_background_save(_writer.submit(write).result)
        else:
            write()
            group.true_everywhere(True)  # No rank leaves before the file is safe.

    def _note_score(self, score: float | None) -> bool:
        """Return whether the score is the best so far. NaN never is."""
        to_beat = -float("inf") if self._best is None else self._best
        if score is not None and float(score) > to_beat:
            self._best = float(score)
            return True
        return False

    def wait(self) -> None:
        """Return when this rank's part of any save in the background is written, or raise its error."""
        rank_state.finish_background_saves()

    def load(self, path: str | os.PathLike[str] | None = None) -> int:
        """Restore the latest checkpoint, or the one given. Return its step, or 0 if there is none yet."""
        self.wait()
        self._refuse_other_sharding()
        self._use.before_load(is_latest=not path)
        chosen = Path(path) if path else None
        if chosen is None and group.position()[0] == 0:
            chosen = self._latest()
        chosen = group.from_rank_zero(chosen)
        if chosen is None:
            return 0
        content = self._read(chosen)
        folder = chosen.resolve().parent / content["shards"] if "shards" in content else None
        states = shards.joined(checkpoint_check.states_of_this_rank(content, self._parts), self._parts, folder)
        for name, state in states.items():
            self._parts[name].load_state_dict(state)
        rank, world_size = group.position()
        if not path and content.get("job") in (None, os.environ.get(environment.JOB_KEY)):
            checkpoint_check.finish_resume(content, self._parts, states, chosen)
            self._unsaved.restore(checkpoint_check.of_this_rank(content))
        elif not path and environment.PARENT in os.environ:
            new_settings.apply(self._parts, content.get("as_made", {}))
        if not path:
            stopping.note_resume(content["step"])
        if rank == 0 and not path:
            metrics.note_resume()
        if rank == 0 and not content.get("finite", True):
            _warn_of_divergence(chosen)
        if rank == 0:  # best.pt may be of a later step than the one that we resume from.
            scores = [checkpoint_folder.best_score(self._folder), None if path else content["best"]]
            self._best = max((score for score in scores if score is not None), default=None)
        if len(content["random"]) == world_size:
            randomness.set_state(content["random"][rank])
        else:
            randomness.seed(randomness.derive(torch.initial_seed(), content["step"], rank))
        return int(content["step"])

    def _latest(self) -> Path | None:
        latest = checkpoint_folder.latest_readable(self._folder)
        if latest is None:
            _refuse_if_in_parent(self._folder)
            if self._is_named and not lookups.exists(self._folder):
                caveats.add(self._never_used)
            return None
        header = checkpoint_files.header(latest)
        place = _place_of(self._folder)
        if header and checkpoint_folder.is_another_jobs(header, place):
            problem = f"load() finds step {header.step} in {self._folder}, which another job has written"
            fix = "give each job an empty folder of its own, as Checkpoints() without a folder does"
            if checkpoint_folder.is_of_a_sibling(header, place) and environment.PARENT not in os.environ:
                raise ValueError(f"{problem}. In a sweep, {fix}. To start from that job's, use load({str(latest)!r}).")
            caveats.warn(f"{problem}, and resumes from it. If that is not meant, {fix}")
        return latest

    def _read(self, path: Path) -> dict[str, Any]:
        content = torch.load(path, map_location="cpu", weights_only=True)
        if not isinstance(content, dict) or not isinstance(content.get("format"), int):
            raise ValueError(f"{path} was not written by orchestrate.Checkpoints. Load it with torch.load.")
        if content["format"] > SHARDED_FORMAT:
            raise ValueError(f"{path} has format {content['format']}, which is newer. Upgrade hydra-orchestrate.")
        if "shards" in content and not (path.resolve().parent / content["shards"]).is_dir():
            raise ValueError(f"{path} needs the folder {content['shards']} beside it. Copy that too.")
        problems = [p for name, part in self._parts.items() for p in _differences(name, part, content["parts"])]
        if problems:
            more = f", and {len(problems) - 4} more" if len(problems) > 4 else ""
            raise ValueError(
                f"{path} belongs to another model: {'; '.join(problems[:4])}{more}. "
                "Use the config that wrote it, or another folder."
            )
        return content

    def _refuse_other_sharding(self) -> None:
        """The classes are known by name, as importing them all takes a second."""
        for name, part in self._parts.items():
            pieces = [part]
            if isinstance(part, torch.nn.Module):
                pieces = [*part.modules(), *part.parameters()]
            elif isinstance(part, torch.optim.Optimizer):
                pieces += [parameter for each in part.param_groups for parameter in each["params"]]
            if any(kind.__name__ in _SHARDED_OTHERWISE for each in set(map(type, pieces)) for kind in each.__mro__):
                raise ValueError(
                    f"{name} is sharded by FSDP1 or ZeRO, and Checkpoints would save only rank 0's shard. "
                    "Use fully_shard, or save it with torch.distributed.checkpoint."
                )


def _refuse_if_in_parent(folder: Path) -> None:
    """A job never saves into its parent's folder, so an empty one there does not mean that the job is new."""
    parent = os.environ.get(environment.PARENT)
    if parent and Path(os.path.abspath(folder)).is_relative_to(parent):
        what = "holds no checkpoint" if lookups.exists(folder) else "does not exist"
        raise FileNotFoundError(
            f"load() has nothing to load from the parent job: {folder} {what}. "
            "If the parent was moved, launch again with its new folder."
        )


def _warn_of_divergence(path: Path) -> None:
    finite = checkpoint_files.last_finite(checkpoint_files.own_steps(path.parent))
    if finite:
        rest = f"The last checkpoint with finite weights is {finite}: pass that to load()"
    else:
        rest = "No checkpoint in that folder has finite weights"
    caveats.warn(f"the weights in {path} are not finite (NaN or infinite). {rest}")


def _place_of(folder: Path) -> str:
    """Return where a checkpoint is written, by which `clean` tells it from a user's copy in another folder."""
    real = folder.resolve()
    job_dir = group.job_dir().resolve()
    if environment.JOB_DIR in os.environ and real.is_relative_to(job_dir):
        return str(real.relative_to(job_dir))
    return str(real)


def _without_numpy(state: Any) -> Any:
    """A schedule such as `numpy.cos` leaves numpy's numbers in the optimizer, which `weights_only` cannot load."""
    if isinstance(state, numpy.number | numpy.bool_):
        return state.item()
    if type(state) is dict:
        return {key: _without_numpy(value) for key, value in state.items()}
    if type(state) in (list, tuple) and len(state) < 100:
        return type(state)(map(_without_numpy, state))
    return state


def _unwrapped(part: Any) -> Any:
    """Return the part without DDP and torch.compile, whose prefixes would tie a checkpoint to them."""
    inner = part.module if isinstance(part, DistributedDataParallel) else torch_hooks.uncompiled(part)
    return part if inner is part else _unwrapped(inner)


def _differences(name: str, part: Any, saved_parts: Mapping[str, Any]) -> list[str]:
    if name not in saved_parts:
        return [f"it has no {name}"]
    if not isinstance(part, torch.nn.Module):
        return []
    here = part.state_dict()
    saved = saved_parts[name]
    found = [f"it has no {name}.{key}" for key in here if key not in saved]
    found += [f"it has an extra {name}.{key}" for key in saved if key not in here]
    for key in here.keys() & saved.keys():
        sized = isinstance(here[key], torch.Tensor) and not torch.nn.parameter.is_lazy(here[key])
        if sized and shards.shape_of(here[key]) != shards.shape_of(saved[key]):
            found.append(f"{name}.{key} is {shards.shape_of(saved[key])} there and {list(here[key].shape)} here")
    return sorted(found)
