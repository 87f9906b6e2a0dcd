"""Finds a project's code and configs among its data, outputs and environments, and tells which are private."""

import functools
import itertools
import os
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

from orchestrate.job.view.snapshot import CODE
from orchestrate.runs import files, find
from orchestrate.runs.folder import MARKER, real
from orchestrate.runs.provenance import MAY_BE_DATA

_SCRIPTS = (".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".mk", "Makefile", ".pl", ".lua", ".R", ".jl")
_CONFIGS = (".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet", ".libsonnet", ".json5", ".j2", ".jinja", ".jinja2")
_COMPILED_AT_RUN_TIME = (".pyx", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".cuh")
_MARK_A_FOLDER = (*CODE, *_SCRIPTS, *_CONFIGS, *_COMPILED_AT_RUN_TIME)
_SMALL = 256 * 1024  # A larger file is data, unless it is Python or YAML.
_NEVER = {"__pycache__", "node_modules", "site-packages"}
_OUTPUTS = {"outputs", "multirun", "wandb", "lightning_logs", "mlruns"}
_CONFIG_FOLDERS = {"conf", "confs", "config", "configs", "cfg", "cfgs", "params", "hparams", "settings", "bin"}
_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")
_SIGNS_OF_OTHER_THINGS = {*_ENVIRONMENTS, MARKER, ".hydra", "multirun.yaml"}
_LOOK_AT_MOST = 2000  # A folder with no source among this many entries counts as data.


def project_of(folder: Path) -> Path:
    above = itertools.takewhile(lambda path: path != Path.home(), [folder, *folder.parents])
    return next(filter(find.is_project, above), folder)


def is_installed(folder: Path) -> bool:
    """Return whether the folder holds installed packages, or Python's own library."""
    return bool(_NEVER.intersection(folder.parts)) or (folder / "os.py").exists()


def under(root: Path, also: Collection[Path] = (), skipped: Collection[Path] = ()) -> Iterator[Path]:
    """Yield the sources, the files in `also` unless they are installed ones, and each link to a folder of code."""
    own = [file for file in also if not _is_in_an_environment(file, root)]
    return _walk(root, {each for file in own for each in (file, *file.parents)}, skipped)


def _is_in_an_environment(file: Path, root: Path) -> bool:
    """A virtual environment may lie within the project. On the way to one of its files, we would copy them all."""
    folders = [folder for folder in file.parents if root in folder.parents]
    return any(folder.name in _NEVER or (folder / sign).exists() for folder in folders for sign in _ENVIRONMENTS)


def is_compiled(path: Path) -> bool:
    """Such a file is code, but is too large to copy, and is of no use on another machine."""
    return path.suffix == ".so" or (not path.suffix and _head(path) == b"\x7fELF")


def _walk(folder: Path, wanted: set[Path], skipped: Collection[Path]) -> Iterator[Path]:
    with os.scandir(folder) as listing:
        entries = list(listing)
    for entry in entries:
        path = folder / entry.name
        if entry.is_dir(follow_symlinks=False):
            if path in wanted or (path not in skipped and _may_hold_code(path) and _has_source(path)):
                yield from _walk(path, wanted, skipped)
        elif entry.is_symlink() and os.path.isdir(path):
            if _may_hold_code(path) and (path.name in _CONFIG_FOLDERS or _has_python(path)):
                yield path
        elif (path in wanted or _is_source(entry)) and os.path.isfile(path) and os.access(path, os.R_OK):
            yield path


def _is_source(entry: os.DirEntry[str]) -> bool:
    name = entry.name
    if name.endswith((*CODE, ".so", ".env")):
        return True
    path = Path(entry.path)
    if not (name.endswith(_MARK_A_FOLDER + MAY_BE_DATA) or "." not in name) or not os.path.isfile(path):
        return False
    if "." in name or name == "Makefile":
        return entry.stat().st_size <= _SMALL
    is_script = entry.stat().st_size <= _SMALL and _head(path).startswith(b"#!")
    return is_script or (os.access(path, os.X_OK) and is_compiled(path))


def _head(path: Path) -> bytes:
    """Return the first bytes of an executable file."""
    return files.read_unnoticed(path, most=4) if os.access(path, os.X_OK | os.R_OK) else b""


def _may_hold_code(folder: Path) -> bool:
    if folder.name.startswith(".") or folder.name in _NEVER or not os.access(folder, os.R_OK | os.X_OK):
        return False
    if folder.name in _OUTPUTS and not (folder / "__init__.py").exists():
        return False
    return not any(os.path.exists(os.path.join(folder, sign)) for sign in _SIGNS_OF_OTHER_THINGS)


def _has_python(folder: Path) -> bool:
    """A link mostly leads to data, which may come with a script or a YAML file. So this asks for more."""
    with os.scandir(folder) as entries:
        names = [entry.name for entry in itertools.islice(entries, _LOOK_AT_MOST)]
    return "__init__.py" in names or 2 * sum(name.endswith(".py") for name in names) > len(names)


def _has_source(folder: Path) -> bool:
    """Breadth first, and only so far: a data set may have millions of files."""
    if (folder / "__init__.py").exists() or _CONFIG_FOLDERS & {folder.name, folder.parent.name}:
        return True
    folders = [folder]
    left = _LOOK_AT_MOST
    for each in folders:
        with os.scandir(each) as entries:
            for entry in entries:
                if entry.name.endswith(_MARK_A_FOLDER):
                    return True
                left -= 1
                if left == 0:
                    return False
                if entry.is_dir(follow_symlinks=False) and _may_hold_code(Path(entry.path)):
                    folders.append(Path(entry.path))
    return False


def mode_of(path: Path, above: Collection[Path]) -> int:
    """Return a file's permissions, less those that its folders take away. The folders `above` do not count."""
    return _modes([path], above)[path]


def modes(root: Path, paths: Collection[Path]) -> dict[Path, int]:
    return _modes(paths, above={root, *root.parents, *real(root / "any").parents})


def _modes(paths: Collection[Path], above: Collection[Path]) -> dict[Path, int]:
    @functools.cache
    def let_through_by(folder: str) -> int:
        allowed = 0o777
        for each in {Path(folder), *Path(folder).parents}.difference(above):
            entered_by = each.stat().st_mode
            if not entered_by & stat.S_IXGRP:
                allowed &= ~stat.S_IRWXG
            if not entered_by & stat.S_IXOTH:
                allowed &= ~stat.S_IRWXO
        return allowed

    found = {}
    for path in paths:
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            mode = path.stat().st_mode & let_through_by(os.path.dirname(real(path)))
        found[path] = mode & let_through_by(os.path.dirname(path))
    return found


def private(modes: dict[Path, int]) -> set[Path]:
    """Where most of the code is its owner's alone, as under `umask 077`, that says nothing about a file."""
    closed = {path for path, mode in modes.items() if files.is_owners_alone(mode)}
    code = [path for path in modes if path.suffix in (".py", ".sh")] or list(modes)
    if 2 * len(closed.intersection(code)) > len(code):
        return set()
    return closed
