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
            name = name_of(index, Path(folder).name, str(path.relative_to(copy)))
            if name and not path.is_symlink():
                found[name] = path
    return found


def changed(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Return the files that differ, or none if one side is not on record."""
    if not (before and now):
        return []
    names = [
        name for name in before | now if name.endswith(upgrade.ALWAYS_CHECKSUMMED) or (name in before and name in now)
    ]
    return sorted(name for name in names if before.get(name) != now.get(name))


def name_of(index: int, root: str, inside: str) -> str | None:
    """Return the name under which a file of a snapshot is on record, or None if it is no part of the code.

    The first root is the project, and the others are libraries beside it. The marker of a withheld file stands for
    that file, unless it may be ignored data.
    """
    original = inside.removesuffix(WITHHELD)
    is_ignored_data = original != inside and original.endswith(MAY_BE_DATA)
    if is_ignored_data or os.path.basename(os.path.dirname(inside)) == "__pycache__":
        return None
    return f"{root}/{original}" if index else original


def checksums(paths: dict[str, Path]) -> dict[str, str]:
    return {name: checksum(files.read_unnoticed(path)) for name, path in paths.items()}


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
