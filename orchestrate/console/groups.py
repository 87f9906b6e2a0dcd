"""`--group`: the jobs that differ only in some keys, with their means and what a reader must know about those."""

import statistics
from collections import Counter, defaultdict
from typing import Any

from orchestrate.console import distinctions, report
from orchestrate.console.report import Row
from orchestrate.runs import packages, provenance
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean, numbered

SEED = "seed"
_MOST_FILES_NAMED = 3


def split(jobs: list[Row], over: str) -> list[tuple[list[str], list[Row]]]:
    """Return each set of one run's jobs that differ only in the keys `over`, with the overrides that they share.

    `over` has one key, or several with commas between them.
    """
    found = distinctions.of(jobs)
    keys = {key for own in found for key in own}
    averaged = {known_key(key, keys) for key in over.split(",") if key}
    groups: dict[Any, tuple[list[str], list[Row]]] = {}
    for row, own in zip(jobs, found, strict=True):
        shared = {key: override for key, override in own.items() if key not in averaged}
        values = tuple((key, distinctions.value_in(override)) for key, override in shared.items())  # 1e-3 is 0.001.
        groups.setdefault((row["run"], values), (list(shared.values()), []))[1].append(row)
    return list(groups.values())


def known_key(key: str, keys: set[str]) -> str:
    """A stage that has no seed of its own, such as an evaluation, is averaged over that of its parents."""
    inherited = [each for each in keys if each.replace("parent.", "") == SEED]
    if key == SEED and inherited:
        return min(inherited, key=len)
    if key not in keys:
        raise Refused(f"no job overrides '{key}'.{did_you_mean(key, keys)} Name the setting that holds the seed.")
    return key


def means(jobs: list[Row], over: str) -> list[Row]:
    """Return one row for all the completed jobs that differ only in the keys `over`, with means and deviations."""
    found = []
    for overrides, members in split(jobs, over):
        done = [row for row in members if row["state"] == State.COMPLETED]
        columns = {name: [report.value_of(row, name) for row in done] for name in report.value_names(done)}
        numbers = {name: list(filter(report.is_finite, values)) for name, values in columns.items()}
        # A mean without the seed that diverged would look better than the truth, so there is none.
        whole = {name: values for name, values in numbers.items() if len(values) == len(done)}
        averages: Row = {name: None for name, values in numbers.items() if values}
        averages |= {name: float(statistics.mean(values)) for name, values in whole.items()}
        found.append(
            {
                "run": members[0]["run"],
                "overrides": overrides,
                "jobs": [row["number"] for row in members],
                "completed": len(done),
                "metrics": averages,
                "deviations": {name: statistics.stdev(each) for name, each in whole.items() if len(each) > 1},
                "note": caveats(members, done) or None,
                "warnings": _warnings(done),
                "diverged": sorted({name for row in members for name in row["diverged"]}),
            }
        )
    return found


def _warnings(jobs: list[Row]) -> list[str]:
    """Return each of the jobs' warnings once, with the numbers of those that have it."""
    numbers = defaultdict(list)
    for row in jobs:
        for text in row["warnings"]:
            numbers[text].append(row["number"])
    return [f"{numbered('job', each)}: {text}" for text, each in numbers.items()]


def caveats(members: list[Row], used: list[Row]) -> str:
    """Say which of a group's jobs its mean leaves out, and whether those that it has `used` ran different code."""
    numbers = {row["number"] for row in used}
    left_out = Counter(row["state"] for row in members if row["number"] not in numbers)
    notes = [f"leaves out {count} {state} job{'s' if count > 1 else ''}" for state, count in left_out.items()]
    lost = [row["number"] for row in members if row["diverged"] and row["number"] not in numbers]
    if lost:
        notes.append(f"{numbered('job', lost)} diverged")
    names = _changed_files(used)
    if names:
        more = ", ..." if len(names) > _MOST_FILES_NAMED else ""
        notes.append(f"mixes code versions ({', '.join(names[:_MOST_FILES_NAMED])}{more})")
    names = _changed_packages(used)
    if names:
        more = ", ..." if len(names) > _MOST_FILES_NAMED else ""
        notes.append(f"mixes package versions ({', '.join(names[:_MOST_FILES_NAMED])}{more})")
    resumed = [row["number"] for row in used if row["launch"] is None]
    if len(used) > 1 and resumed:
        notes.append(f"may mix code versions ({numbered('job', resumed)} resumed without a snapshot)")
    return "; ".join(notes)


def mixes_code(jobs: list[Row]) -> bool:
    return bool(_changed_files(jobs) or _changed_packages(jobs))


def _changed_packages(jobs: list[Row]) -> list[str]:
    if len(jobs) < 2:
        return []
    return packages.differing(RunFolder(jobs[0]["run"]), [row["number"] for row in jobs])


def _changed_files(jobs: list[Row]) -> list[str]:
    launches = {row["launch"] for row in jobs} - {None}
    if len(launches) < 2:
        return []
    run = RunFolder(jobs[0]["run"])
    recorded = [provenance.recorded(run.launch(number)).files for number in launches]
    versions = [files for files in recorded if files]
    return sorted({name for version in versions for name in provenance.changed(versions[0], version)})
