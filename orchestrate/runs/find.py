"""Finds runs by folder, by name or by age."""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from orchestrate.runs import files, records
from orchestrate.runs.folder import JOB_ID, MARKER, AttemptFolder, RunFolder, real
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean

DOCTOR = "doctor"  # `doctor` gives this name to its test launches, which are never taken for the latest run.
RECEIVED = ".orchestrate-received"  # A folder at the top of a project that a laptop has sent.
_SIGNS_OF_A_PROJECT = (".git", "pyproject.toml", "setup.py", RECEIVED)


def state_of(folder: Path) -> Path:
    """Return the user's own file about a directory. It lists the runs launched from there, wherever they are."""
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    return state / "orchestrate" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]


def remember(run: RunFolder) -> None:
    with contextlib.suppress(OSError):  # Without a writable home, runs are still found by folder.
        index = state_of(Path.cwd())
        index.parent.mkdir(parents=True, exist_ok=True)
        with index.open("ab") as file:
            file.write(os.fsencode(run.path) + b"\0")


def _newest_first(paths: set[Path]) -> list[RunFolder]:
    runs = [run for run in map(RunFolder, paths) if os.path.exists(run.record)]
    return sorted(runs, key=lambda run: run.record.stat().st_mtime, reverse=True)


def recent() -> list[RunFolder]:
    """Return the runs of this directory, and of those above it within the project."""
    return _newest_first({run.path for runs in _by_nearness() for run in runs})


def _by_nearness() -> Iterator[list[RunFolder]]:
    for folder in (Path.cwd(), *Path.cwd().parents):
        is_shared = folder == Path.home() or len(folder.parts) <= 2  # The runs there may be of any project.
        if is_shared and folder != Path.cwd():
            return
        yield launched_from(folder)
        if is_shared or is_project(folder):
            return


def _nearest(is_wanted: Callable[[RunFolder], bool]) -> Iterator[RunFolder]:
    """Yield the wanted runs of the nearest directory that has any, the latest first."""
    for runs in _by_nearness():
        wanted = filter(is_wanted, runs)
        if latest := next(wanted, None):
            yield latest
            yield from wanted
            return


def is_project(folder: Path) -> bool:
    return any(os.path.exists(folder / sign) for sign in _SIGNS_OF_A_PROJECT)


def launched_from(folder: Path) -> list[RunFolder]:
    paths = {m.parent for top in ("outputs", "multirun") for m in folder.glob(f"{top}/*/*/{MARKER}")}
    with contextlib.suppress(OSError):
        paths.update(Path(os.fsdecode(path)) for path in state_of(folder).read_bytes().split(b"\0") if path)
    return _newest_first(paths)


def find(word: str | None) -> RunFolder:
    """Return the run in that folder, or the latest of that name, or the latest of all."""
    if not (runs := matching(word)) and word:
        nearest = did_you_mean(word, map(name_of, recent()))
        raise Refused(f"no run has the folder or the name '{word}'.{nearest} `list` shows the runs.")
    if not runs:
        raise Refused("no run was launched from this directory. Give a run's folder.")
    runs[0].read()
    return runs[0]


def matching(word: str | None) -> list[RunFolder]:
    """Return the runs that a word may mean, the latest first."""
    if not word:
        return list(itertools.islice(_nearest(lambda run: name_of(run) != DOCTOR), 1))
    if (Path(word) / MARKER).exists():
        return [RunFolder(word)]
    named = list(_nearest(lambda run: name_of(run) == word))
    return named or _newest_first({marker.parent for marker in Path(word).glob(f"*/{MARKER}")})


def job_in(folder: str | os.PathLike[str]) -> tuple[RunFolder, records.Job]:
    """Return the job that has this folder, or is named `NAME/JOB`. A run will do where it has only one job."""
    path = real(folder)
    run = next((RunFolder(above) for above in (path, *path.parents) if (above / MARKER).exists()), None)
    jobs = []
    if run:
        attempts = run.attempts()
        jobs = [job for job in run.jobs() if real(dir_of(run, job, attempts[job.number])) == path]
    if run and len(jobs) == 1:
        return run, jobs[0]
    if not jobs and (named := _job_named(os.fspath(folder))):
        return named
    if run is None:
        raise Refused(f"{folder} is not a job's folder. Give one such as outputs/NAME/TIME/0, or NAME/0.")
    whose = f"the folder of {len(jobs)} jobs" if jobs else "not a job's folder"
    raise Refused(f"{folder} is {whose}. `status --csv` shows each job's, as dir.")


def _job_named(word: str) -> tuple[RunFolder, records.Job] | None:
    name, _, number = word.rstrip("/").rpartition("/")
    if name and number.isdecimal() and (runs := matching(name)):
        return runs[0], runs[0].job(int(number))
    if word and (runs := matching(word)):
        if (count := len(runs[0].job_numbers())) != 1:
            raise Refused(f"{word} is not a job's folder, but a run of {count} jobs. Name one of them, as in {word}/0.")
        return runs[0], runs[0].job(0)
    return None


def dir_of(run: RunFolder, job: records.Job, attempts: list[AttemptFolder]) -> Path:
    """A folder that is named after the job's id is known only from its first attempt."""
    first = next(filter(None, (each.read() for each in attempts)), None) if JOB_ID in job.dir else None
    return Path(os.path.normpath(run.path / (first or job).dir))


def name_of(run: RunFolder) -> str:
    with contextlib.suppress(Refused, OSError):  # One damaged run must not hide the others.
        if record := files.read(records.Run, run.record):
            return record.name
    return ""
