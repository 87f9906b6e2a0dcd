"""Checks of a config composed from conf/. Those of other programs are theirs to judge."""

import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError

from orchestrate.errors import Refusal
from orchestrate.plan.explain import located
from orchestrate.plan.invocation import key_of

_KINDS = {bool: ("true or false", (bool,)), int: ("a whole number", (int,)), float: ("a number", (int, float))}
_AT_LEAST = {"data.workers": 0, "data.batch_size": 1, "task.epochs": 0, "task.accumulate": 1}


def check(config: DictConfig, defaults: DictConfig, overrides: list[str], origins: Mapping[str, str]) -> None:
    """`defaults` has the same groups and no values overridden: a value must keep its default's type."""
    for override in overrides:
        key, where = key_of(override), located(override, origins)
        if key in config.hydra.runtime.choices or override.startswith("~"):
            continue
        try:
            value = OmegaConf.select(config, key)
        except InterpolationKeyError as error:
            raise Refusal(f"{where}{override}: {str(error).splitlines()[0]}. Name a key that exists.") from None
        except Exception:  # a resolver that the user's module will register
            continue
        default = OmegaConf.select(defaults, key, throw_on_resolution_failure=False)
        kind, allowed = _KINDS.get(type(default), ("", ()))
        if key == "data.workers":
            kind, allowed = "a whole number, or auto", (str,) if value == "auto" else (int,)
        if allowed and type(value) not in allowed and (value is not None or key in _AT_LEAST):
            raise Refusal(f"{where}{key} is {value!r}. Set it to {kind}.")
        if key in _AT_LEAST and isinstance(value, int) and value < _AT_LEAST[key]:
            raise Refusal(f"{where}{key} is {value}. Set it to {_AT_LEAST[key]} or more.")
    for key, target in targets(config):
        if not _may_exist(target):
            raise Refusal(
                f"{located(key, origins)}{key} is '{target}', but there is no such module here. "
                "Write module.function, with the module in this directory or installed."
            )
    if OmegaConf.select(config, "task._target_") is None:
        raise Refusal("the config has no task._target_. Set it to the function to run, as module.function.")


def targets(config: DictConfig) -> Iterator[tuple[str, str]]:
    def walk(node: Any, path: str) -> Iterator[tuple[str, str]]:
        for key, value in node.items() if isinstance(node, dict) else ():
            if key == "_target_" and "${" not in str(value):
                yield f"{path}{key}", str(value)
            elif f"{path}{key}" != "hydra":
                yield from walk(value, f"{path}{key}.")

    return walk(OmegaConf.to_container(config), "")


def _may_exist(target: str) -> bool:
    """Looks without importing: nothing of the user's runs before a rank has its GPU."""
    top, *rest = target.split(".")
    if not (top and rest):
        return False
    if top in sys.modules:
        return True
    if (spec := find_spec(top)) is None:
        return False
    if spec.origin is None and spec.submodule_search_locations:  # a bare folder has nothing but its files
        return PathFinder.find_spec(rest[0], list(spec.submodule_search_locations)) is not None
    return True
