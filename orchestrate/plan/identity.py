"""What makes a job the job that it is: its composed config, unresolved and without the launcher's keys."""

import json
import os
import pickle
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from orchestrate import compat
from orchestrate.runs import files
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Identity, Program
from orchestrate.util.words import short

_MOST_SHOWN = 8
_UNSET = object()


def of(config: DictConfig, program: Program) -> Identity:
    keys = [key for key in config if key != "hydra"]
    values = OmegaConf.to_container(OmegaConf.masked_copy(config, keys), enum_to_str=True)  # type: ignore[arg-type]
    env = OmegaConf.to_container(config.hydra.job.env_set)
    values, env = json.loads(json.dumps([values, env], default=str))
    name = "" if program.kind == "function" else os.path.basename(program.target)
    return Identity(values, env, name, program.argv if program.kind == "script" else [])


def recorded(run: RunFolder, number: int) -> Identity:
    if identity := files.read_if_whole(Identity, run.job_identity(number)):
        return identity
    program = run.launch(run.job(number).launch).program()  # Older run folders have only the pickle.
    try:
        return of(pickle.loads(run.job_config(number).read_bytes())[0], program)
    except (OSError, pickle.UnpicklingError, EOFError, AttributeError, ImportError) as error:
        raise files.Damaged(f"cannot read {run.job_config(number)} ({error}). Use another hydra.sweep.dir.") from None


def differences(before: Identity, now: Identity) -> list[str]:
    """Return a line for each key that differs."""
    old, new = dict(_flat(before)), dict(_flat(now))
    old |= {key: value for key, value in compat.ADDED_TO_CONF.items() if key in new and key not in old}
    lines = [
        f"{key}: {_shown(old.get(key, _UNSET))} there, {_shown(new.get(key, _UNSET))} here"
        for key in old | new
        if repr(old.get(key, _UNSET)) != repr(new.get(key, _UNSET))
    ]
    if len(lines) > _MOST_SHOWN:
        return [*lines[:_MOST_SHOWN], f"and {len(lines) - _MOST_SHOWN} more"]
    return lines


def _flat(identity: Identity) -> Iterator[tuple[str, Any]]:
    nodes = [*identity.config.items(), *((f"hydra.job.env_set.{k}", v) for k, v in identity.env.items())]
    for key, value in nodes:
        if isinstance(value, dict) and value:
            nodes += [(f"{key}.{name}", inner) for name, inner in value.items()]
        elif key.endswith("._target_"):
            yield key, compat.current_name(str(value))
        else:
            yield key, value
    yield from (("the program", identity.program), ("the script's arguments", identity.arguments))


def _shown(value: Any) -> str:
    if value is _UNSET:
        return "not set"
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 100 else short(value, 100)
