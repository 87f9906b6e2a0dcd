"""What makes a job the job that it is: its composed config, unresolved and without the launcher's keys."""

import json
import pickle
import re
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig, OmegaConf

from orchestrate import compat
from orchestrate.hydra import omegaconf_hooks
from orchestrate.runs import files
from orchestrate.runs.flat_config import UNSET, flat, program_name, stored
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Identity, Job, Program
from orchestrate.util.words import short

_MOST_SHOWN = 8
_CHOICE = re.compile(r"runtime\.choices[.\[]?([\w/@.-]*)")


def of(config: DictConfig, program: Program, continued: str | None = None) -> Identity:
    values, env = values_of(config), OmegaConf.to_container(config.hydra.job.env_set)
    found = replace(of_values(values, env, program), continued=continued)
    if not _reads_choices(found):
        return found
    chosen = {group: option for group, option in config.hydra.runtime.choices.items() if option is not None}
    named = set(_CHOICE.findall(_text_of(found)))  # An empty name means all groups.
    read = [group for group in chosen if group in named or ("" in named and not group.startswith("hydra/"))]
    return replace(found, choices={group: chosen[group] for group in read})


def _reads_choices(identity: Identity) -> bool:
    """Two options of a group may have equal files, and differ only in the name that the program is given."""
    return bool(_CHOICE.search(_text_of(identity)))


def _text_of(identity: Identity) -> str:
    return json.dumps([identity.config, identity.env, identity.arguments])


def _compared(identity: Identity) -> dict[str, Any]:
    return flat(identity) | {f"the option of {group}": option for group, option in (identity.choices or {}).items()}


def values_of(config: DictConfig) -> Any:
    return {key: omegaconf_hooks.raw(config, key) for key in config if key != "hydra"}


def of_values(values: Any, env: Any, program: Program) -> Identity:
    values, env = json.loads(json.dumps([values, env], default=str))
    return Identity(values, env, program_name(program), program.argv if program.kind == "script" else program.arguments)


def key(identity: Identity) -> str:
    """Return a text that is equal for two jobs just when they are the same job."""
    return json.dumps(_compared(identity), sort_keys=True)


def recorded(run: RunFolder, job: Job) -> Identity:
    return stored(run, job) or _from_pickle(run, job)  # Older run folders have only the pickle.


def to_compare(run: RunFolder, job: Job) -> Identity:
    """Return the recorded identity with the options of its groups, which an older record lacks."""
    identity = recorded(run, job)
    if identity.choices is None and _reads_choices(identity):
        return replace(identity, choices=_from_pickle(run, job).choices)
    return identity


def _from_pickle(run: RunFolder, job: Job) -> Identity:
    program = run.launch(job.launch).program()
    try:
        return of(pickle.loads(run.job_config(job.number).read_bytes())[0], program)
    except (OSError, pickle.UnpicklingError, EOFError, AttributeError, ImportError) as error:
        raise files.Damaged(
            f"cannot read {run.job_config(job.number)} ({error}). Use another hydra.sweep.dir."
        ) from None


def pairs(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return both values of each flat key that differs."""
    found = {key: (old.get(key, UNSET), new.get(key, UNSET)) for key in old | new}
    found = {key: pair for key, pair in found.items() if repr(pair[0]) != repr(pair[1])}
    for key in found.keys() & compat.ADDED_TO_CONF.keys():
        found[key] = (old.get(key, compat.ADDED_TO_CONF[key]), new.get(key, compat.ADDED_TO_CONF[key]))
    return found


def differences(before: Identity, now: Identity) -> list[str]:
    """Return a line for each key that differs."""
    found = pairs(_compared(before), _compared(now))
    lines = [f"{key}: {shown(old)} there, {shown(new)} here" for key, (old, new) in found.items()]
    if len(lines) > _MOST_SHOWN:
        return [*lines[:_MOST_SHOWN], f"and {len(lines) - _MOST_SHOWN} more"]
    return lines


def shown(value: Any) -> str:
    if value is UNSET:
        return "not set"
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 100 else short(value, 100)
