"""The files of `Checkpoints`: atomic writes, which one is the latest, and which may go. Rank 0 runs this."""

import os
import pickle
import re
import shutil
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

BEST = "best.pt"
SHARDS = "shards-"


def commit(folder: Path, content: dict[str, Any], is_best: bool, keep: int) -> None:
    """Write the file that makes a checkpoint exist. Its shards, if it has any, are whole by now."""
    path = folder / f"step-{content['step']:09}.pt"
    folder.mkdir(parents=True, exist_ok=True)
    if "shards" in content:
        _sync(folder / content["shards"])
        content["shard_sizes"] = {file.name: file.stat().st_size for file in (folder / content["shards"]).iterdir()}
    if is_best:  # This comes first, or a kill in between would leave a best score without its weights.
        _write(folder / BEST, content)
    _write(path, content)
    saved = _saved(folder)
    # Checkpoints of later steps are from a past that the program has left, so no resume may find them.
    for later in reversed(saved[: saved.index(path)]):  # The highest goes last, in case we are killed meanwhile.
        later.replace(later.with_suffix(".abandoned"))
    for old in [*_saved(folder), *sorted(folder.glob("step-*.abandoned"), reverse=True)][keep:]:
        old.unlink()
    _remove_unused_shards(folder)


def _remove_unused_shards(folder: Path) -> None:
    """A user's renamed copy of a checkpoint keeps its shards too."""
    if shards := [path for path in folder.glob(f"{SHARDS}*") if re.fullmatch(rf"{SHARDS}\d+-[0-9a-f]{{8}}", path.name)]:
        used = {_peek(path).get("shards") for path in folder.iterdir() if path.suffix in (".pt", ".abandoned")}
        for path in shards:
            if path.name not in used:
                shutil.rmtree(path, ignore_errors=True)


def best_score(folder: Path) -> float | None:
    return _peek(folder / BEST).get("best")


def latest_readable(folder: Path) -> Path | None:
    saved = _saved(folder)
    for index, path in enumerate(saved):
        if _is_intact(path):
            for damaged in saved[:index]:  # Move it away, so that it is not kept in place of a good one.
                warnings.warn(f"{damaged} is unreadable; resuming from {path.name}", stacklevel=3)
                damaged.replace(damaged.with_suffix(".damaged"))
            return path
    if saved:
        raise ValueError(f"no checkpoint in {folder} is readable. Remove them to start afresh.")
    return None


def _saved(folder: Path) -> list[Path]:
    """Return the checkpoints, the highest step first."""
    steps = {p: int(m[1]) for p in folder.glob("step-*.pt") if (m := re.fullmatch(r"step-(\d+)\.pt", p.name))}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def _peek(path: Path) -> dict[str, Any]:
    """Return a checkpoint's content without its tensors, or nothing if the file is not one."""
    try:
        content = torch.load(path, map_location="meta", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        return {}
    return content if isinstance(content, dict) else {}


def _is_intact(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not check the sums.
                return False
        content = _peek(path)
        sizes = content.get("shard_sizes", {}).items()
        return all((path.parent / content["shards"] / name).stat().st_size == size for name, size in sizes)
    except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError, FileNotFoundError):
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
    _sync(path.parent)


def _sync(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
