"""What tells jobs apart: their overrides, and whatever else in their configs differs between a run's launches."""

import contextlib
import functools
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from orchestrate.runs import files
from orchestrate.runs.folder import RunFolder, real, shown
from orchestrate.runs.identity import UNSET, flat, stored
from orchestrate.runs.records import Job, Program
from orchestrate.util.configs import key_of, quoted
from orchestrate.util.errors import Refused

Row = dict[str, Any]


def of(rows: Sequence[Row]) -> list[dict[str, str]]:
    """Return each row's overrides by key. A key that only other jobs override has the value of this job's config."""
    found = [{key_of(override): override for override in overrides_of(row)} for row in rows]
    keys = dict.fromkeys(key for own in found for key in own)
    for path in dict.fromkeys(row["run"] for row in rows if "number" in row):
        run = RunFolder(path)
        members = {row["number"]: own for row, own in zip(rows, found, strict=True) if row["run"] == path}
        if len(run.launch_numbers()) > 1 or any(len(own) < len(keys) for own in members.values()):
            jobs = _readable_jobs(run, members)
            identities = {number: stored(run, job) for number, job in jobs.items()}
            configs = {number: flat(identity) for number, identity in identities.items() if identity}
            keys |= dict.fromkeys(_changed_between_launches(jobs, configs, members))
            for key, values in _origins(run, jobs).items():
                keys[key] = None
                for number, value in values.items():
                    members[number][key] = _as_override(key, value)
            for number, config in configs.items():
                members[number] |= {
                    k: _as_override(k, config[k]) for k in keys if k in config and k not in members[number]
                }
    return _with_parents(rows, [{key: own[key] for key in keys if key in own} for own in found])


def _readable_jobs(run: RunFolder, numbers: Iterable[int]) -> dict[int, Job]:
    jobs = {}
    submissions = run.submissions()
    for number in numbers:
        with contextlib.suppress(Refused):  # The job's record is damaged, or its stage has not started.
            jobs[number] = run.job(number, submissions)
    return jobs


def _origins(run: RunFolder, jobs: dict[int, Job]) -> dict[str, dict[int, Any]]:
    """Return each job's working directory, and which training of its parent it had, where the jobs differ in those."""
    found: dict[str, dict[int, Any]] = {}
    programs = {
        each: files.read_if_whole(Program, run.launch(each).record) for each in {j.launch for j in jobs.values()}
    }
    cwds = {each: real(program.cwd) for each, program in programs.items() if program and os.path.isdir(program.cwd)}
    if len(set(cwds.values())) > 1:
        found["launch.dir"] = {number: shown(cwds[job.launch]) for number, job in jobs.items() if job.launch in cwds}
    versions: dict[str | None, list[tuple[float, int] | None]] = defaultdict(list)
    numbered = {}
    for number, job in sorted(jobs.items()):
        version = (job.parent_version.created, job.parent_version.first_attempt) if job.parent_version else None
        if job.parent:
            if version not in versions[job.parent]:
                versions[job.parent].append(version)
            numbered[number] = versions[job.parent].index(version) + 1
    if any(sum(map(bool, each)) > 1 for each in versions.values()):
        found["parent.version"] = numbered
    return found


def _with_parents(rows: Sequence[Row], found: list[dict[str, str]]) -> list[dict[str, str]]:
    """Name the parents if nothing else tells the children of two apart, as they would pass for repeats of one job."""
    parents = defaultdict(set)
    for row, own in zip(rows, found, strict=True):
        parents[(row.get("run"), *sorted(own.values()))].add(row.get("parent"))
    if any(len(several) > 1 for several in parents.values()):
        for row, own in zip(rows, found, strict=True):
            parent = row.get("parent")
            if parent:
                own["parent.dir"] = _as_override("parent.dir", shown(Path(parent)))
    return found


def overrides_of(row: Row) -> list[str]:
    return [*row.get("parent_overrides", ()), *row["overrides"]]


@functools.lru_cache(maxsize=10_000)
def value_in(override: str) -> Any:
    """Return an override's value with its own type. A list or a dict is JSON text."""
    from hydra.core.override_parser.overrides_parser import OverridesParser

    value = OverridesParser.create().parse_overrides([f"key={override.partition('=')[2] or 'null'}"])[0].value()
    if isinstance(value, list | dict):
        return json.dumps(value)
    return value


def text_in(override: str) -> str:
    """Return an override's value as it was typed, but without the quotes or the backslashes of a text."""
    text = override.partition("=")[2]
    if text.startswith(("'", '"')) or "\\" in text:
        return str(value_in(override))
    return text


def _changed_between_launches(
    jobs: dict[int, Job], configs: dict[int, Row], overrides: dict[int, dict[str, str]]
) -> list[str]:
    """Return the keys that differ for no override's sake, as after an edit of a YAML file."""
    values: dict[tuple[str, ...], dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    keys = dict.fromkeys(key for config in configs.values() for key in config)
    for number, config in configs.items():
        for key in keys:
            causes = (o.lstrip("+") for k, o in overrides[number].items() if f"{key}.".startswith(f"{k}."))
            values[(key, *jobs[number].parent_overrides, *sorted(causes))][jobs[number].launch].add(
                repr(config.get(key, UNSET))
            )
    return [
        key
        for (key, *_), launches in values.items()
        if all(len(seen) == 1 for seen in launches.values()) and len(set().union(*launches.values())) > 1
    ]


def _as_override(key: str, value: Any) -> str:
    if isinstance(value, str) and value.isidentifier():
        return f"{key}={value}"
    if value is None or isinstance(value, int | float):
        return f"{key}={json.dumps(value)}"
    return f"{key}={quoted(value if isinstance(value, str) else json.dumps(value))}"
