"""What makes a job the job that it is: its program, its services' commands, and its config, unresolved."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrate.runs import files, upgrade
from orchestrate.runs.folder import RunFolder, real, shown
from orchestrate.runs.records import Identity, Job, Program
from orchestrate.util.configs import flatten
from orchestrate.util.words import short

UNSET = "(not set)"
_MOST_SHOWN = 8
_CHOICE = re.compile(r"runtime\.choices[.\[]?([\w/@.-]*)")


def of(config: Any, values: Any, program: Program, continued: str | None = None) -> Identity:
    """`config` is the job's as Hydra has composed it, and `values` is that as plain data, without `hydra`."""
    from omegaconf import OmegaConf

    env = OmegaConf.to_container(config.hydra.job.env_set)
    found = replace(of_values(values, env, program), continued=continued, services=_commands(config.hydra.launcher))
    named = _groups_read(found)
    if not named:
        return found
    choices = {}
    for group, option in config.hydra.runtime.choices.items():
        is_read = group in named or ("" in named and not group.startswith("hydra/"))
        if is_read and option is not None:
            choices[group] = option
    return replace(found, choices=choices)


def _commands(launcher: Any) -> dict[str, Any]:
    """A service is a program of the job, and a result depends on it as on a script's arguments."""
    from omegaconf import DictConfig, OmegaConf

    services = launcher.get("services") if launcher else None
    if not (services and isinstance(services, DictConfig)):
        return {}
    given: Any = OmegaConf.to_container(services)
    return {name: each.get("command") if isinstance(each, dict) else each for name, each in given.items() if each}


def of_values(values: Any, env: Any, program: Program) -> Identity:
    values, env = json.loads(json.dumps([values, env], default=str))
    arguments = program.argv if program.kind == "script" else program.arguments
    return Identity(values, env, program_name(program), arguments)


def _groups_read(identity: Identity) -> set[str]:
    """Two options of a group may have equal files, and differ only in their names. An empty name means all groups."""
    return set(_CHOICE.findall(json.dumps([identity.config, identity.env, identity.arguments])))


def program_name(program: Program) -> str:
    """Return a name that two programs share just when they are the same file or module, as seen from here.

    If the folder that a launch was made from is gone, the project is taken to have moved to this one.
    """
    if program.kind == "function":
        return ""
    home = real(program.cwd)
    has_moved = not home.exists()
    if not os.path.isabs(program.target):
        return program.target if has_moved or home == Path.cwd() else f"{program.target} in {shown(home)}"
    path = real(program.real_target or program.target)
    return str(path.relative_to(home)) if has_moved and path.is_relative_to(home) else shown(path)


def stored(run: RunFolder, job: Job) -> Identity | None:
    """Return the job's identity, if it is on record. Its program is named anew, as that depends on where we are."""
    found = files.read_if_whole(Identity, run.job_identity(job.number))
    program = files.read_if_whole(Program, run.launch(job.launch).record)
    return replace(found, program=program_name(program)) if found and program else found


def recorded(run: RunFolder, job: Job) -> Identity:
    """Unlike `stored`, this may unpickle the job's config."""
    return stored(run, job) or _from_pickle(run, job)


def to_compare(run: RunFolder, job: Job) -> Identity:
    """Return the recorded identity, with the options of the groups that its config reads."""
    identity = recorded(run, job)
    if identity.choices is None and _groups_read(identity):
        return replace(identity, choices=_from_pickle(run, job).choices)
    return identity


def _from_pickle(run: RunFolder, job: Job) -> Identity:
    from omegaconf import OmegaConf

    config = upgrade.config_from_pickle(run, job)
    values: Any = OmegaConf.to_container(config, enum_to_str=True)
    del values["hydra"]
    return of(config, values, run.launch(job.launch).program())


def flat(identity: Identity) -> dict[str, Any]:
    """Return one value for each dotted key. A key that conf/ has gained is left out while it has its neutral value."""
    found = flatten(identity.config) | {f"hydra.job.env_set.{name}": value for name, value in identity.env.items()}
    for name in found:
        if name.endswith("._target_"):
            found[name] = upgrade.current_name(str(found[name]))
    found |= {"the program": identity.program, "the script's arguments": identity.arguments}
    found |= {f"hydra.launcher.services.{name}.command": command for name, command in identity.services.items()}
    found["--continue"] = identity.continued
    return {name: value for name, value in found.items() if upgrade.ADDED_TO_CONF.get(name, UNSET) != value}


def key(identity: Identity) -> str:
    """Return a text that is equal for two jobs just when they are the same job."""
    return json.dumps(_compared(identity), sort_keys=True)


def _compared(identity: Identity) -> dict[str, Any]:
    return flat(identity) | {f"the option of {group}": option for group, option in (identity.choices or {}).items()}


def pairs(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return both values of each flat key that differs."""
    found = {}
    for name in old | new:
        if repr(old.get(name, UNSET)) != repr(new.get(name, UNSET)):
            default = upgrade.ADDED_TO_CONF.get(name, UNSET)
            found[name] = old.get(name, default), new.get(name, default)
    return found


def differences(before: Identity, now: Identity) -> list[str]:
    """Return a line for each key that differs."""
    found = pairs(_compared(before), _compared(now))
    lines = [f"{name}: {in_words(old)} there, {in_words(new)} here" for name, (old, new) in found.items()]
    if len(lines) > _MOST_SHOWN:
        return [*lines[:_MOST_SHOWN], f"and {len(lines) - _MOST_SHOWN} more"]
    return lines


def in_words(value: Any) -> str:
    if value is UNSET:
        return "not set"
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 100 else short(value, 100)
