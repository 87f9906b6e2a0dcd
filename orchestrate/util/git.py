"""What git says of a project: its commit, and the files that it ignores."""

import functools
import os
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrate.util.errors import Refused

_NONE_IGNORED = 1  # `git check-ignore` exits with this.


class Status(NamedTuple):
    commit: str | None  # None before the first commit.
    is_dirty: bool


def run(
    folder: Path, arguments: list[str], stdin: bytes = b"", timeout_s: float | None = None
) -> "subprocess.CompletedProcess[bytes]":
    command = ["git", "--no-optional-locks", *arguments]
    return subprocess.run(command, cwd=folder, input=stdin, capture_output=True, timeout=timeout_s)


def status(folder: Path, timeout_s: float | None = None) -> Status:
    """Our own outputs do not make a repository dirty. Raise CalledProcessError if git cannot tell."""
    arguments = ["status", "--porcelain=v2", "--branch", "--", ":/", ":!outputs", ":!multirun"]
    done = run(folder, arguments, timeout_s=timeout_s)
    done.check_returncode()
    lines = done.stdout.splitlines()
    commit = lines[0].split()[-1].decode()
    is_dirty = any(not line.startswith(b"#") for line in lines)
    return Status(None if commit == "(initial)" else commit, is_dirty)


def ignored(root: Path, paths: Collection[Path]) -> set[Path]:
    """Return the paths that git ignores, each by the rules of the nearest repository."""
    by_repository = defaultdict(list)

    @functools.cache
    def repository_of(name: str) -> Path:
        folder = Path(name)
        if root not in folder.parents:
            return root
        return folder if (folder / ".git").exists() else repository_of(str(folder.parent))

    for path in paths:
        by_repository[repository_of(os.path.dirname(path))].append(path)
    return {path for folder, members in by_repository.items() for path in _ignored_in(folder, members)}


def is_in_git(root: Path) -> bool:
    """A repository above the project, which ignores all of it, is not the project's."""
    if (root / ".git").exists():
        return True
    if not any((folder / ".git").exists() for folder in root.parents):
        return False
    return not run(root, ["check-ignore", "."]).stdout


def _ignored_in(folder: Path, paths: Sequence[Path]) -> list[Path]:
    depth = len(folder.parts)
    names = os.fsencode("".join(f"./{'/'.join(path.parts[depth:])}\0" for path in paths))
    check = ["check-ignore", "-z", "--stdin"]
    done = run(folder, check, names) if is_in_git(folder) else None
    if done is None or done.returncode > _NONE_IGNORED:  # git refuses another user's repository, for one.
        if not any((above / ".gitignore").exists() for above in {path.parent for path in paths} | {folder}):
            return []
        with tempfile.TemporaryDirectory() as empty:
            run(folder, ["init", "--bare", "--template=", empty])
            done = run(folder, [f"--git-dir={empty}", "--work-tree=.", *check], names)
    if done.returncode > _NONE_IGNORED:
        raise Refused(f"git cannot tell which files it ignores: {done.stderr.decode(errors='replace').strip()}")
    return [folder / os.fsdecode(name) for name in done.stdout.split(b"\0") if name]
