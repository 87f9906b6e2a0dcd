"""The versions of the installed packages. An upgrade may come between a launch and an attempt, so both record them."""

import contextlib
import os
import platform
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from orchestrate.runs import files
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job, Provenance, State

_MOST_NAMED = 3
_INSTALLED = re.compile(r"([^-]+)-([^-]+?)(-py[\d.]+)?\.(dist|egg)-info")


def installed(search_path: Sequence[str], python: str = "") -> dict[str, str]:
    """`python` is the version of the Python that has this path, if that is not ours."""
    packages = {"python": python or platform.python_version()}
    for folder in reversed(list(filter(os.path.isdir, search_path))):
        found = map(_INSTALLED.fullmatch, files.listing(Path(folder)) if os.access(folder, os.R_OK) else [])
        packages |= {match[1].lower().replace("_", "-"): match[2] for match in found if match}
    return packages


def record(attempt: AttemptFolder, packages: dict[str, str]) -> None:
    files.try_write(attempt.packages, Provenance({}, packages))


def of_attempts(run: RunFolder, job: Job, attempts: Sequence[AttemptFolder] | None = None) -> list[dict[str, str]]:
    """Return the packages of each attempt, or else of the launch. `attempts` spares a listing."""
    attempts = run.attempts_of(job) if attempts is None else attempts
    # A job that was launched again in its folder has its result from the attempts since its last completed one.
    completed = [each.number for each in attempts[:-1] if (end := each.verdict()) and end.state is State.COMPLETED]
    paths = [each.packages for each in attempts if each.number > max(completed, default=-1)]
    paths = list(filter(files.is_listed, paths)) or [run.launch(job.launch).provenance]
    records = (files.read_if_whole(Provenance, path) for path in paths)
    return [record.packages for record in records if record and record.packages]


def differing(run: RunFolder, numbers: Sequence[int]) -> list[str]:
    """Return the packages of which these jobs have run more than one version."""
    versions = defaultdict(set)
    attempts = run.attempts(numbers)
    submissions = run.submissions(numbers)
    for number in numbers:
        with contextlib.suppress(files.Damaged):
            for packages in of_attempts(run, run.job(number, submissions), attempts[number]):
                for name, version in packages.items():
                    versions[name].add(version)
    return sorted(name for name, seen in versions.items() if len(seen) > 1)


def changed(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Return the packages that both have, in other versions. One that was only added or removed changes no result."""
    return sorted(name for name in before.keys() & now.keys() if before[name] != now[name])


def described(before: dict[str, str], now: dict[str, str]) -> str:
    names = changed(before, now)
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(f"{name} {before[name]} to {now[name]}" for name in names[:_MOST_NAMED]) + more
