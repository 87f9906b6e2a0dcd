"""A submission's own copy of this package, which an upgrade or an edit cannot reach while its jobs wait.

All processes that work for a submission run the version that made it, so their messages are free to change.
"""

import functools
import hashlib
import os
import shutil
import sys
import uuid
from pathlib import Path

from orchestrate.runs import files
from orchestrate.runs.folder import MARKER, RunFolder
from orchestrate.util.system import PACKAGE

_COPIED = (".py", f".{sys.implementation.cache_tag}.pyc", ".in", ".csv.gz", ".txt")
_SOURCE = "source.txt"  # Beside a copy: where the package is installed.


def make(run: RunFolder) -> Path:
    """Return the folder of the run's copy of the package that this process runs."""
    if PACKAGE.parents[1] == run.own_copies:
        return PACKAGE
    place = run.own_copies / _fingerprint()
    run.own_copies.mkdir(exist_ok=True)
    if not files.is_listed(place):
        unfinished = place.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            _copy(unfinished / PACKAGE.name)
            (unfinished / _SOURCE).write_bytes(os.fsencode(installed()))
            unfinished.rename(place)
        except OSError:
            shutil.rmtree(unfinished, ignore_errors=True)
            if not files.is_listed(place):  # Otherwise another command has just made it.
                raise
    return place / PACKAGE.name


def installed() -> Path:
    """Return where the package is installed, also in a process that runs a copy."""
    if PACKAGE.parents[2:] and PACKAGE.parents[2].name == MARKER:
        return Path(os.fsdecode((PACKAGE.parent / _SOURCE).read_bytes()))
    return PACKAGE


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


def _copy(target: Path) -> None:
    for folder in {os.path.dirname(name) for name in _files()}:
        os.makedirs(os.path.normpath(target / folder), exist_ok=True)
    for name in _files():
        source = os.path.join(PACKAGE, name)
        copy = os.path.join(target, name)
        shutil.copyfile(source, copy)
        if name.endswith(".py"):  # A compiled file counts only while its source has the same time.
            found = os.stat(source)
            os.utime(copy, ns=(found.st_atime_ns, found.st_mtime_ns))
