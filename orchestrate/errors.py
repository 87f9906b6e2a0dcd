"""Refusals: bad usage or config, reported in a few lines with exit status 2."""

import contextlib
import sys
from collections.abc import Iterator


class Refusal(Exception):
    """The message names the cause and the fix."""


@contextlib.contextmanager
def exit_on_refusal() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        print(f"error: {refusal}", file=sys.stderr)
        raise SystemExit(2) from None
