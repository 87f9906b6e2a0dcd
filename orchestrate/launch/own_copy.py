"""A submission's own copy of this package, which an upgrade or an edit cannot reach while its jobs wait.

All processes that work for a submission run the version that made it, so their messages are free to change.
Clusters limit the number of files, so the runs of one directory share theirs through hard links.
"""

import contextlib
import functools
import hashlib
import os
import shutil
import sys
import uuid
from pathlib import Path

from orchestrate.runs import files, find
from orchestrate.runs.folder import RunFolder
from orchestrate.util.system import PACKAGE, SOURCE_OF_COPY, installed_package

_COPIED = (".py", f".{sys.implementation.cache_tag}.pyc", ".in", ".csv.gz", ".txt")


def make(run: RunFolder) -> Path:
    """Return the folder of the run's copy of the package that this process runs."""
    if PACKAGE.parents[1] == run.own_copies:
        return PACKAGE
    place = run.own_copies / _fingerprint()
    run.own_copies.mkdir(exist_ok=True)
    if not files.is_listed(place):
        unfinished = place.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            _copy(unfinished / PACKAGE.name, _latest_copy())
            (unfinished / SOURCE_OF_COPY).write_bytes(os.fsencode(installed_package()))
            unfinished.rename(place)
            _note_latest_copy(place / PACKAGE.name)
        except OSError:
            shutil.rmtree(unfinished, ignore_errors=True)
            if not files.is_listed(place):  # Otherwise another command has just made it.
                raise
    return place / PACKAGE.name


@functools.cache
def _files() -> list[str]:
    """Compiled files come along, or each job would compile the package anew."""
    found = []
    for top, _, names in os.walk(PACKAGE):
        folder = os.path.relpath(top, PACKAGE)
        found += [os.path.join(folder, name) for name in names if name.endswith(_COPIED)]
    return sorted(found)


@functools.cache
def _fingerprint() -> str:
    sources = [name for name in _files() if not name.endswith(".pyc")]
    stats = [os.stat(PACKAGE / name) for name in sources]
    facts = [sources, [(each.st_size, each.st_mtime_ns) for each in stats], str(PACKAGE)]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _pointer() -> Path:
    return find.state_of(Path.cwd()).with_suffix(".copy")


def _latest_copy() -> Path | None:
    """Return the copy that was last made from this directory, if it is of the same version."""
    with contextlib.suppress(OSError):
        latest = Path(os.fsdecode(_pointer().read_bytes()))
        if latest.parent.name == _fingerprint() and latest.stat().st_uid == os.geteuid():
            return latest
    return None


def _note_latest_copy(copy: Path) -> None:
    with contextlib.suppress(OSError):  # There is no writable home.
        files.write_bytes(_pointer(), os.fsencode(copy))


def _copy(target: Path, twin: Path | None) -> None:
    for folder in {os.path.dirname(name) for name in _files()}:
        os.makedirs(os.path.normpath(target / folder), exist_ok=True)
    for name in _files():
        source = os.path.join(PACKAGE, name)
        copy = os.path.join(target, name)
        if twin:
            with contextlib.suppress(OSError):  # The twin is on another disk, or is being removed.
                os.link(os.path.join(twin, name), copy)
                continue
        shutil.copyfile(source, copy)
        if name.endswith(".py"):  # A compiled file counts only while its source has the same time.
            found = os.stat(source)
            os.utime(copy, ns=(found.st_atime_ns, found.st_mtime_ns))
