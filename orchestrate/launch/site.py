"""`site=NAME` for any program: the launcher settings in the project's conf/site/NAME.yaml, as overrides.

Hydra itself composes that file where it is a config group of the program, as it is for the built-in task.
"""

import re
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrate.launch import sources
from orchestrate.launch.experiment import MAX_BYTES, Line, on_top
from orchestrate.launch.request import Target
from orchestrate.util import system
from orchestrate.util.configs import flatten
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean

_HEADER = re.compile(r"(?m)^#\s*@package\s+hydra\.launcher\s*$")
_IN_A_DEFAULTS_LIST = re.compile(r"(?m)^\s*-\s*((override|optional)\s+)?site\s*:")


def expanded(lines: list[Line], typed: list[str], target: Target) -> tuple[list[Line], list[str]]:
    """Return the experiment file's lines and the typed overrides, with the site's settings below both."""
    everything = [*(line.override for line in lines), *typed]
    chosen = [found[1] for found in (re.fullmatch(r"site=([\w.-]+)", each) for each in everything) if found]
    path = _file(chosen[-1], target) if chosen else None
    if path is None:
        return lines, typed
    others = [line for line in lines if not line.override.startswith("site=")]
    settings = [Line(f"++hydra.launcher.{key}={_written(value)}", str(path)) for key, value in _read(path).items()]
    return on_top(settings, others), [each for each in typed if not each.startswith("site=")]


def _file(name: str, target: Target) -> Path | None:
    """Return None where the override is left to Hydra."""
    built_in = system.installed_package().parent / "conf"
    added = target.hydra_flags.get("config-dir")
    folders = [Path("conf"), sources.project_of(Path.cwd()) / "conf"]
    if target.is_script:
        folders = [*([Path(str(added))] if added else []), *folders, built_in]
    paths = [folder / "site" / f"{name}.yaml" for folder in folders]
    path = next((path for path in paths if path.is_file()), None)
    if path is None and target.is_script:
        nearest = did_you_mean(name, (each.stem for folder in folders for each in folder.glob("site/*.yaml")))
        raise Refused(f"there is no conf/site/{name}.yaml.{nearest} On a cluster, `init --site` writes a site file.")
    if path is None or target.is_script:
        return path
    if target.is_built_in:
        is_composed = added or "config-path" in target.hydra_flags or path.parents[1].resolve() == built_in
        return None if is_composed else path
    is_composed = any(_IN_A_DEFAULTS_LIST.search(_text(each)) for each in path.parents[1].glob("*.yaml"))
    return path if _HEADER.search(_text(path)) and not is_composed else None


def _text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(MAX_BYTES)
    except UnicodeDecodeError:
        raise Refused(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise Refused(f"{path} is over 1 MB, the limit for a site file. Is it the right file?")
    try:
        values = OmegaConf.to_container(OmegaConf.create(_text(path)))
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise Refused(f"{path} is not a valid config: {' '.join(str(error).split())[:400]}") from None
    if not isinstance(values, dict) or "defaults" in values:
        raise Refused(f"{path} must hold only launcher settings, as in `partition: gpu`.")
    return flatten(values)


def _written(value: Any) -> str:
    """Return the value in Hydra's override grammar. An interpolation stays one."""
    if isinstance(value, str):
        return QuotedString(value, Quote.single).with_quotes()
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return "null" if value is None else str(value)
