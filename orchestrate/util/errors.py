"""Refusals: bad usage or config, reported in a few lines with exit status 2."""

import contextlib
import errno
import sys
from collections.abc import Iterator

from orchestrate.util import interrupts
from orchestrate.util.words import plain


class Refused(Exception):
    """Bad usage or config, for which the command exits with 2. The message names the cause and the fix."""


class RefusedExit(SystemExit):
    """The command ends with status 2, and has printed this message."""

    def __init__(self, message: str) -> None:
        super().__init__(2)
        self.message = message


def refusal_of(error: OSError) -> Refused:
    """Add the fix to an error of the file system, where its cause is known."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Refused(f"{error}. Free some space, or set hydra.sweep.dir to a folder on another disk.")
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return Refused(f"{error}. Is it another user's, or on a read-only disk?")
    return Refused(str(error))


@contextlib.contextmanager
def exit_on_refusal(*, os_errors: bool = True) -> Iterator[None]:
    """End the command with the status that it promises. Hydra would print a traceback, and exit with 1.

    Around the user's own code, `os_errors` is false: such an error is then the program's, and needs its traceback.
    """
    try:
        try:
            yield
        except OSError as error:
            if isinstance(error, BrokenPipeError) or not os_errors:
                raise
            raise refusal_of(error) from None
        except Exception:
            interrupts.raise_if_noted()  # A library has turned a Ctrl-C into an error of its own.
            raise
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except Refused as refusal:
        message = "\n".join(map(plain, str(refusal).expandtabs().split("\n")))
        print("error:", message, file=sys.stderr)
        raise RefusedExit(message) from None
