"""Finds the project's files that may hold secrets: those that git ignores, and those that only their owner can read."""

import os
import stat
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from orchestrate.runs.folder import real
from orchestrate.util.errors import Refused

_READ_BY_OTHERS = stat.S_IRGRP | stat.S_IROTH
_NONE_IGNORED = 1  # `git check-ignore` exits with this.


def mode_of(path: Path, above: Collection[Path]) -> int:
    """Return a file's permissions, less those that its folders take away. The folders `above` do not count."""
    mode = stat.S_IMODE(path.stat().st_mode) & 0o777
    for folder in {*path.parents, *(real(path).parents if path.is_symlink() else ())}.difference(above):
        entered_by = folder.stat().st_mode
        if not entered_by & stat.S_IXGRP:
            mode &= ~stat.S_IRWXG
        if not entered_by & stat.S_IXOTH:
            mode &= ~stat.S_IRWXO
    return mode


def modes(root: Path, paths: Collection[Path]) -> dict[Path, int]:
    above = {root, *root.parents, *real(root / "any").parents}
    return {path: mode_of(path, above) for path in paths}


def is_owners_alone(mode: int) -> bool:
    return not mode & _READ_BY_OTHERS


def private(modes: dict[Path, int]) -> set[Path]:
    """Where most of the code is its owner's alone, as under `umask 077`, that says nothing about a file."""
    closed = {path for path, mode in modes.items() if is_owners_alone(mode)}
    code = [path for path in modes if path.suffix in (".py", ".sh")] or list(modes)
    if 2 * len(closed.intersection(code)) > len(code):
        return set()
    return closed


def ignored(root: Path, paths: Collection[Path]) -> set[Path]:
    """Return the paths that git ignores, each by the rules of the nearest repository."""
    by_repository = defaultdict(list)
    folders = {folder for path in paths for folder in path.parents if root in folder.parents}
    nested = {folder for folder in folders if (folder / ".git").exists()}
    for path in paths:
        by_repository[next((folder for folder in path.parents if folder in nested), root)].append(path)
    return {path for folder, members in by_repository.items() for path in _ignored_in(folder, members)}


def is_in_git(root: Path) -> bool:
    """A repository above the project, which ignores all of it, is not the project's."""
    if (root / ".git").exists():
        return True
    if not any((folder / ".git").exists() for folder in root.parents):
        return False
    return not _git(root, ["check-ignore", "."]).stdout


def _ignored_in(folder: Path, paths: Sequence[Path]) -> list[Path]:
    names = b"".join(b"./" + os.fsencode(path.relative_to(folder)) + b"\0" for path in paths)
    check = ["check-ignore", "-z", "--stdin"]
    done = _git(folder, check, names) if is_in_git(folder) else None
    if done is None or done.returncode > _NONE_IGNORED:  # git refuses another user's repository, for one.
        if not any((above / ".gitignore").exists() for above in {path.parent for path in paths} | {folder}):
            return []
        with tempfile.TemporaryDirectory() as empty:
            _git(folder, ["init", "--bare", "--template=", empty])
            done = _git(folder, [f"--git-dir={empty}", "--work-tree=.", *check], names)
    if done.returncode > _NONE_IGNORED:
        raise Refused(f"git cannot tell which files it ignores: {done.stderr.decode(errors='replace').strip()}")
    return [folder / os.fsdecode(name) for name in done.stdout.split(b"\0") if name]


def _git(folder: Path, arguments: list[str], names: bytes = b"") -> "subprocess.CompletedProcess[bytes]":
    return subprocess.run(["git", "--no-optional-locks", *arguments], cwd=folder, input=names, capture_output=True)
