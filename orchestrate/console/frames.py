"""A run's results as flat rows, for pandas, with each override under its own name and with its own type."""

import contextlib
import functools
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from orchestrate.console.report import Row
from orchestrate.runs import files, metrics
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Identity
from orchestrate.util.words import key_of

_OWN_COLUMNS = ("job", "state", "step", "result", "failure", "seconds", "dir")


def table(jobs: list[Row]) -> list[Row]:
    """Return a row for each job. All have the same columns."""
    rows, keys = [], _override_columns(jobs)
    for job in jobs:
        row = {"job": job["number"], "state": job["state"], **_overrides(job)}
        row |= _metrics(job["metrics"], keys) | _flat("result", job["result"])
        failure = job["failure"] and job["failure"]["message"]
        rows.append(row | {"failure": failure, "seconds": job["seconds"], "dir": job["dir"]})
    columns = dict.fromkeys(name for row in rows for name in row)
    return [columns | row for row in rows]


def history(run: RunFolder, jobs: list[Row]) -> list[Row]:
    """Return a row for each job and step."""
    keys = _override_columns(jobs)
    return [
        {"job": job["number"], **overrides, "step": logged["step"], **_metrics(logged["metrics"], keys)}
        for job, overrides in zip(jobs, map(_overrides, jobs), strict=True)
        for logged in metrics.history(run.metrics(job["number"]))
    ]


def config(run: RunFolder, job: Row) -> dict[str, Any]:
    """Return a job's config. References to other keys are resolved; resolvers would not give what the job got."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    saved = Path(job["dir"], ".hydra/config.yaml")  # Older run folders have no identity.
    raw: Any = {}
    if identity := files.read_if_whole(Identity, run.job_identity(job["number"])):
        raw = identity.config
    elif saved.exists():
        raw = OmegaConf.to_container(OmegaConf.load(saved))
    without_resolvers = json.loads(re.sub(r"(?<!\\)\$\{(?=[\w.]+:)", r"\\\\${", json.dumps(raw, default=str)))
    with contextlib.suppress(OmegaConfBaseException):  # A reference leads nowhere.
        raw = OmegaConf.to_container(OmegaConf.create(without_resolvers), resolve=True)
    return dict(raw)


def _override_columns(jobs: list[Row]) -> set[str]:
    return {name for job in jobs for name in _overrides(job)}


def _overrides(job: Row) -> Row:
    values = {key_of(override): _typed(override) for override in job["overrides"]}
    return {f"config.{key}" if key in _OWN_COLUMNS else key: value for key, value in values.items()}


def _metrics(values: Mapping[str, Any], taken: Collection[str]) -> Row:
    """A metric that is named like another column, such as a scheduled `lr`, gets a prefix."""
    return {f"metric.{name}" if name in taken or name in _OWN_COLUMNS else name: v for name, v in values.items()}


@functools.lru_cache(maxsize=10_000)
def _typed(override: str) -> Any:
    from hydra.core.override_parser.overrides_parser import OverridesParser

    value = OverridesParser.create().parse_overrides([override])[0].value()
    return json.dumps(value) if isinstance(value, list | dict) else value


def _flat(name: str, value: Any) -> Row:
    if isinstance(value, dict) and value:
        return {column: each for key, inner in value.items() for column, each in _flat(f"{name}.{key}", inner).items()}
    return {name: json.dumps(value) if isinstance(value, list | dict) else value}
