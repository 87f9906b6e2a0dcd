"""Refusals: bad usage or config, reported in a few lines with exit status 2."""

import contextlib
import difflib
import sys
from collections.abc import Iterable, Iterator


class Refusal(Exception):
    """The message names the cause and the fix."""


@contextlib.contextmanager
def exit_on_refusal() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        print(f"error: {refusal}", file=sys.stderr)
        raise SystemExit(2) from None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
