"""`diff`: what differs between two jobs. It unpickles nothing."""

import difflib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrate.job.view.snapshot import WITHHELD
from orchestrate.runs import files, find, identity, packages, provenance, upgrade
from orchestrate.runs.folder import LaunchFolder, RunFolder
from orchestrate.runs.identity import flat, stored
from orchestrate.runs.records import Job


def differences(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> dict[str, Any]:
    """Return a pair of values for each config key and package that differs, and a patch for each source file."""
    sides = [find.job_in(first), find.job_in(second)]
    launches = [run.launch(job.launch) for run, job in sides]
    configs = [_config(*side) for side in sides]
    records = [provenance.recorded(launch) for launch in launches]
    names = provenance.changed(records[0].files, records[1].files)
    copies = [provenance.copies(launch) if names else {} for launch in launches]
    installed = [packages.of_attempts(*side) for side in sides]
    unknown = []
    for index, folder in enumerate((first, second)):
        has_code = records[index].files and sides[index][1].use_snapshot
        missing = {"config": configs[index], "code": has_code, "packages": installed[index]}
        unknown += [f"{folder} has no record of its {what}" for what, is_known in missing.items() if not is_known]
    return {
        "config": identity.pairs(*configs) if all(configs) else {},
        "code": {name: _patch(name, copies, launches) for name in names},
        "packages": _packages(*installed) if all(installed) else {},
        "unknown": unknown,
    }


def as_json(found: dict[str, Any]) -> dict[str, Any]:
    """Return the object of `diff --json`. A side that lacks a key or a package has no entry for it."""

    def sides(pair: tuple[Any, Any], missing: Any) -> dict[str, Any]:
        values = zip(("first", "second"), pair, strict=True)
        return {side: value for side, value in values if value is not missing}

    config = {key: sides(pair, identity.UNSET) for key, pair in found["config"].items()}
    installed = {name: sides(pair, None) for name, pair in found["packages"].items()}
    text = json.dumps(found | {"config": config, "packages": installed}, default=str)
    return dict(json.loads(text, parse_constant=str))  # JSON has no NaN or Infinity, so these become texts.


def _packages(first: list[dict[str, str]], second: list[dict[str, str]]) -> dict[str, tuple[Any, Any]]:
    """A job whose attempts had several versions of a package shows them all, as in `1.0, then 1.1`."""

    def versions(attempts: list[dict[str, str]], name: str) -> str | None:
        return ", then ".join(dict.fromkeys(each[name] for each in attempts if name in each)) or None

    pairs = {name: (versions(first, name), versions(second, name)) for each in (*first, *second) for name in each}
    return {name: pair for name, pair in sorted(pairs.items()) if pair[0] != pair[1]}


def _config(run: RunFolder, job: Job) -> dict[str, Any]:
    """Of the launcher's settings only the size counts, as results depend on it."""
    found = stored(run, job)
    if found is None:
        values = upgrade.config_from_yaml(find.dir_of(run, job, run.attempts_of(job)))
        if values is not None:
            found = identity.of_values(values, job.env, run.launch(job.launch).program())
    if found and job.env_changes:
        env = {name: value for name, value in (found.env | job.env_changes).items() if value is not None}
        found = replace(found, env=env)
    size = {f"hydra.launcher.{key}": getattr(job.size, key) for key in ("nodes", "tasks_per_node", "gpus_per_node")}
    return flat(found) | size if found else {}


def _patch(name: str, copies: list[dict[str, Path]], launches: list[LaunchFolder]) -> str:
    """Return a file's diff, or nothing if a job has no snapshot or if the text may be a secret."""
    if not all(copies):
        return ""
    if any(name in side and _is_private(side[name], launch) for side, launch in zip(copies, launches, strict=True)):
        return ""
    old, new = (side[name].read_text(errors="backslashreplace").splitlines() if name in side else [] for side in copies)
    return "\n".join(list(difflib.unified_diff(old, new, n=1, lineterm=""))[2:])


def _is_private(copy: Path, launch: LaunchFolder) -> bool:
    """Under `umask 077` the launch's own record is as closed as any copy."""
    is_closed, are_all_closed = (files.is_owners_alone(path.stat().st_mode) for path in (copy, launch.record))
    return copy.name.endswith((WITHHELD, ".env")) or (is_closed and not are_all_closed)
