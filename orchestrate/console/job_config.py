"""A job's config as the job saw it, as far as the records tell. This runs no resolver, and unpickles nothing."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrate.runs import files, find, upgrade
from orchestrate.runs.folder import JOB_ID, RunFolder
from orchestrate.runs.records import Identity, Job, Program
from orchestrate.util import configs

_OF_HYDRA = re.compile(r"(?<!\\)\$\{(?:hydra[:.] *(?P<key>[\w./@-]+)|oc\.env: *(?P<variable>\w+)(?:,[^${}]*)?) *\}")
_RESOLVER = re.compile(r"(?<!\\)\$\{(?=[\w.]+:)")
_STAND_IN = "\ue000"  # A character for private use, which takes the place of a `$` that must stay text.


def of(run: RunFolder, number: int) -> dict[str, Any]:
    """References to other keys and to Hydra's own are resolved. Any other resolver stays text."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    identity = files.read_if_whole(Identity, run.job_identity(number))
    if number not in run.job_numbers():  # The job is one of a stage that has not started.
        return identity.config if identity else {}
    job = run.job(number)
    folder = find.dir_of(run, job, run.attempts_of(job))
    values = identity.config if identity else upgrade.config_from_yaml(folder) or {}
    known = _hydras_values(run, job, folder)
    scope = {"job_dir": configs.literal(known.get("runtime.output_dir", f"{_STAND_IN}{{job_dir}}"))}
    try:
        config = OmegaConf.create(scope | _map_texts(values, lambda text: _with_known_values(text, known, job.env)))
    except OmegaConfBaseException:  # Some text has a `${` that is not closed.
        return dict(values)
    return {key: _resolved(config, key, value) for key, value in values.items()}


def _hydras_values(run: RunFolder, job: Job, folder: Path) -> dict[str, Any]:
    """Hydra's own file has the paths of the time, also if the run has been moved or fetched since."""
    from omegaconf import OmegaConf

    known: dict[str, Any] = {"job.num": job.number, "sweep.dir": str(run.path), "sweep.subdir": job.dir}
    known["runtime.output_dir"] = str(folder)
    program = files.read_if_whole(Program, run.launch(job.launch).record)
    if program:
        known["runtime.cwd"] = program.cwd
    if (folder / ".hydra/hydra.yaml").exists():
        saved: Any = OmegaConf.to_container(OmegaConf.load(folder / ".hydra/hydra.yaml"))
        plain = {key: value for key, value in configs.flatten(saved["hydra"]).items() if "${" not in str(value)}
        used = plain.get("runtime.output_dir", "")
        if used.endswith(os.sep + job.dir):
            known["sweep.dir"] = used.removesuffix(os.sep + job.dir)
        known |= plain
    return {key: value for key, value in known.items() if JOB_ID not in str(value) and value != "???"}


def _with_known_values(text: str, known: dict[str, Any], env: dict[str, str]) -> Any:
    def value_of(found: re.Match[str]) -> Any:
        return known.get(found["key"], found[0]) if found["key"] else env.get(found["variable"], found[0])

    whole = _OF_HYDRA.fullmatch(text)
    if whole and not isinstance(value_of(whole), str):
        return value_of(whole)
    text = _OF_HYDRA.sub(lambda found: str(value_of(found)).replace("${", _STAND_IN + "{"), text)
    return _RESOLVER.sub(_STAND_IN + "{", text)


def _resolved(parent: Any, key: Any, written: Any) -> Any:
    """A reference that leads nowhere stays as it is written, and harms no other value."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    with contextlib.suppress(OmegaConfBaseException):
        value = parent[key]
        if isinstance(written, dict):
            return {name: _resolved(value, name, each) for name, each in written.items()}
        if isinstance(written, list):
            return [_resolved(value, index, each) for index, each in enumerate(written)]
        if OmegaConf.is_config(value):
            value = OmegaConf.to_container(value, resolve=True)
        return _map_texts(value, lambda text: text.replace(_STAND_IN + "{", "${"))
    return written


def _map_texts(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _map_texts(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_map_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value
