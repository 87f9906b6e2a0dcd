"""Refusals: bad usage or config, reported in a few lines with exit status 2."""

import contextlib
import errno
import sys
from collections.abc import Iterator

from orchestrate.words import plain


class Refusal(Exception):
    """The message names the cause and the fix."""


def refusal_of(error: OSError) -> Refusal:
    """Add the fix to an error of the file system, where its cause is known."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Refusal(f"{error}. Free some space, or set hydra.sweep.dir to a folder on another disk.")
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return Refusal(f"{error}. Is it another user's, or on a read-only disk?")
    return Refusal(str(error))


@contextlib.contextmanager
def exit_on_refusal() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        print("error:", "\n".join(map(plain, str(refusal).expandtabs().split("\n"))), file=sys.stderr)
        raise SystemExit(2) from None
