"""The files of `Checkpoints`: atomic writes, which one is the latest, and which may go. Rank 0 runs this."""

import contextlib
import itertools
import os
import shutil
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from orchestrate.runs import checkpoint_files, files
from orchestrate.runs.checkpoint_files import BEST, Header
from orchestrate.training import lookups
from orchestrate.util import environment


def commit(folder: Path, content: dict[str, Any], is_best: bool) -> None:
    """Write the file that makes a checkpoint exist. Its shards, if it has any, are whole by now."""
    path = folder / checkpoint_files.step_name(content["step"])
    folder.mkdir(parents=True, exist_ok=True)
    if "shards" in content:
        _sync(folder / content["shards"])
        content["shard_sizes"] = {file.name: file.stat().st_size for file in (folder / content["shards"]).iterdir()}
    series = content["series"]
    if is_best:  # The best comes first, or a kill in between would leave a best score without its weights.
        _write(folder / BEST, content)
    _write(path, content | {"series": _series_of(path) | series})
    saved = _saved(folder)
    # Checkpoints of later steps are from a past that the program has left, so no resume may find them.
    for later in reversed(saved[: saved.index(path)]):  # The highest goes last, in case we are killed meanwhile.
        _set_aside(later, ".abandoned")
    try:
        _prune(folder, series, content["folder"])
    except OSError as error:
        warnings.warn(f"older checkpoints in {folder} are kept for now: {error}", stacklevel=2)


def _series_of(path: Path) -> dict[str, int]:
    """A save that replaces the same step of another `Checkpoints` must last as long as that would have."""
    with contextlib.suppress(OSError):  # The file is then set aside.
        if files.is_listed(path):
            header = checkpoint_files.header(path)
            if header:
                return header.series
    return {}


def is_another_jobs(header: Header, place: str) -> bool:
    """`place` is the file's folder, as a checkpoint names it. What `--continue` has copied is the new job's own."""
    may_be_a_copy = environment.PARENT in os.environ and not os.path.isabs(place)
    own = os.environ.get(environment.JOB_KEY)
    return bool(own and header.job and header.job != own and not may_be_a_copy)


def is_of_a_sibling(header: Header, place: str) -> bool:
    """Return whether another job of this job's own run has written it."""
    own_run = os.environ.get(environment.JOB_KEY, "").rpartition("/")[0]
    return is_another_jobs(header, place) and str(header.job).rpartition("/")[0] == own_run


def _prune(folder: Path, series: dict[str, int], place: str) -> None:
    """Remove the checkpoints that this job wrote here and no series keeps, and the shards that no file names.

    The last one with finite weights stays, and so does what a link here leads to.
    """
    linked = checkpoint_files.link_targets(folder.iterdir())
    own = {}
    for path, header in checkpoint_files.own_steps(folder).items():
        if header.folder in (None, place) and not is_another_jobs(header, place):
            own[path] = header
    last_finite = checkpoint_files.last_finite(own)
    newer: Counter[str] = Counter()
    for path in sorted(own, key=lambda path: path.suffix != ".pt"):  # The abandoned ones count last.
        keeps = own[path].series or series
        is_kept = any(newer[name] < keep for name, keep in keeps.items())
        newer.update(keeps.keys())
        if not (is_kept or path == last_finite or checkpoint_files.is_linked(path, linked)):
            path.unlink()
    shards = checkpoint_files.own_shards(folder)
    if shards:
        needed = checkpoint_files.shards_needed_by(folder.iterdir())
        for path in shards:
            if path.name not in needed and not checkpoint_files.is_linked(path, linked):
                shutil.rmtree(path)


def best_score(folder: Path) -> float | None:
    if not lookups.exists(folder / BEST):
        return None
    header = checkpoint_files.header(folder / BEST)
    return header.best if header else None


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
    paths = [folder / name for name in lookups.listing(folder, r"step-\d+\.pt")]
    return sorted(paths, key=lambda path: int(path.stem.removeprefix("step-")), reverse=True)


def _set_aside(path: Path, suffix: str) -> Path:
    """Give the file a name that nothing else has."""
    names = (path.with_suffix(f".{number}{suffix}" if number > 1 else suffix) for number in itertools.count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def _why_kept(path: Path, new: dict[str, Any]) -> str | None:
    """Say why the file that is in the way of a new checkpoint must not be replaced."""
    try:
        header = checkpoint_files.header(path)
    except OSError:
        return "could not be read"
    if header is None or path.name not in (BEST, checkpoint_files.step_name(header.step)):
        return "was not a checkpoint of that name"
    if is_another_jobs(header, new["folder"]):
        return "was another job's"
    if path.name == BEST and header.best is not None and header.best > new["best"]:
        return "had a higher score, from a training that load() has not resumed"
    return None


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
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(temporary)
        if unsafe:
            raise TypeError(
                f"the checkpoint holds {', '.join(unsafe)}, which could not be loaded safely. "
                "Have state_dict() return tensors and plain Python values."
            )
        if os.path.lexists(path):
            why = _why_kept(path, content)
            if why:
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
