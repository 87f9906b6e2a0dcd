"""Collects this process's reasons not to trust the job's result or its logs. They become the verdict's warnings."""

import sys

_caveats: set[str] = set()


def add(*texts: str) -> None:
    _caveats.update(texts)


def withdraw(*texts: str) -> None:
    _caveats.difference_update(texts)


def so_far() -> list[str]:
    return sorted(_caveats)


def warn(text: str) -> None:
    """Show it once now, and keep it for the attempt's verdict."""
    if text not in so_far():
        add(text)
        print(f"warning: {text}", file=sys.stderr)
