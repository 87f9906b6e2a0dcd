"""Names a job's run in the tracker, remembers its id from attempt to attempt, and sets the tracker's variables."""

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from orchestrate.runs import files, reruns
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job
from orchestrate.util.configs import key_of

_LONGEST_NAME = 120
# By default MLflow tries for over four minutes at each call, and W&B waits without end for its last upload.
_TIMEOUTS = {
    "wandb": {"WANDB_INIT_TIMEOUT": "30", "WANDB_FINISH_TIMEOUT": "300"},
    "mlflow": {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "15"},
}


@dataclass(frozen=True)
class _Record:
    """A job's tracker.json. A server's address stays out, as it may have a password in it."""

    ids: list[str] = field(default_factory=list)
    names: list[str | None] = field(default_factory=list)  # The program has given each run this name.
    is_programs: bool = False  # The program reports to the tracker itself.


class JobRuns:
    """A job has one tracker run, unless its program opens several, such as one for each fold."""

    def __init__(self, run: RunFolder, job: Job) -> None:
        record = run.read()
        self.name = f"{record.name[:_LONGEST_NAME]}/{job.number}"
        self.group = "/".join(dict.fromkeys([record.name, run.path.name]))[-_LONGEST_NAME:]
        self.overrides = {key_of(each): _value(each.partition("=")[2]) for each in job.overrides}
        self._folder = run.metrics(job.number)
        # A tracker cannot drop points, so a job that starts its work anew gets new runs.
        new_starts = [rerun.attempt for rerun in reruns.recorded(self._folder) if rerun.is_new_work]
        suffix = f"-{new_starts[-1]}" if new_starts else ""
        self._seed = f"{record.name} {record.created} {job.number}{suffix}"
        self._path = self._folder / f"tracker{suffix}.json"
        self._opened: set[int] = set()

    def place_for(self, name: str | None) -> int:
        """Return the place, among the job's runs, of the one that is opened now under the program's `name`."""
        names = self._read().names
        for place, known in enumerate(names):
            if known == name and place not in self._opened:
                return place
        if (
            names and not self._opened
        ):  # The name may hold the time, so it is the run that was open at the interruption.
            return len(names) - 1
        return len(names)

    def known_id(self, place: int) -> str | None:
        ids = self._read().ids
        return ids[place] if place < len(ids) else None

    def id_to_give(self, place: int) -> str:
        """W&B lets us choose the id."""
        return self.known_id(place) or hashlib.sha256(f"{self._seed} {place}".encode()).hexdigest()[:16]

    def step_count(self, id: str) -> Path:
        """Return the file that says how many steps a W&B run has."""
        return self._folder / f"wandb-{id}.steps"

    def note_opened(self, place: int, id: str, name: str | None) -> None:
        self._opened.add(place)
        record = self._read()
        record.ids[place : place + 1] = [id]
        record.names[place : place + 1] = [name]
        files.try_write(self._path, record)

    def note_program_reports(self) -> None:
        record = self._read()
        if not record.is_programs:
            files.try_write(self._path, replace(record, is_programs=True))

    def program_reports(self) -> bool:
        return self._read().is_programs

    def _read(self) -> _Record:
        record = files.read_if_whole(_Record, self._path) if files.is_listed(self._path) else None
        return record or _Record()


def describe(error: BaseException) -> str:
    """Return a tracker's error in one line, without the password that an address in it may hold."""
    text = re.sub(r"//[^/\s]*@", "//", " ".join(str(error).split()))
    return f"{type(error).__name__}: {text[:200]}"


def _value(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return text


def variables_for_rank(tracker: str, runs: JobRuns, is_first_rank: bool, env: Mapping[str, str]) -> dict[str, str]:
    """Return the tracker's documented variables that the user has not set.

    They also reach a program that is not Python's, or that the rank starts.
    """
    defaults = dict(_TIMEOUTS[tracker])
    if tracker == "wandb":
        defaults |= {"WANDB_RUN_ID": runs.id_to_give(0), "WANDB_RESUME": "allow"}
        defaults |= {"WANDB_NAME": runs.name, "WANDB_RUN_GROUP": runs.group}
    found = {name: value for name, value in defaults.items() if name not in env}
    if tracker == "wandb" and not is_first_rank and env.get("WANDB_MODE") != "shared":
        found["WANDB_MODE"] = "disabled"
    return found
