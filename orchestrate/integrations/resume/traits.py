"""Describes a training run by what can be seen when it starts, so that a later attempt can recognise it.

`Traits` maps the name of each trait, as a warning says it, to a digest, so it holds none of the program's values.
The names and the digests are stored with each resume point: changing one would keep older points from matching.
"""

import dataclasses
import enum
import functools
import hashlib
import itertools
import os
import re
import sys
import traceback
import types
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy
import torch

from orchestrate.training import group
from orchestrate.training.objects import service_addresses
from orchestrate.util import stacks

Traits = dict[str, str]
LINES = "the lines that called it"
RANKS = "its number of ranks"
SHAPES = "the shapes of its weights"
LIMITS = "the Trainer's settings"
FOLDER = "its checkpoint folder"
OPTIMIZER = "its optimizer"
DATA = "its data"
_DEEPEST = 6
_MOST_ITEMS = 1000
_WORD = re.compile(r"[A-Za-z_-]*")  # A text with digits or slashes is often a date, an id or a temporary path.
_OF_A_CLOCK = re.compile(r"time$|(^|_)(time|timestamp|start|started|t0|tic|pid)(_|$)")


def of(parts: Mapping[str, Any]) -> Traits:
    return {name: hashlib.sha256(repr(_plain(value)).encode()).hexdigest()[:16] for name, value in parts.items()}


def differences(one: Traits, other: Traits) -> list[str]:
    """Return the traits that both have, and that differ."""
    return [name for name in one if name in other and one[name] != other[name]]


def program_frames() -> list[types.FrameType]:
    """Return the frames of the program's own code that led here, the innermost first.

    Of a script that is installed as a package, the main module counts.
    """
    main = getattr(sys.modules["__main__"], "__file__", None)
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    return [frame for frame in frames if stacks.is_users(frame.f_code.co_filename) or frame.f_code.co_filename == main]


def calling_lines() -> list[tuple[str, int]]:
    return [(os.path.basename(frame.f_code.co_filename), frame.f_lineno) for frame in program_frames()]


def structure(model: torch.nn.Module) -> list[Any]:
    """Each layer counts with the numbers and words that it holds, such as a dropout rate or the weight of a loss."""
    return [
        (name, type(layer).__name__, settings(layer), shapes(layer.parameters(recurse=False)))
        for name, layer in model.named_modules()
    ]


def settings(owner: object) -> dict[str, Any]:
    """Return an object's public attributes that are numbers or single words."""
    found = {}
    for name, value in _attributes(owner).items():
        if isinstance(value, int | float) or (isinstance(value, str) and _WORD.fullmatch(value)):
            found[name] = value
    return found


def optimizer(made: torch.optim.Optimizer) -> list[Any]:
    groups = [each | {"params": shapes(each["params"])} for each in made.param_groups]
    return [type(made).__name__, groups]


def length(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except (TypeError, NotImplementedError):  # A wrapper may have the method where its stream has no length.
        return None


def _attributes(owner: object) -> dict[str, Any]:
    attributes = getattr(owner, "__dict__", {})
    names = [
        name for name in attributes if not (name.startswith("_") or name == "training" or _OF_A_CLOCK.search(name))
    ]
    return {name: attributes[name] for name in names}


def shapes(parameters: Iterable[torch.Tensor]) -> list[Any]:
    return [None if torch.nn.parameter.is_lazy(each) else tuple(each.shape) for each in parameters]


def as_dict(value: Any) -> Mapping[Any, Any]:
    """Return the entries of a config of any kind, or none of any other value."""
    value = _container(value)
    return value if isinstance(value, Mapping) else {}


def _container(value: Any) -> Any:
    if type(value).__module__.startswith("omegaconf."):  # An interpolation may read the clock, or fail.
        return sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=False)
    if type(value).__name__ == "Namespace" or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        return getattr(value, "__dict__", {})
    return value


def _plain(value: Any, depth: int = 0) -> Any:
    """Return what is the same in every process: no addresses, no order of a set, and no place of the job's folder."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, int | float | bytes):
        return value
    if isinstance(value, str | os.PathLike):
        return service_addresses.portable(str(value)).replace(str(group.job_dir()), "")
    if depth > _DEEPEST:
        return None
    value = _container(value)
    if isinstance(value, Mapping):
        lasting = [(key, item) for key, item in value.items() if not service_addresses.is_port(key, item)]
        return sorted((str(key), repr(_plain(item, depth + 1))) for key, item in lasting)
    if isinstance(value, torch.Tensor | numpy.ndarray | numpy.generic):
        if value.shape == ():
            return value.item()
        return tuple(value.shape)
    if isinstance(value, set | frozenset):
        return sorted(repr(_plain(item, depth + 1)) for item in value)
    if isinstance(value, Sequence):
        return [len(value), *(_plain(item, depth + 1) for item in itertools.islice(value, _MOST_ITEMS))]
    if isinstance(value, functools.partial):  # Hydra makes optimizers and schedulers so.
        return _plain([value.func, value.keywords], depth + 1)
    if isinstance(value, type | types.FunctionType):
        return value.__qualname__
    return type(value).__qualname__
