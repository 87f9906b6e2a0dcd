"""Which code and packages a launch had, so that `diff` and `--into` can say what has changed."""

import hashlib
import os
from pathlib import Path

from orchestrate.job.view.snapshot import WITHHELD
from orchestrate.runs import files, upgrade
from orchestrate.runs.folder import LaunchFolder
from orchestrate.runs.outputs import Outputs
from orchestrate.runs.records import Provenance

MAY_BE_DATA = (".json", ".txt", ".xml")  # A snapshot has these only beside other sources.


def counts_although_withheld(path: Path) -> bool:
    """A withheld file's size and time stand for its content. Ignored data is no part of the code."""
    return not path.name.endswith(MAY_BE_DATA)


def recorded(launch: LaunchFolder) -> Provenance:
    """Where the record is missing, the snapshot gives the checksums."""
    found = files.read_if_whole(Provenance, launch.provenance) or Provenance(checksums(copies(launch)), {})
    if outputs := _outputs_among(launch, [name for name in found.files if name.endswith(MAY_BE_DATA)]):
        return Provenance({name: each for name, each in found.files.items() if name not in outputs}, found.packages)
    return found


def _outputs_among(launch: LaunchFolder, names: list[str]) -> set[str]:
    with_code = launch.with_code() if names else None
    if with_code is None:
        return set()
    project = os.path.realpath(next(iter(with_code.copies())))
    outputs = Outputs(launch.run)
    return {name for name in names if os.path.join(project, name) in outputs}


def copies(launch: LaunchFolder) -> dict[str, Path]:
    """Return the files in the launch's copy of the code. A file that was withheld has its marker."""
    found = {}
    for index, (folder, copy) in enumerate((launch.with_code() or launch).copies().items()):
        for path in (Path(top, name) for top, _, names in os.walk(copy) for name in names):
            original = path.with_name(path.name.removesuffix(WITHHELD))
            is_left_out = original != path and not counts_although_withheld(original)
            if not (is_left_out or path.is_symlink() or path.parent.name == "__pycache__"):
                found[name_of(index, Path(folder).name, original.relative_to(copy))] = path
    return found


def changed(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Return the files that differ, or none if one side is not on record."""
    if not (before and now):
        return []
    names = [
        name for name in before | now if name.endswith(upgrade.ALWAYS_CHECKSUMMED) or (name in before and name in now)
    ]
    return sorted(name for name in names if before.get(name) != now.get(name))


def name_of(index: int, root: str, inside: Path) -> str:
    """The first folder is the project. The others are libraries beside it."""
    return f"{root}/{inside}" if index else str(inside)


def checksums(paths: dict[str, Path]) -> dict[str, str]:
    return {name: checksum(files.read_unnoticed(path)) for name, path in paths.items()}


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
