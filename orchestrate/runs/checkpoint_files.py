"""Tells what a file in a checkpoint folder is, without torch. Pruning and `clean` delete only by its answers.

A file that cannot be read raises OSError, which proves nothing about it. The callers then keep everything.
"""

import errno
import io
import os
import pickle
import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrate.runs.folder import real

DEFAULT_FOLDER = "checkpoints"
BEST = "best.pt"
_STEP_NAME = re.compile(r"step-(\d{9,})(\.pt|(\.\d+)?\.abandoned)")
_SHARDS_NAME = r"shards-[\d.e+]+-[0-9a-f]{8}"  # Released versions put a float step in it as it was.
_IN_SHARDS = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?")
_OUR_KEYS = {"format", "step", "best", "parts", "random"}
_SEARCHED_BYTES = 64 << 20  # torch puts the pickle first, and it is far smaller than this.


@dataclass(frozen=True)
class Header:
    """A checkpoint says this about itself."""

    step: int
    best: float | None
    folder: str | None  # Where the checkpoint was written, if it says. A relative path starts at its job's folder.
    shards: str | None
    shard_sizes: dict[str, int]
    job: str | None  # The job with this key has written it. It is None outside a launch.
    series: dict[str, int]  # Each `Checkpoints` that has saved this step, with its `keep`. Older ones do not say.
    is_finite: bool  # The weights have no NaN and no infinity. Older ones are taken to be so.


def step_name(step: int) -> str:
    return f"step-{step:09}.pt"


def is_step_name(name: str) -> bool:
    return bool(_STEP_NAME.fullmatch(name))


def new_shards_name(step: int) -> str:
    return f"shards-{step:09}-{os.urandom(4).hex()}"


def header(path: Path) -> Header | None:
    """Return None for a file that `Checkpoints` did not write, or that is damaged."""
    content = _outline(path)
    if not (isinstance(content, dict) and content.keys() >= _OUR_KEYS):
        return None
    return header_of(content)


def header_of(content: dict[str, Any]) -> Header:
    return Header(
        step=content["step"],
        best=content["best"],
        folder=content.get("folder"),
        shards=content.get("shards"),
        shard_sizes=content.get("shard_sizes", {}),
        job=content.get("job"),
        series=content.get("series", {}),
        is_finite=content.get("finite", True),
    )


def last_finite(steps: dict[Path, Header]) -> Path | None:
    """Return the one of `own_steps` that a diverged training can go back to. Nothing may remove it."""
    return next((path for path, said in steps.items() if said.is_finite and path.suffix == ".pt"), None)


def own_steps(folder: Path) -> dict[Path, Header]:
    """Return the checkpoints that still have the names that we gave them, the highest step first."""
    found = {}
    for path in folder.iterdir():
        match = _STEP_NAME.fullmatch(path.name)
        if match and not path.is_symlink() and (said := header(path)) and said.step == int(match[1]):
            found[path] = said
    return dict(sorted(found.items(), key=lambda item: item[1].step, reverse=True))


def is_intact(path: Path) -> bool:
    """Check the sums, which torch.load does not, and the sizes of the shards."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                return False
        if (said := header(path)) is None:
            return True  # Loading it will say what it is.
        shards = real(path).parent / (said.shards or "")
        return all((shards / name).stat().st_size == size for name, size in said.shard_sizes.items())
    except FileNotFoundError:
        return False
    except Exception as error:  # Damaged bytes make zipfile raise almost anything.
        _raise_if_unread(error)
        return False


def is_linked(path: Path, targets: Iterable[Path]) -> bool:
    """Return whether a link leads to the checkpoint or the shards, or did before the checkpoint was set aside."""
    path = real(path)
    before = path.with_name(path.name.partition(".")[0] + ".pt")
    return any(target == before or target.is_relative_to(path) for target in targets)


def link_targets(paths: Iterable[Path]) -> set[Path]:
    return {real(path) for path in paths if path.is_symlink()}


def own_shards(folder: Path) -> list[Path]:
    """Return the folders of shards that hold nothing but what we wrote."""
    named = [path for path in folder.iterdir() if re.fullmatch(_SHARDS_NAME, path.name)]
    folders = [path for path in named if path.is_dir() and not path.is_symlink()]
    return sorted(path for path in folders if all(map(_IN_SHARDS.fullmatch, os.listdir(path))))


def shards_needed_by(paths: Iterable[Path]) -> set[str]:
    """Return the shards that any of these files names, whatever it is called, and even if it is cut short."""
    needed = set()
    for path in paths:
        if said := header(path):
            needed.add(said.shards or "")
        elif path.is_file():
            with path.open("rb") as file:
                head = file.read(_SEARCHED_BYTES) if file.read(2) == b"PK" else b""
            needed.update(name.decode() for name in re.findall(_SHARDS_NAME.encode(), head))
    return needed


def _outline(path: Path) -> Any:
    """Return the plain values in a file of `torch.save`, or None for any other file."""
    if not path.is_file():
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            pickled = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        return _PlainValues(io.BytesIO(pickled)).load()
    except Exception as error:
        _raise_if_unread(error)
        return None


def _raise_if_unread(error: Exception) -> None:
    """zipfile reports some failed reads as a bad archive, and a bad offset as an OSError."""
    for each in (error, error.__context__ if isinstance(error, zipfile.BadZipFile) else None):
        if isinstance(each, OSError) and each.errno not in (None, errno.EINVAL):
            raise each from None


class _Blank(dict[Any, Any]):
    """A stand-in for every object that a pickle would build."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: object) -> None:
        super().__init__()

    def __call__(self, *_: object) -> "_Blank":
        return self

    __setstate__ = append = extend = add = __call__


class _PlainValues(pickle.Unpickler):
    """Imports and calls nothing that the file names, so it is safe on anyone's file."""

    def find_class(self, module: str, name: str) -> type:
        return _Blank

    def persistent_load(self, pid: object) -> None:
        return None
