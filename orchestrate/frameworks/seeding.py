"""Tells a seed that the program has set from the one that torch draws for each process. It does not import torch."""

import sys

_unseeded: list[int] = []


def note_unseeded() -> None:
    """Call it once torch is imported, before the program can seed it."""
    _unseeded.append(sys.modules["torch"].initial_seed())


def programs_seed() -> int | None:
    seed: int = sys.modules["torch"].initial_seed()
    return None if seed in _unseeded else seed
