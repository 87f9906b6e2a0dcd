"""The points of a basic sweep, counted before they are expanded."""

import math
from decimal import Decimal
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from omegaconf import DictConfig, OmegaConf

from orchestrate.launch.hydra import hydra_hooks
from orchestrate.util.errors import Refused


def parsed(config: DictConfig, config_loader: Any) -> list[Override]:
    """Return the sweep's overrides: those in the config, and those that were typed."""
    params = [f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()]
    typed: Any = OmegaConf.to_container(config.hydra.overrides.task, resolve=False)
    return OverridesParser.create(config_loader).parse_overrides([*params, *typed])


def points(config: DictConfig, config_loader: Any, limit: int, times: int = 1) -> list[list[str]]:
    """The sweep will be made so many `times`, once for each parent."""
    overrides = parsed(config, config_loader)
    count = times * math.prod({override.get_key_element(): count_of(override) for override in overrides}.values())
    if count > limit:
        raise Refused(f"the sweep has {count:,} jobs, over the limit of {limit:,}. Raise hydra.launcher.max_jobs.")
    if count == 0:
        empty = next(override.input_line for override in overrides if count_of(override) == 0)
        raise Refused(f"'{empty}' has no values, so the sweep has no jobs. Give it at least one.")
    return hydra_hooks.expand(overrides)


def count_of(override: Override) -> int:
    if not override.is_sweep_override():
        return 1
    if not override.is_discrete_sweep():
        raise Refused(f"'{override.input_line}' is an interval, which needs --search, or a sweeper such as Optuna's.")
    if isinstance(sweep := override.value(), RangeSweep):
        if not sweep.step:
            raise Refused(f"'{override.input_line}' has a step of 0. Give it another.")
        start, stop, step = (Decimal(str(number or 0)) for number in (sweep.start, sweep.stop, sweep.step))
        try:
            return max(0, math.ceil((stop - start) / step))
        except (ArithmeticError, ValueError):
            raise Refused(f"'{override.input_line:.80}' has no end. Give it finite bounds.") from None
    return sum(1 for _ in override.sweep_string_iterator())
