"""`orchestrate.Checkpoints`: atomic saves, and resumes that are exact."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from orchestrate.hooks import torch_hooks
from orchestrate.runs import checkpoint_files
from orchestrate.training import checkpoint_folder, group, notices, shards, stop_signal
from orchestrate.training.folder_use import FolderUse
from orchestrate.util import background_saves, environment, randomness

WHOLE_FORMAT, SHARDED_FORMAT = 1, 2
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
        self._keep = keep
        self._parts = {name: _unwrapped(part) for name, part in parts.items() if part is not None}
        self._use = FolderUse(self._folder, self._parts.values(), is_default=not folder)
        self._best: float | None = None  # Only rank 0's counts.
        self._takes_over = False  # It has gone on from another job's checkpoint, and so continues that job's series.
        self._buffers: dict[shards.Key, Any] = {}

    def save(self, step: int, score: float | None = None, background: bool = False) -> None:
        """The checkpoint with the highest `score` is also kept, as best.pt.

        With `background`, return once the state is copied. The next save, and the program's end, wait for the rest.
        """
        if (step := int(step)) < 0:
            raise ValueError(f"step is {step}. Give a step of 0 or more.")
        self.wait()
        self._refuse_other_sharding()
        if self._best is None and self._use.succeeds_one_of_its_model():
            self._best = checkpoint_folder.best_score(self._folder)
        self._use.before_save(step)
        content: dict[str, Any] = {
            "format": WHOLE_FORMAT,
            "step": step,
            "folder": _place_of(self._folder),
            "job": os.environ.get(environment.JOB_KEY),
            "random": group.from_all_ranks(randomness.get_state()),
        }
        is_best = score is not None and float(score) > (-float("inf") if self._best is None else self._best)
        if is_best and score is not None:
            self._best = float(score)
        is_first, background = group.position()[0] == 0, background and not stop_signal.was_told()
        states = {name: part.state_dict() for name, part in self._parts.items()}
        whole, sharded = shards.split(states)
        if background:
            sharded = shards.staged({"sharded": sharded}, self._buffers)["sharded"]
            whole = shards.staged({"whole": whole}, self._buffers)["whole"] if is_first else {}
        content |= {"best": self._best, "parts": whole}
        writers = None
        if sharded:  # The name is new, so that the same step's earlier shards stay whole until these are.
            name = group.from_rank_zero(checkpoint_files.new_shards_name(step))
            content |= {"format": SHARDED_FORMAT, "shards": name}
            writers = group.for_saving()

        def write() -> None:
            if sharded:
                shards.write(sharded, self._folder / name, writers)
            if is_first:
                checkpoint_folder.commit(self._folder, content, is_best, self._keep, self._takes_over)

        if background:
            background_saves.add(_writer.submit(write).result)
        else:
            write()
            group.true_everywhere(True)  # No rank leaves before the file is safe.

    def wait(self) -> None:
        """Return when this rank's part of any save in the background is written, or raise its error."""
        background_saves.finish()

    def load(self, path: str | os.PathLike[str] | None = None) -> int:
        """Restore the latest checkpoint, or the one given. Return its step, or 0 if there is none yet."""
        self.wait()
        self._refuse_other_sharding()
        self._use.before_load(is_latest=not path)
        chosen = Path(path) if path else None
        if chosen is None and group.position()[0] == 0:
            chosen = checkpoint_folder.latest_readable(self._folder)
        if (chosen := group.from_rank_zero(chosen)) is None:
            return 0
        content = self._read(chosen)
        folder = chosen.resolve().parent / content["shards"] if "shards" in content else None
        for name, state in shards.joined(content["parts"], self._parts, folder).items():
            self._parts[name].load_state_dict(state)
        rank, world_size = group.position()
        if rank == 0 and not path:
            self._go_on_from(checkpoint_files.header_of(content))
        if rank == 0:  # best.pt may be of a later step than the one that we go on from.
            scores = [checkpoint_folder.best_score(self._folder), None if path else content["best"]]
            self._best = max((score for score in scores if score is not None), default=None)
        if len(content["random"]) == world_size:
            randomness.set_state(content["random"][rank])
        else:
            randomness.seed(randomness.derive(torch.initial_seed(), content["step"], rank))
        return int(content["step"])

    def _go_on_from(self, said: checkpoint_files.Header) -> None:
        if checkpoint_folder.is_another_jobs(said, _place_of(self._folder)):
            self._takes_over = environment.PARENT not in os.environ  # A parent's files never change.
            notices.warn(
                f"load() goes on from step {said.step} in {self._folder}, which another job has written. If that is "
                "not meant, give each job an empty folder of its own, as Checkpoints() without a folder does"
            )

    def _read(self, path: Path) -> dict[str, Any]:
        content = torch.load(path, map_location="cpu", weights_only=True)
        if not isinstance(content, dict) or not isinstance(content.get("format"), int):
            raise ValueError(f"{path} was not written by orchestrate.Checkpoints. Load it with torch.load.")
        if content["format"] > SHARDED_FORMAT:
            raise ValueError(f"{path} has format {content['format']}, which is newer. Upgrade hydra-orchestrate.")
        if "shards" in content and not (path.resolve().parent / content["shards"]).is_dir():
            raise ValueError(f"{path} needs the folder {content['shards']} beside it. Copy that too.")
        if problems := [p for name, part in self._parts.items() for p in _differences(name, part, content["parts"])]:
            more = f", and {len(problems) - 4} more" if len(problems) > 4 else ""
            raise ValueError(
                f"{path} is of another model: {'; '.join(problems[:4])}{more}. "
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


def _place_of(folder: Path) -> str:
    """Return where a checkpoint is written, by which `clean` tells it from a user's copy in another folder."""
    real, job_dir = folder.resolve(), group.job_dir().resolve()
    if environment.JOB_DIR in os.environ and real.is_relative_to(job_dir):
        return str(real.relative_to(job_dir))
    return str(real)


def _unwrapped(part: Any) -> Any:
    """Return the part without DDP and torch.compile, whose prefixes would tie a checkpoint to them."""
    inner = part.module if isinstance(part, DistributedDataParallel) else torch_hooks.uncompiled(part)
    return part if inner is part else _unwrapped(inner)


def _differences(name: str, part: Any, saved_parts: Mapping[str, Any]) -> list[str]:
    if name not in saved_parts:
        return [f"it has no {name}"]
    if not isinstance(part, torch.nn.Module):
        return []
    here, saved = part.state_dict(), saved_parts[name]
    found = [f"it has no {name}.{key}" for key in here if key not in saved]
    found += [f"it has an extra {name}.{key}" for key in saved if key not in here]
    for key in here.keys() & saved.keys():
        sized = isinstance(here[key], torch.Tensor) and not torch.nn.parameter.is_lazy(here[key])
        if sized and shards.shape_of(here[key]) != shards.shape_of(saved[key]):
            found.append(f"{name}.{key} is {shards.shape_of(saved[key])} there and {list(here[key].shape)} here")
    return sorted(found)
