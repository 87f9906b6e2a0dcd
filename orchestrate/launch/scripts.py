"""Finds the mistakes by which a script's sweep would run one training twice, or all into one folder."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from orchestrate.util.configs import key_of

_NAMES_THE_JOB = {"job_dir", "runtime.output_dir", "job.num", "job.id", "sweep.subdir", "job.override_dirname"}


def warnings(arguments: list[str], config: DictConfig, overrides: Sequence[str], is_sweep: bool) -> Iterator[str]:
    values: Any = OmegaConf.to_container(config)
    used = _references([arguments, values["hydra"]["launcher"], values["hydra"]["job"]["env_set"]], values)
    for key in map(key_of, overrides):
        path = key.rpartition("@")[2].replace("/", ".")
        if not any(f"{name}.".startswith(f"{path}.") or path.startswith(f"{name}.") for name in used):
            yield f"warning: the script never gets {key}. Put '${{{key}}}' among its arguments, after --"
    if is_sweep and not used & _NAMES_THE_JOB:
        yield (
            "warning: all jobs share the working directory, and may overwrite each other's files. "
            "Give the script '${job_dir}' as its output folder"
        )


def from_environment(config: DictConfig) -> list[str]:
    """Return the names in `env_set` whose values take something from the environment, through whatever keys."""
    raw: Any = OmegaConf.to_container(config.hydra.job.env_set)
    if not any("${" in str(value) for value in raw.values()):
        return []
    values: Any = OmegaConf.to_container(config)
    return [name for name, value in raw.items() if _references(value, values) & {"oc.env", "env"}]


def written_from_environment(config: DictConfig) -> str | None:
    """Return a key through which a value from the environment, and so perhaps a secret, gets into a run's files."""
    if OmegaConf.to_container(config.hydra.job)["env_copy"]:  # type: ignore[call-overload, index]
        return "hydra.job.env_copy"
    launcher: Any = OmegaConf.to_container(config.hydra.launcher)
    for key in ("setup", "notify", "wrapper", "srun_args", "services"):
        if "${" in str(launcher.get(key)):
            values: Any = OmegaConf.to_container(config)
            if _references(launcher[key], values) & {"oc.env", "env"}:
                return f"hydra.launcher.{key}"
    return None


def _references(start: Any, values: dict[str, Any]) -> set[str]:
    """Return every key that the interpolations in `start` may lead to."""
    found: set[str] = set()
    nodes = [start]
    for node in nodes:
        if isinstance(node, dict | list):
            nodes += node.values() if isinstance(node, dict) else node
        elif isinstance(node, str):
            for inside in re.findall(r"(?<!\\)\$\{(.*?)\}(?![^${]*\})", node):
                names = {name.strip(".") for name in re.findall(r"[\w.-]+", inside)} - found
                found |= names
                nodes += [_select(values, name) for name in names]
    return found


def _select(values: Any, key: str) -> Any:
    for name in key.split("."):
        values = values.get(name) if isinstance(values, dict) and name != "hydra" else None
    return values
