"""Records which code and packages a launch had, so that `diff` and `--into` can say what has changed."""

import contextlib
import hashlib
import os
from pathlib import Path

from orchestrate.plan import snapshot, sources
from orchestrate.rank.view.snapshot import WITHHELD, stamp
from orchestrate.runs import files
from orchestrate.runs.folder import LaunchFolder
from orchestrate.runs.outputs import Outputs
from orchestrate.runs.records import Program, Provenance
from orchestrate.util.errors import Refused

# Every release has recorded these. Any other file is compared only where both sides have it.
_ALWAYS_RECORDED = (".py", ".yaml", ".yml", ".gin", ".sh", ".pyx", ".c", ".cpp", ".cu", ".h", ".cuh")


def of_todays_code(program: Program, max_mb: float, wanted: snapshot.Wanted) -> dict[str, str]:
    """Return the checksums that a snapshot would have. Where none can be taken, only the program counts."""
    with contextlib.suppress(Refused, OSError):
        found = {}
        for index, (root, contents) in enumerate(
            snapshot.survey(program, max_mb, wanted, must_fit=False).roots.items()
        ):
            for path in contents.copied:
                found[_name(index, root.name, path.relative_to(root))] = _checksum(files.read_unnoticed(path))
            for path in filter(_counts_although_withheld, contents.withheld):
                found[_name(index, root.name, path.relative_to(root))] = _checksum(stamp(str(path)).encode())
        return found
    return checksums({os.path.basename(program.target): Path(program.target)} if os.path.isfile(program.target) else {})


def _counts_although_withheld(path: Path) -> bool:
    """Its size and time stand for its content. Ignored data is no part of the code."""
    return not path.name.endswith(sources.MAY_BE_DATA)


def recorded(launch: LaunchFolder) -> Provenance:
    """An older run has no record of its packages, and of its code only if it has a snapshot."""
    found = files.read_if_whole(Provenance, launch.provenance) or Provenance(checksums(copies(launch)), {})
    if outputs := _outputs_among(launch, [name for name in found.files if name.endswith(sources.MAY_BE_DATA)]):
        return Provenance({name: each for name, each in found.files.items() if name not in outputs}, found.packages)
    return found


def _outputs_among(launch: LaunchFolder, names: list[str]) -> set[str]:
    with_code = launch.with_code() if names else None
    if with_code is None:
        return set()
    project, outputs = os.path.realpath(next(iter(with_code.copies()))), Outputs(launch.run)
    return {name for name in names if os.path.join(project, name) in outputs}


def copies(launch: LaunchFolder) -> dict[str, Path]:
    """Return the files in the launch's copy of the code. A file that was withheld has its marker."""
    found = {}
    for index, (folder, copy) in enumerate((launch.with_code() or launch).copies().items()):
        for path in (Path(top, name) for top, _, names in os.walk(copy) for name in names):
            original = path.with_name(path.name.removesuffix(WITHHELD))
            is_left_out = original != path and not _counts_although_withheld(original)
            if not (is_left_out or path.is_symlink() or path.parent.name == "__pycache__"):
                found[_name(index, Path(folder).name, original.relative_to(copy))] = path
    return found


def changed(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Return the files that differ, or none if one side is not on record."""
    if not (before and now):
        return []
    names = [name for name in before | now if name.endswith(_ALWAYS_RECORDED) or (name in before and name in now)]
    return sorted(name for name in names if before.get(name) != now.get(name))


def _name(index: int, root: str, inside: Path) -> str:
    """The first folder is the project. The others are libraries beside it."""
    return f"{root}/{inside}" if index else str(inside)


def checksums(paths: dict[str, Path]) -> dict[str, str]:
    return {name: _checksum(files.read_unnoticed(path)) for name, path in paths.items()}


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
