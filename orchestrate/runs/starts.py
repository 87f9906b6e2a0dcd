"""How an attempt's ranks have started: warm, or cold and why. Rank 0 says so, and any rank that has fallen back."""

import json
from collections.abc import Collection

from orchestrate.runs import files
from orchestrate.runs.folder import AttemptFolder
from orchestrate.runs.records import Job, Program, Start

UNSHARED = "Slurm starts a new interpreter for a lone rank without restarts, and under hydra.launcher.python"


def ruled_out(job: Job, program: Program) -> str | None:
    """Say which choice of the user's has every rank start cold."""
    settings = job.settings
    if program.runner == "exec":
        return "it is run with --exec"
    if not settings.warm_start:
        return "hydra.launcher.warm_start is false"
    if settings.wrapper:
        return "hydra.launcher.wrapper is set"
    return None


def note(folder: AttemptFolder, start: Start) -> None:
    files.append(folder.starts, json.dumps(vars(start)))


def of_attempt(folder: AttemptFolder, names: Collection[str]) -> Start | None:
    """An attempt is warm only if all its ranks are. `names` is the folder's listing."""
    if folder.starts.name not in names:
        return None
    found = files.decode_lines(Start, files.read_bytes(folder.starts))
    return min(found, key=lambda start: start.warm, default=None)
