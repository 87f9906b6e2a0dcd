"""Looks for files that may not exist yet.

NFS remembers for 30 s and more that a name was missing, and so hides the file that another node then makes. Opening,
listing or resolving a path asks for each of its names, so each must first have shown in the listing above it.
"""

import os
from pathlib import Path

from orchestrate.runs import files
from orchestrate.training import group


def exists(name: os.PathLike[str]) -> bool:
    path = Path(name).absolute()
    if path == path.parent or group.job_dir().is_relative_to(path):
        return True
    if not exists(path.parent):
        return False
    try:
        return path.name == ".." or files.is_listed(path)
    except PermissionError:  # Many sites let users enter a folder that they may not list.
        return path.exists()


def listing(folder: Path, pattern: str = "(?s).+") -> list[str]:
    if not exists(folder):
        return []
    return files.listing(folder, pattern)
