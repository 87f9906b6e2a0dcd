"""What the frameworks' patches share: the ranks that train together, and ways to wrap and name objects."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """The ranks that take part in one training run: all of the job's, or this one alone."""

    rank: int
    size: int

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_first(self, value: T) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]


@contextlib.contextmanager
def shadowed(instance: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Wrap one object's method for a while, above any override of a subclass. The wrapper gets the method first."""
    own = vars(instance).get(name)
    setattr(instance, name, functools.partial(wrapper, getattr(instance, name)))
    try:
        yield
    finally:
        delattr(instance, name)
        if own:
            setattr(instance, name, own)


def inherits(value: Any, class_names: Container[str], package: str | tuple[str, ...] = "") -> bool:
    """The classes are known by name, as they move between a library's versions and may be slow to import."""
    return any(base.__name__ in class_names and base.__module__.startswith(package) for base in type(value).__mro__)


def numbered(prefix: str, objects: Iterable[Any]) -> dict[str, Any]:
    """Name each object for its class, and number those that share one."""
    found: dict[str, Any] = {}
    for each in objects:
        name = f"{prefix} {type(each).__name__}"
        count = sum(known.partition("#")[0] == name for known in found)
        found[f"{name}#{count + 1}" if count else name] = each
    return found


def job_position() -> tuple[int, int]:
    """Return this rank's number and the number of the job's ranks."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@functools.cache
def announce(framework: str) -> None:
    if job_position()[0] == 0:
        text = "saves when the job is interrupted, and its metrics are recorded"
        print(f"{framework} {text} (hydra.launcher.frameworks=false turns that off)", file=sys.stderr)


def has_announced() -> bool:
    """Return whether a framework's metrics are being recorded."""
    return announce.cache_info().currsize > 0
