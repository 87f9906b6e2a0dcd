"""Resume points: the records of the places from which a job's training runs can resume. They lie in the job's folder.

`stopped-N` is written at an interruption. `saved-N` follows a checkpoint of the program's, for use after a crash.
Each has `NAME.json`, and for each rank a file with what the framework's checkpoint lacks.
"""

import functools
import itertools
import os
import pickle
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from orchestrate.integrations import common
from orchestrate.integrations.resume import stored
from orchestrate.integrations.resume.checkpoint_tensors import CheckpointTensors, files_of
from orchestrate.integrations.resume.traits import Traits
from orchestrate.runs import files, upgrade
from orchestrate.training import fingerprints, group, lookups
from orchestrate.training.objects.nodes import Node
from orchestrate.util import environment

INTERRUPTED = "stopped"
PERIODIC = "saved"
_periodic_numbers = itertools.count()


@dataclass(frozen=True)
class ResumePoint:
    """The content of `NAME.json`. The names of the fields are part of the run folder's format."""

    name: str
    identity: Traits
    step: int
    checkpoint: str  # Relative to the job's folder, if it lies inside that.
    first_rank: int  # Ranks that each train a model of their own have records of their own.
    had_twin: bool  # An earlier training of the same attempt had the same identity, seed and data.
    is_programs: bool = False  # The program has saved or named the checkpoint too, so it is not ours to remove.
    origin: str = ""  # The job and the code that wrote it.
    is_in_loop: bool = False
    turn: str | None = None
    seed: int | None = None
    needs_same_paths: bool = False  # An earlier training's data differed from this one's only in such words.
    signature: str | None = None  # The sizes and times of a checkpoint that the program may replace.
    saves: int | None = None  # The length of the job's list of saves at that moment.
    needs: dict[str, str] = field(default_factory=dict)  # Other files that a resume relies on, with their checksums.
    follows: str | None = None  # The record of the same training's last interruption.
    has_rank_files: bool = False  # Without them, `NAME.state` has what all ranks saved, and no fingerprint.

    @property
    def path(self) -> Path:
        return group.job_dir() / self.checkpoint

    @property
    def is_periodic(self) -> bool:
        return self.name.startswith(PERIODIC)

    def file(self, suffix: str) -> Path:
        return group.job_dir() / f"{self.name}.{suffix}"


class Loaded:
    """What this rank has saved with a resume point."""

    def __init__(self, point: ResumePoint, rank: int) -> None:
        self.point = point
        self._rank = rank
        self.checkpoint = CheckpointTensors(point.path)

    @functools.cached_property
    def content(self) -> dict[str, Any]:
        if self.point.has_rank_files:
            return self._read(self._rank)
        return {"framework": upgrade.framework_state(self.point.file("state"), self._rank)}

    def find_tensor(self, node: Node) -> torch.Tensor | None:
        if self._rank and node.checksum in self._of_first_rank:
            return self._of_first_rank[node.checksum]
        return self.checkpoint.find(node)

    @functools.cached_property
    def _of_first_rank(self) -> dict[Any, torch.Tensor]:
        return dict(self._read(0)["live"].objects.tensors)

    def _read(self, rank: int) -> dict[str, Any]:
        path = self.point.file(f"rank{rank}.state")
        try:
            return dict(stored.from_plain(torch.load(path, map_location="cpu", mmap=True, weights_only=False)))
        except (RuntimeError, pickle.UnpicklingError, EOFError, FileNotFoundError) as error:
            raise RuntimeError(
                f"{path} is missing or damaged, so the training cannot resume exactly. Restore it, or remove "
                f"{self.point.file('json').name} to start again. The checkpoint is kept: {self.point.path}"
            ) from error


def write_rank_file(name: str, rank: int, content: dict[str, Any]) -> None:
    """Nothing reads it before the record exists, so it need not appear at once."""
    torch.save(stored.to_plain(content), group.job_dir() / f"{name}.rank{rank}.state")


def free_name(kind: str) -> str:
    """No name is used twice, since a node may remember a removed file as missing."""
    rank, ranks = common.job_position()
    attempt = int(os.environ.get(environment.ATTEMPT, 0))
    if kind == PERIODIC:
        return f"{PERIODIC}-{attempt}-{rank}-{next(_periodic_numbers)}"
    taken = {name.partition(".")[0] for name in files.listing(group.job_dir())}
    names = (f"{INTERRUPTED}-{number}" for number in itertools.count(attempt * ranks + rank, ranks))
    return next(name for name in names if name not in taken)


def recorded() -> tuple[list[ResumePoint], list[Path]]:
    """Return this rank's points, the furthest first, and the checkpoints whose record is lost."""
    folder = group.job_dir()
    found = []
    unrecorded = []
    names = files.listing(folder, rf"({INTERRUPTED}|{PERIODIC})-[0-9-]+\.(json|ckpt|state)")
    for name in sorted({name.partition(".")[0] for name in names}):
        point = files.read_if_whole(ResumePoint, folder / f"{name}.json") if f"{name}.json" in names else None
        if point is None or not (point.has_rank_files or f"{name}.state" in names):
            if f"{name}.ckpt" in names:
                unrecorded.append(folder / f"{name}.ckpt")
        elif point.first_rank == common.job_position()[0]:
            found.append(point)
    return sorted(found, key=lambda point: (-point.step, point.is_periodic)), unrecorded


def relative(checkpoint: Path) -> str:
    for folder in (group.job_dir(), group.job_dir().resolve()):
        if checkpoint.is_relative_to(folder):
            return str(checkpoint.relative_to(folder))
    return str(checkpoint)


def signature_of(checkpoint: Path) -> str:
    stats = [file.stat() for file in files_of(checkpoint)]
    return " ".join(f"{each.st_size}:{int(each.st_mtime * 1000)}" for each in stats)


def checksum_of(file: Path) -> str:
    if lookups.exists(file):
        return fingerprints.of_bytes(files.read_bytes(file))
    return ""


def has_what_it_needs(point: ResumePoint) -> bool:
    return all(checksum_of(group.job_dir() / file) == checksum for file, checksum in point.needs.items())


def is_unchanged(point: ResumePoint) -> bool:
    if not lookups.exists(point.path):
        return False
    return point.signature is None or point.signature == signature_of(point.path)


def retire(point: ResumePoint) -> None:
    point.file("json").unlink(missing_ok=True)
    remove_rank_files(point.name)
    if not is_ours(point):
        return
    if point.path.is_dir():
        shutil.rmtree(point.path, ignore_errors=True)
    else:
        point.path.unlink(missing_ok=True)


def remove_rank_files(name: str) -> None:
    for file in files.listing(group.job_dir(), rf"{name}(\.rank\d+)?\.state"):
        (group.job_dir() / file).unlink(missing_ok=True)


def is_ours(point: ResumePoint) -> bool:
    """Outside the job's folder, a checkpoint may also serve the job that this one's files were copied from."""
    return not (point.is_programs or (os.path.isabs(point.checkpoint) and os.environ.get(environment.PARENT)))
