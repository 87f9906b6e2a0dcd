"""Runs in the guard: finds Triton's cache a folder on this node, where later jobs find it again.

By default the cache is in the home folder, and it breaks when several nodes write it over NFS.
"""

import contextlib
import os
import stat
from collections.abc import Mapping, Sequence

_VARIABLE = "TRITON_CACHE_DIR"
_PARENTS = ("/var/tmp", "/tmp")  # Many sites empty $TMPDIR after each job, and some /tmp too.


def variables(env: Mapping[str, str], for_this_job: str, parents: Sequence[str] = _PARENTS) -> dict[str, str]:
    """Return the variable to set, unless the user has chosen a place. `for_this_job` is the folder of last resort."""
    if _VARIABLE in env or "TRITON_HOME" in env:
        return {}
    for parent in parents:
        folder = os.path.join(parent, f"orchestrate-triton-{os.getuid()}")
        if _make_private(folder):
            return {_VARIABLE: folder}
    return {_VARIABLE: os.path.join(for_this_job, "triton")}


def _make_private(folder: str) -> bool:
    """Triton loads compiled code from its cache, so no other user may have made the folder, or be able to write it."""
    with contextlib.suppress(OSError):
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        found = os.lstat(folder)
        is_ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()
        is_usable = os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & os.ST_NOEXEC
        return is_ours and is_usable and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return False
