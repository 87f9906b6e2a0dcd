"""The links to the project's data in a snapshot of an earlier release. They exist only while the run is live.

Such a job had its `__file__` in the snapshot, and its checkpoints may hold such paths. A tool that follows links would
copy the data with the run, and the run itself for ever.
"""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from orchestrate.runs import files, leads, status
from orchestrate.runs.folder import LaunchFolder, RunFolder
from orchestrate.runs.records import Job
from orchestrate.util.errors import Refused


def make(run: RunFolder, jobs: Sequence[Job]) -> None:
    """Call this once the jobs are on record, so that no one takes the run for finished and removes the links."""
    for launch in map(run.launch, {job.launch for job in jobs if job.use_snapshot}):
        if launch.links.exists():
            with run.locked("links.lock"):
                files.write_bytes(launch.linked, b"")  # Another host may have just removed it.
                for path, target in targets(launch).items():
                    path.parent.mkdir(parents=True, exist_ok=True)  # Some tools do not copy empty folders.
                    with contextlib.suppress(FileExistsError):
                        path.symlink_to(target)


def remove_if_finished(run: RunFolder) -> None:
    if not _linked(run):
        return
    with contextlib.suppress(OSError, Refused), run.locked("links.lock"):  # It may be another user's run.
        # While a sweeper may live, only it removes the links: a node that did would remember them as missing.
        if (launches := _linked(run)) and _have_all_ended(run) and not leads.holder(run, leads.Role.SWEEP):
            for launch in launches:
                for path in filter(Path.is_symlink, targets(launch)):
                    path.unlink()
                launch.linked.unlink(missing_ok=True)


def _linked(run: RunFolder) -> list[LaunchFolder]:
    return [launch for launch in map(run.launch, run.launch_numbers()) if launch.linked.exists()]


def _have_all_ended(run: RunFolder) -> bool:
    """Each job asks this at its end. Mostly some job has not even started, which is quick to see."""
    numbers = run.job_numbers()
    if len(run.attempt_names()) < len(numbers):
        return False
    # A job whose record is damaged has a verdict, and may yet be running.
    return all(each.verdict and not each.is_running for each in status.read_each(run, numbers[::-1]))


def targets(launch: LaunchFolder) -> dict[Path, str]:
    """Return where each link of the snapshot leads."""
    try:
        links = json.loads(launch.links.read_bytes())
    except ValueError:
        raise files.Damaged(f"{launch.links} is damaged. Restore it, or resume with --current-code.") from None
    code = launch.code.resolve()
    return {
        code / path: target for path, target in links.items() if (code / path).parent.resolve().is_relative_to(code)
    }
