"""Checks of a config composed from conf/. Those of other programs are theirs to judge."""

from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError

from orchestrate.launch import lookup
from orchestrate.launch.explain import located
from orchestrate.util.configs import key_of
from orchestrate.util.errors import Refused

_KINDS = {bool: ("true or false", (bool,)), int: ("a whole number", (int,)), float: ("a number", (int, float))}
_AT_LEAST = {"data.workers": 0, "data.batch_size": 1, "task.epochs": 0, "task.accumulate": 1}


def check(
    config: DictConfig, values: dict[str, Any], defaults: DictConfig, overrides: list[str], origins: Mapping[str, str]
) -> None:
    """`values` is the config as plain data. `defaults` has only its groups: a value must keep its default's type."""
    for override in overrides:
        key = key_of(override)
        where = located(override, origins)
        if key in config.hydra.runtime.choices or override.startswith("~"):
            continue
        try:
            value = OmegaConf.select(config, key)
        except InterpolationKeyError as error:
            raise Refused(f"{where}{override}: {str(error).splitlines()[0]}. Name a setting that exists.") from None
        except Exception:  # The value needs a resolver that the user's module will register.
            continue
        default = OmegaConf.select(defaults, key, throw_on_resolution_failure=False)
        kind, allowed = _KINDS.get(type(default), ("", ()))
        if key == "data.workers":
            kind = "a whole number, or auto"
            allowed = (str,) if value == "auto" else (int,)
        if allowed and type(value) not in allowed and (value is not None or key in _AT_LEAST):
            raise Refused(f"{where}{key} is {value!r}. Set it to {kind}.")
        if key in _AT_LEAST and isinstance(value, int) and value < _AT_LEAST[key]:
            raise Refused(f"{where}{key} is {value}. Set it to {_AT_LEAST[key]} or more.")
    for key, target in targets(values):
        if target == MISSING:
            raise Refused(f"{key} has no value in the job [{' '.join(overrides)}]. Set it, as module.name.")
        if problem := lookup.problem_with(target):
            raise Refused(f"{located(key, origins)}{key} is '{target}', but {problem}")
    for key in ("shape", "classes"):
        needed = _group(values, "model").get(key) == f"${{data.{key}}}"
        if needed and _group(values, "data").get(key) == MISSING:
            raise Refused("this model needs data.shape and data.classes. Set them, as in data.shape=[3,32,32].")
    if OmegaConf.select(config, "task._target_") is None:
        raise Refused("the config has no task._target_. Set it to the function to run, as module.function.")


def _group(values: dict[str, Any], name: str) -> Any:
    return values[name] if isinstance(values.get(name), dict) else {}


def targets(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    def walk(node: Any, path: str) -> Iterator[tuple[str, str]]:
        for key, value in node.items() if isinstance(node, dict) else ():
            if key == "_target_" and "${" not in str(value):
                yield f"{path}{key}", str(value)
            else:
                yield from walk(value, f"{path}{key}.")

    return walk(values, "")
