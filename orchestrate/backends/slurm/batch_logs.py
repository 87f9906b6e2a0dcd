"""Finds the logs of a batch script, which `additional_parameters` may have sent out of the run folder."""

import glob
import os
import re
from pathlib import Path

from orchestrate.backends.slurm import scheduler
from orchestrate.runs import files
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job
from orchestrate.util.errors import Refused

_MAKES_FOLDERS_SINCE = (23, 2)
_PLACEHOLDER = re.compile(r"%\d*[A-Za-z]")


def require_folders(job: Job) -> None:
    """A job whose log Slurm cannot open fails without a word."""
    for option, pattern in _chosen(job, os.getcwd()).items():
        if (folder := _missing_folder(pattern)) and scheduler.version() < _MAKES_FOLDERS_SINCE:
            raise Refused(
                f"hydra.launcher.additional_parameters.{option} is in the folder {folder}, which is missing, and "
                "this Slurm does not create it. Create it, or leave the option out."
            )


def last_words(run: RunFolder, job: Job, id: str) -> str:
    """Return the last lines of the batch script: Slurm's, srun's, or a `setup` line's."""
    from submitit.core.utils import JobPaths

    paths = JobPaths(run.path / job.settings.submitit_folder, id)
    patterns = {"error": str(paths.stderr), "output": str(paths.stdout)}
    candidates = {option: [pattern] for option, pattern in patterns.items()}
    candidates |= {option: _matches(pattern, id) for option, pattern in _chosen(job, _cwd(run, job)).items()}
    for found in candidates.values():
        if existing := list(filter(os.path.isfile, found)):
            lines = files.tail(Path(max(existing, key=os.path.getmtime))).splitlines()
            return "\n".join(line for line in lines if not line.startswith("submitit INFO"))
    return ""


def why_silent(run: RunFolder, job: Job, id: str) -> str:
    """Return the likely reason why a batch script has left no words."""
    for option, pattern in _chosen(job, _cwd(run, job)).items():
        if not _matches(pattern, id):
            return (
                f"Slurm has not written {pattern} (hydra.launcher.additional_parameters.{option}). "
                "Its folder must exist, and the compute nodes must be able to write there."
            )
    return "It wrote nothing: do the compute nodes see the run folder?"


def _cwd(run: RunFolder, job: Job) -> str:
    try:
        return run.launch(job.launch).program().cwd
    except Refused:
        return os.getcwd()


def _chosen(job: Job, cwd: str) -> dict[str, str]:
    """Return the absolute pattern of each log that the user has named."""
    given = job.settings.additional_parameters
    start = os.path.join(cwd, str(given.get("chdir") or ""))
    return {option: os.path.join(start, str(given[option])) for option in ("error", "output") if given.get(option)}


def _missing_folder(pattern: str) -> str | None:
    folder = os.path.dirname(pattern)
    return None if _matches(folder) else folder


def _matches(pattern: str, id: str = "") -> list[str]:
    """Return the files that fit one of sbatch's patterns. A placeholder that `id` does not give may be any text."""
    array, _, index = id.partition("_")
    known = {"%A": array, "%a": index, "%j": "" if index else id}
    return glob.glob(_PLACEHOLDER.sub(lambda found: known.get(found[0]) or "*", glob.escape(pattern)))
