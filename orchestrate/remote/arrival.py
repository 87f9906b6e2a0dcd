"""What a launch does beside its usual work when it has come from a laptop."""

import os
from dataclasses import replace
from pathlib import Path

from orchestrate.launch.request import Origin
from orchestrate.runs import files, ledger
from orchestrate.runs.locks import Lock


def note(origin: Origin, lock: Lock, launch: int) -> None:
    """Record the laptop's git state, and tell the agent that the project's files are no longer needed."""
    run, git = lock.run, {"git_commit": origin.git_commit, "git_dirty": origin.git_dirty}
    files.write(run.launch(launch).path / "laptop.json", git)
    if origin.diff:
        files.write_bytes(run.launch(launch).path / "laptop.diff", os.fsencode(origin.diff), mode=0o600)
    if not (record := run.read()).jobs:
        record = replace(record, git_commit=origin.git_commit, git_dirty=origin.git_dirty)
        ledger.note_run(lock, record, record.is_open_ended)
    files.write_bytes(Path(origin.answer), os.fsencode(run.path))
