"""Takes a run folder, so that no two launches ever share one."""

import atexit
import contextlib
import itertools
import os
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrate.backends import control
from orchestrate.launch.compose import Planned
from orchestrate.launch.stage import Deferred
from orchestrate.runs import files, find, identity, ledger, locks, parentage, records
from orchestrate.runs.folder import JOB_ID, OF_THE_RUN, RunFolder, shown
from orchestrate.runs.locks import Lock, Role
from orchestrate.runs.records import Job, Run
from orchestrate.util import git
from orchestrate.util.configs import quoted
from orchestrate.util.errors import Refused

TIMESTAMP = "${now:%Y-%m-%d_%H-%M-%S}"


class Taken(Refused):
    """Another run holds the folder."""


def default_folder(name: str) -> str:
    """Return an override with the same pattern as conf/config.yaml has."""
    opening = quoted(f"outputs/{name}/").removesuffix("'")
    return f"hydra.sweep.dir={opening}{TIMESTAMP}'"


def candidates(path: Path, is_timestamped: bool) -> Iterator[RunFolder]:
    """A timestamped folder that is taken gets a suffix. A fixed one is used again."""
    for suffix in itertools.count(1):
        run = RunFolder(path if suffix == 1 else f"{path}-{suffix}")
        if not (is_timestamped and run.meta.exists()):
            yield run


def claim(path: Path, name: str, is_timestamped: bool, command: Sequence[str] = ()) -> Lock:
    try:
        for run in candidates(path, is_timestamped):
            run.path.mkdir(parents=True, exist_ok=True)
            run.require_ours()
            with contextlib.suppress(FileExistsError):  # Another launch has taken it this moment.
                run.meta.mkdir(exist_ok=not is_timestamped)
                break
        return take(run, name, command)
    except OSError as error:
        raise Refused(
            f"cannot write to the run folder {path} ({error.strerror}). "
            "Set hydra.sweep.dir to a folder that you can write to."
        ) from None


def take(run: RunFolder, name: str, command: Sequence[str] = ()) -> Lock:
    """Return the lock of a run that is not live, or in a new one of that name."""
    run.require_ours()
    if (lock := locks.take(run, Role.SUBMIT)) is None:
        raise _live(run)
    with released_on_error(lock):
        if run.record.exists():
            control.reconcile(run)
            require_free(run)
            record = run.read()
        else:
            record = Run(records.FORMAT, name, time.time(), *_git_state(), command=list(command))
        run.create()
        run.waiting.unlink(missing_ok=True)
        ledger.note_run(lock, record, is_open_ended=False)
    return lock


def join(run: RunFolder) -> Lock:
    """Wait for the lock of a run that may be live. A search makes room for other jobs, but a sweeper does not."""
    run.require_ours()
    lock = ledger.lock_run(run)
    with released_on_error(lock):
        if locks.holder(run, Role.SWEEP) and not run.search():
            raise Taken(f"a sweeper is adding jobs to {run}. Wait for it, or `cancel` it.")
        os.utime(run.record)  # The latest run is the one with the newest record.
    return lock


def lock_sweep(lock: Lock) -> Lock:
    """Become the one process that adds jobs to the run as results come in."""
    if (sweep := locks.own(lock.run, Role.SWEEP) or locks.take(lock.run, Role.SWEEP)) is None:
        raise Taken(f"a search is adding jobs to {lock.run}. Wait for it, or `cancel` it.")
    atexit.register(sweep.release)  # Another host need then not wait for our heartbeat to fall silent.
    ledger.note_run(lock, lock.run.read(), is_open_ended=True)
    return sweep


@contextlib.contextmanager
def released_on_error(lock: Lock) -> Iterator[None]:
    try:
        yield
    except BaseException:
        lock.release()
        raise


@contextlib.contextmanager
def given_up_on_error(lock: Lock | None) -> Iterator[None]:
    """A launch that starts nothing leaves nothing. A dry run has no lock."""
    try:
        yield
    except Deferred:
        raise
    except BaseException:
        if lock:
            with lock, contextlib.suppress(OSError, locks.Lost):
                lock.renew()
                _remove_if_empty(lock.run)
        raise


def _remove_if_empty(run: RunFolder) -> None:
    if not (run.job_numbers() or run.stage_record.exists()):
        shutil.rmtree(run.meta)
        run.path.rmdir()
        if run.path.parent.parent.name in ("outputs", "multirun"):
            run.path.parent.rmdir()


def require_same_jobs(run: RunFolder, planned: Sequence[Planned]) -> None:
    """A job would resume from the files of the earlier one with its number, so it must be that job."""
    count = len(run.job_numbers())
    submissions = run.submissions()
    for each in (each for each in planned if each.job.number < count):
        earlier = run.job(number := each.job.number, submissions)
        lines = identity.differences(identity.to_compare(run, earlier), each.identity)
        if earlier.parent != each.job.parent:
            lines.append(f"--from: {earlier.parent or 'none'} there, {each.job.parent or 'none'} here")
        elif not parentage.is_same(earlier.parent_version, each.job.parent_version) and _has_saved(run, earlier):
            lines.append(f"its parent {shown(Path(str(earlier.parent)))} has run again since")
        if lines:
            raise Taken(
                "\n  ".join([f"{run} holds the results of job {number} with another config:", *lines])
                + "\nUse another hydra.sweep.dir, --into to add to that run, or `resume` to continue it."
            )


def _has_saved(run: RunFolder, job: Job) -> bool:
    names = set(files.listing(find.dir_of(run, job, run.attempts_of(job)))) - OF_THE_RUN
    return any(not name.endswith(".log") for name in names)


def warnings_about_folders(run: RunFolder, jobs: Sequence[Job]) -> list[str]:
    """A program that resumes from its own folder takes whatever lies there for its own."""
    recorded = len(run.job_numbers())
    sharers = defaultdict(list)
    for job in jobs:
        if job.number >= recorded and JOB_ID not in job.dir:
            sharers[job.dir].append(job.number)
    found = []
    if shared := [dir for dir, numbers in sharers.items() if len(numbers) > 1]:
        found.append(
            f"warning: several jobs share the folder {shown(run.path / shared[0])}, and may take each other's files "
            "for their own. Give a hydra.sweep.subdir that differs for every job"
        )
    if used := [dir for dir in sharers if holds_files(run.path / dir)]:
        more = f" and {len(used) - 1} more" if len(used) > 1 else ""
        found.append(
            f"warning: there are files in {shown(run.path / used[0])}{more} already, which a new job may overwrite "
            "or resume from. If that is not meant, `cancel`, and use another hydra.sweep.dir"
        )
    return found


def holds_files(folder: Path) -> bool:
    """A job's folder may be the run's own, which has our records in it."""
    with contextlib.suppress(PermissionError):
        return files.is_listed(folder) and bool(set(files.listing(folder)) - OF_THE_RUN)
    return False


def require_free(run: RunFolder, name: str | None = None) -> None:
    """Refuse a folder whose run is live or, if a name is given, has another."""
    if not os.path.exists(run.record):
        return
    if name and run.job_numbers() and run.read().name != name:
        raise Taken(f"{run} holds another run.")
    if control.may_grow(run) or not all(each.verdict for each in control.survey(run)):
        raise _live(run)


def _live(run: RunFolder) -> Taken:
    return Taken(
        f"the run in {run} is live, or cannot be seen from here. "
        "Wait for it, or `cancel` it. A new launch can also use another hydra.sweep.dir."
    )


def _git_state() -> tuple[str | None, bool | None]:
    try:
        return git.status(Path.cwd(), timeout_s=5)
    except (OSError, subprocess.SubprocessError):  # There is no git, or no repository.
        return None, None
