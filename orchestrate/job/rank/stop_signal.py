"""Remembers how far a stop has got in this rank, for a later fit and for its outcome. It does not import torch."""

import time

_SPREAD_S = 2  # Slurm signals a job's processes one after another, so a helper may die before we are told.
_has_arrived = _is_watched = _was_told = False


def note() -> None:
    global _has_arrived
    _has_arrived = True


def has_arrived() -> bool:
    return _has_arrived


def note_watching(is_watched: bool) -> None:
    global _is_watched
    _is_watched = is_watched


def is_watched() -> bool:
    """Return whether the program, or a framework for it, asks at each step if it should stop."""
    return _is_watched


def note_answer(should_stop: bool) -> bool:
    global _was_told
    _was_told = should_stop
    return should_stop


def was_told() -> bool:
    """Return whether the latest answer to that question was yes."""
    return _was_told


def explains_an_error() -> bool:
    """Return whether a stop is under way. Where the rank listens for one, give the signal a moment to come."""
    deadline = time.monotonic() + _SPREAD_S
    while _is_watched and not _has_arrived and time.monotonic() < deadline:
        time.sleep(0.02)
    return _has_arrived
