"""The global random generators: torch's, numpy's and Python's."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch


def derive(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


def seed(value: int) -> None:
    """Those of the CPU only."""
    torch.default_generator.manual_seed(value)
    numpy.random.seed(value % 2**32)
    random.seed(value)


@contextlib.contextmanager
def seeded(value: int) -> Iterator[None]:
    """The program's own streams go on afterwards as if the block had not run."""
    before = torch.get_rng_state(), numpy.random.get_state(), random.getstate()
    seed(value)
    try:
        yield
    finally:
        torch.set_rng_state(before[0])
        numpy.random.set_state(before[1])
        random.setstate(before[2])


def get_state() -> dict[str, Any]:
    """In types that `weights_only` can load."""
    name, keys, *rest = numpy.random.get_state()
    state = {"torch": torch.get_rng_state(), "numpy": (name, numpy.asarray(keys).tolist(), *rest)}
    cuda = {"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}
    return {**state, **cuda, "python": random.getstate()}


def set_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    numpy.random.set_state(state["numpy"])
    random.setstate(state["python"])
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])
