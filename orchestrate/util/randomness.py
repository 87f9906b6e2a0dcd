"""The global random generators: torch's, numpy's and Python's."""

import hashlib
import marshal
import random
from collections.abc import Sequence
from typing import Any

import numpy
import torch

GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator, torch.Generator)


def is_global(generator: object) -> bool:
    pythons, numpys = (getattr(each, "__self__", None) for each in (random.random, numpy.random.rand))
    return generator is torch.default_generator or generator is pythons or generator is numpys


def derive(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


def seed(value: int) -> None:
    """Seed the three generators of the CPU."""
    seed_each([value] * 3)


def seed_each(values: Sequence[int]) -> None:
    torch.default_generator.manual_seed(values[0])
    numpy.random.seed(values[1] % 2**32)
    random.seed(values[2])


def fingerprints() -> list[int]:
    """Return a number for each generator's state, without drawing. Ranks whose states agree get the same."""
    torchs, numpys, pythons = _cpu_states()
    return [derive(torchs.numpy().tobytes()), derive(numpys[1].tobytes(), numpys[2]), derive(pythons)]


class Private:
    """Generators that stand in for the global ones within each `with` block, and continue from block to block."""

    def __init__(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        self._own: tuple[Any, ...] | None = None

    def __enter__(self) -> None:
        self._programs = _cpu_states()
        if self._own is None:
            seed_each(self._seeds)
        else:
            _set_cpu_states(self._own)

    def __exit__(self, *_: object) -> None:
        self._own = _cpu_states()
        _set_cpu_states(self._programs)


def seeded(value: int) -> Private:
    """The program's own streams continue after the `with` block as if it had not run."""
    return Private([value] * 3)


def _cpu_states() -> tuple[Any, ...]:
    return torch.get_rng_state(), numpy.random.get_state(), random.getstate()


def _set_cpu_states(states: tuple[Any, ...]) -> None:
    torch.set_rng_state(states[0])
    numpy.random.set_state(states[1])
    random.setstate(states[2])


def cpu_states() -> list[bytes]:
    """Return the three generators' states in a form that is small, and quick to compare."""
    torchs, (name, keys, *rest), pythons = _cpu_states()
    return [torchs.numpy().tobytes(), marshal.dumps((name, keys.tobytes(), *rest), 2), marshal.dumps(pythons, 2)]


def set_cpu_states(states: Sequence[bytes | None]) -> None:
    """A generator whose state is None is left as it is."""
    torchs, numpys, pythons = states
    if torchs:
        torch.set_rng_state(torch.frombuffer(bytearray(torchs), dtype=torch.uint8))
    if numpys:
        name, keys, position, has_gauss, gauss = marshal.loads(numpys)
        numpy.random.set_state((name, numpy.frombuffer(keys, numpy.uint32), position, has_gauss, gauss))
    if pythons:
        random.setstate(marshal.loads(pythons))


def get_state() -> dict[str, Any]:
    """Return the generators' states, in types that `weights_only` can load."""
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
