"""A job's identity as one value for each dotted key, which is how two jobs are compared."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrate import compat
from orchestrate.runs import files
from orchestrate.runs.folder import RunFolder, real, shown
from orchestrate.runs.records import Identity, Job, Program

UNSET = "(not set)"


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


def flat(identity: Identity) -> dict[str, Any]:
    """A key that conf/ has gained is left out while it has the value that older jobs had."""
    return {key: value for key, value in _flat(identity) if compat.ADDED_TO_CONF.get(key, UNSET) != value}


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
    yield "--continue", identity.continued
