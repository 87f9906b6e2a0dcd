"""The files of `Checkpoints`: atomic writes, which one is the latest, and which may go. Rank 0 runs this."""

import itertools
import os
import re
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch

from orchestrate.runs import checkpoint_files
from orchestrate.runs.checkpoint_files import BEST, Header
from orchestrate.util import environment


def commit(folder: Path, content: dict[str, Any], is_best: bool, keep: int, takes_over: bool = False) -> None:
    """Write the file that makes a checkpoint exist. Its shards, if it has any, are whole by now.

    A job that `takes_over` treats the checkpoints of other jobs in the folder as its own.
    """
    path = folder / checkpoint_files.step_name(content["step"])
    folder.mkdir(parents=True, exist_ok=True)
    if "shards" in content:
        _sync(folder / content["shards"])
        content["shard_sizes"] = {file.name: file.stat().st_size for file in (folder / content["shards"]).iterdir()}
    if is_best:  # This comes first, or a kill in between would leave a best score without its weights.
        _write(folder / BEST, content, takes_over)
    _write(path, content, takes_over)
    saved = _saved(folder)
    # Checkpoints of later steps are from a past that the program has left, so no resume may find them.
    for later in reversed(saved[: saved.index(path)]):  # The highest goes last, in case we are killed meanwhile.
        _set_aside(later, ".abandoned")
    try:
        _prune(folder, keep, content["folder"], takes_over)
    except OSError as error:
        warnings.warn(f"older checkpoints in {folder} are kept for now: {error}", stacklevel=2)


def is_another_jobs(said: Header, place: str) -> bool:
    """`place` is the file's folder, as a checkpoint names it. What `--continue` has copied is the new job's own."""
    may_be_a_copy = environment.PARENT in os.environ and not os.path.isabs(place)
    own = os.environ.get(environment.JOB_KEY)
    return bool(own and said.job and said.job != own and not may_be_a_copy)


def _prune(folder: Path, keep: int, place: str, takes_over: bool) -> None:
    """Remove the older checkpoints that this job wrote here, and the shards that no file names.

    What a link here leads to stays.
    """
    linked, steps = checkpoint_files.link_targets(folder.iterdir()), checkpoint_files.own_steps(folder)
    written_here = {path: said for path, said in steps.items() if said.folder in (None, place)}
    own = [path for path, said in written_here.items() if takes_over or not is_another_jobs(said, place)]
    abandoned_last = sorted(own, key=lambda path: path.suffix != ".pt")
    for old in abandoned_last[keep:]:
        if not checkpoint_files.is_linked(old, linked):
            old.unlink()
    if shards := checkpoint_files.own_shards(folder):
        needed = checkpoint_files.shards_needed_by(folder.iterdir())
        for path in shards:
            if path.name not in needed and not checkpoint_files.is_linked(path, linked):
                shutil.rmtree(path)


def best_score(folder: Path) -> float | None:
    said = checkpoint_files.header(folder / BEST)
    return said.best if said else None


def latest_readable(folder: Path) -> Path | None:
    saved = _saved(folder)
    for index, path in enumerate(saved):
        if checkpoint_files.is_intact(path):
            for damaged in saved[:index]:  # Move it away, so that it is not kept in place of a good one.
                warnings.warn(f"{damaged} is unreadable; resuming from {path.name}", stacklevel=3)
                _set_aside(damaged, ".damaged")
            return path
    if saved:
        raise ValueError(f"no checkpoint in {folder} is readable. Remove them to start afresh.")
    return None


def _saved(folder: Path) -> list[Path]:
    """Return the files that a resume would choose from, the highest step first."""
    paths = list(folder.iterdir()) if folder.is_dir() else []  # `glob` would take a failed listing for an empty one.
    steps = {path: int(match[1]) for path in paths if (match := re.fullmatch(r"step-(\d+)\.pt", path.name))}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def _set_aside(path: Path, suffix: str) -> Path:
    """Give the file a name that nothing else has."""
    names = (path.with_suffix(f".{number}{suffix}" if number > 1 else suffix) for number in itertools.count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def _why_kept(path: Path, new: dict[str, Any], takes_over: bool) -> str | None:
    """Say why the file that is in the way of a new checkpoint must not be replaced."""
    try:
        said = checkpoint_files.header(path)
    except OSError:
        return "could not be read"
    if said is None or path.name not in (BEST, checkpoint_files.step_name(said.step)):
        return "was not a checkpoint of that name"
    if is_another_jobs(said, new["folder"]) and not takes_over:
        return "was another job's"
    if path.name == BEST and said.best is not None and said.best > new["best"]:
        return "had a higher score, from a training that load() has not gone on from"
    return None


def _write(path: Path, content: dict[str, Any], takes_over: bool) -> None:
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
        if os.path.lexists(path) and (why := _why_kept(path, content, takes_over)):
            warnings.warn(f"{path} {why}, and is now {_set_aside(path, '.kept').name}", stacklevel=2)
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
