"""Turns Hydra's errors into refusals that name the override, where it was written, and the nearest match."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from orchestrate.util.configs import key_of
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean

CONFIG_ERRORS = (HydraException, OmegaConfBaseException, YAMLError, OverflowError)  # The last is from 10**400.


def refusal(
    error: Exception, overrides: Sequence[str], compose: Callable[[list[str]], Any], origins: Mapping[str, str]
) -> Refused:
    """`compose` tries other overrides: the culprit is the one without which this error goes away."""
    message = _words(error)
    for culprit in sorted(overrides, key=lambda override: key_of(override) not in message):
        config = None
        try:
            config = compose([override for override in overrides if override is not culprit])
        except CONFIG_ERRORS as other:
            if _words(other) == message:
                continue
        return Refused(located(culprit, origins) + _advice(culprit, error, config))
    return Refused(message)


def located(override: str, origins: Mapping[str, str]) -> str:
    return f"{origins[key]}: " if (key := key_of(override)) in origins else ""


def _words(error: BaseException) -> str:
    lines = [str(error).partition("Config search path")[0].strip()]
    if isinstance(error.__cause__, OmegaConfBaseException):
        lines.append(str(error.__cause__).partition("\n")[0])
    return ": ".join(filter(None, lines))


def _advice(override: str, error: Exception, config: Any) -> str:
    key = key_of(override)
    value = override.partition("=")[2]
    message = _words(error)
    if options := getattr(error, "options", None):
        return f"'{value}' is not an option of {key}.{did_you_mean(value, options)} Choose from: {', '.join(options)}."
    if re.match(r"Could not override '[^']*'\.\s+To append to your config use", message):
        if key == "site":
            return "site=NAME takes conf/site/NAME.yaml, which must begin with `# @package hydra.launcher`."
        keys = [*_keys(OmegaConf.to_container(config)), *config.hydra.runtime.choices] if config else []
        same_end = [known for known in keys if known.endswith(f".{key}")]
        nearest = f" Did you mean '{same_end[0]}'?" if same_end else did_you_mean(key, keys)
        return f"the config has no setting '{key}'.{nearest} To add it, write +{override}"
    return message if key in message else f"{override}: {message}"


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    for name, value in node.items() if isinstance(node, dict) else ():
        yield f"{prefix}{name}"
        yield from _keys(value, f"{prefix}{name}.")
