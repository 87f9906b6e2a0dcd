"""Deals one order of items out to the ranks. These functions are pure.

A step takes the next `batch_size * world_size` items, and rank r every r-th of them. So one global batch
size gives the same steps at any world size, and a count of items says where a pass stands.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def steps(order: Iterable[T], batch_size: int, world_size: int, even: bool, drop_last: bool) -> Iterator[list[T]]:
    """Yield the items of each step, for all ranks together. With `even`, no rank is ever left without one."""
    items, size = iter(order), batch_size * world_size
    step = list(itertools.islice(items, size))
    while step:
        following = list(itertools.islice(items, size))
        short = world_size - len(following)
        if even and following and short > 0 and batch_size > 1 and not drop_last:
            step, following = step[:-short], step[-short:] + following
        elif drop_last and len(step) < size:
            return
        if len(step) >= world_size or not even:
            yield step
        step = following


def count_steps(items: int, batch_size: int, rank: int, world_size: int, even: bool, drop_last: bool) -> int:
    """Return how many of those steps have something for this rank."""
    full, rest = divmod(items, batch_size * world_size)
    if drop_last or rest == 0:
        return full
    if even:  # A short last step borrows items from the one before it, or is dropped.
        return full + (rest >= world_size or (full > 0 and batch_size > 1))
    return full + (rest > rank)
