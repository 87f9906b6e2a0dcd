"""`orchestrate.Checkpoints`: atomic saves, and resumes that are exact."""

import os
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from orchestrate.hooks import torch_hooks
from orchestrate.training import group
from orchestrate.util import randomness

FORMAT = 1
_SHARDED = {"DTensor", "ShardedTensor", "FlatParameter", "FullyShardedDataParallel", "ZeroRedundancyOptimizer"}


class Checkpoints:
    """Saves and restores `parts`, each with a `state_dict`, and every rank's random state.

    Every rank must call `save` and `load`. Rank 0 writes, so the parts must be the same on all ranks.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, keep: int = 3, **parts: Any) -> None:
        if keep < 1:
            raise ValueError(f"keep is {keep}. Keep at least 1 checkpoint.")
        self._folder = Path(folder) if folder else group.job_dir() / "checkpoints"
        self._keep = keep
        self._parts = {name: _unwrapped(part) for name, part in parts.items() if part is not None}
        self._best: float | None = None

    def save(self, step: int, score: float | None = None) -> None:
        """The checkpoint with the highest `score` is also kept, as best.pt."""
        self._refuse_sharded_parts()
        states = group.from_all_ranks(randomness.get_state())
        is_best = score is not None and float(score) > (-float("inf") if self._best is None else self._best)
        if is_best and score is not None:
            self._best = float(score)
        if group.position()[0] == 0:
            parts = {name: part.state_dict() for name, part in self._parts.items()}
            content = {"format": FORMAT, "step": int(step), "best": self._best, "random": states, "parts": parts}
            path = self._folder / f"step-{step:09}.pt"
            self._folder.mkdir(parents=True, exist_ok=True)
            if is_best:  # This comes first, or a kill in between would leave a best score without its weights.
                _write(self._folder / "best.pt", content)
            _write(path, content)
            self._prune(path)
        group.true_everywhere(True)  # No rank leaves before the file is safe.

    def load(self, path: str | os.PathLike[str] | None = None) -> int:
        """Restore the latest checkpoint, or the one given. Returns its step, or 0 if there is none yet."""
        self._refuse_sharded_parts()
        first = group.position()[0] == 0
        chosen = group.from_rank_zero((Path(path) if path else self._latest_readable()) if first else None)
        if chosen is None:
            return 0
        content = torch.load(chosen, map_location="cpu", weights_only=True)
        if not isinstance(content, dict) or not isinstance(content.get("format"), int):
            raise ValueError(f"{chosen} was not written by orchestrate.Checkpoints. Load it with torch.load.")
        if content["format"] > FORMAT:
            raise ValueError(f"{chosen} has format {content['format']}, which is newer. Upgrade hydra-orchestrate.")
        if problems := [p for name, part in self._parts.items() for p in _differences(name, part, content["parts"])]:
            more = f", and {len(problems) - 4} more" if len(problems) > 4 else ""
            raise ValueError(
                f"{chosen} is of another model: {'; '.join(problems[:4])}{more}. "
                "Use the config that wrote it, or another folder."
            )
        for name, part in self._parts.items():
            part.load_state_dict(content["parts"][name])
        self._best = self._best_in_folder() if path else content["best"]
        rank, world_size = group.position()
        if len(content["random"]) == world_size:
            randomness.set_state(content["random"][rank])
        else:
            randomness.seed(randomness.derive(torch.initial_seed(), content["step"], rank))
        return int(content["step"])

    def _prune(self, latest: Path) -> None:
        """Checkpoints of later steps are from a past that the program has left, so no resume may find them."""
        saved = self._saved()
        for later in reversed(saved[: saved.index(latest)]):  # The highest goes last, in case we are killed meanwhile.
            later.replace(later.with_suffix(".abandoned"))
        for old in [*self._saved(), *sorted(self._folder.glob("step-*.abandoned"), reverse=True)][self._keep :]:
            old.unlink()

    def _best_in_folder(self) -> float | None:
        best = self._folder / "best.pt"
        if not (best.exists() and zipfile.is_zipfile(best)):
            return None
        score: float | None = torch.load(best, map_location="meta", weights_only=True).get("best")
        return score

    def _refuse_sharded_parts(self) -> None:
        for name, part in self._parts.items():
            if _is_sharded(part):
                raise ValueError(
                    f"{name} is sharded among the ranks, and Checkpoints would save only rank 0's shard. "
                    "Save it with torch.distributed.checkpoint."
                )

    def _saved(self) -> list[Path]:
        """Return the checkpoints, the highest step first."""
        steps = {p: int(m[1]) for p in self._folder.glob("step-*.pt") if (m := re.fullmatch(r"step-(\d+)\.pt", p.name))}
        return sorted(steps, key=steps.__getitem__, reverse=True)

    def _latest_readable(self) -> Path | None:
        saved = self._saved()
        for index, path in enumerate(saved):
            if _is_intact(path):
                for damaged in saved[:index]:  # Move it away, so that it is not kept in place of a good one.
                    warnings.warn(f"{damaged} is unreadable; resuming from {path.name}", stacklevel=3)
                    damaged.replace(damaged.with_suffix(".damaged"))
                return path
        if saved:
            raise ValueError(f"no checkpoint in {self._folder} is readable. Remove them to start afresh.")
        return None


def _is_intact(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None  # torch.load does not check the sums.
    except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
        return False


def _write(path: Path, content: dict[str, Any]) -> None:
    temporary = path.with_name(".saving")
    try:
        with temporary.open("wb") as file:
            try:
                torch.save(content, file)
            except RuntimeError as error:  # torch buries a full disk under an error of its own.
                raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
            file.flush()
            os.fsync(file.fileno())
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(temporary):
            raise TypeError(
                f"the checkpoint holds {', '.join(unsafe)}, which could not be loaded safely. "
                "Have state_dict() return tensors and plain Python values."
            )
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _is_sharded(part: Any) -> bool:
    """The classes are known by name, as importing them all takes a second."""
    if isinstance(part, torch.nn.Module):
        pieces = [*part.modules(), *part.parameters(), *part.buffers()]
    elif isinstance(part, torch.optim.Optimizer):
        pieces = [part, *(parameter for each in part.param_groups for parameter in each["params"])]
    else:
        pieces = [part.state_dict()]
        for piece in pieces:
            if isinstance(piece, Mapping):
                pieces.extend(piece.values())
            elif isinstance(piece, list | tuple) and piece and not isinstance(piece[0], int | float):
                pieces.extend(piece)
    return any(kind.__name__ in _SHARDED for each in set(map(type, pieces)) for kind in each.__mro__)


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
        if sized and here[key].shape != saved[key].shape:
            found.append(f"{name}.{key} is {list(saved[key].shape)} there and {list(here[key].shape)} here")
    return sorted(found)
