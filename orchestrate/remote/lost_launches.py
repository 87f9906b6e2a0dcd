"""Launches whose answers were lost with the connection.

Before a launch can start, the laptop writes a note under a new token. The note goes once the host has reported the run
or the launch's end. A later command that finds one asks the host what became of that token.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from orchestrate.console.screen import Screen
from orchestrate.remote import copies, ssh
from orchestrate.remote.copy_state import UNANSWERED
from orchestrate.remote.messages import Order, Recall, RunReport
from orchestrate.remote.project import Project
from orchestrate.remote.session import Session
from orchestrate.runs import files
from orchestrate.runs.folder import RunFolder
from orchestrate.util.errors import Refused


@dataclass(frozen=True)
class Note:
    host: str
    folder: str
    cwd: str
    name: str
    request: str  # Its checksum.


@dataclass(frozen=True)
class Recalled:
    started: dict[Note, RunFolder]  # The launches that had made a run.
    unknown: dict[Path, Note]  # The launches whose hosts cannot be asked, by their notes' files.


def path_of(project: Project, token: str) -> Path:
    return project.root / UNANSWERED / token


@contextlib.contextmanager
def noted(path: Path, note: Note) -> Iterator[None]:
    """Write the note. It is locked for as long as its launch may still hear the answer itself."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb", buffering=0) as file:
        with contextlib.suppress(OSError):  # The file system has no locks.
            files.flock(file)
        file.write(files.encode(note))
        yield


def recall(project: Project, host: str | None = None) -> Recalled:
    """Ask every host about its lost launches, or only this one, which then has to answer."""
    recalled = Recalled({}, {})
    for token in files.listing(project.root / UNANSWERED):
        path = path_of(project, token)
        note = _read_if_lost(path)
        if note is None or host not in (None, note.host):
            continue
        try:
            with Session(ssh.Place(note.host, note.folder)) as session:
                answer = session.ask(Order(Recall(token), folder_mode=project.mode()))
        except Refused:
            if host:
                raise
            recalled.unknown[path] = note
            continue
        if answer and answer["record"]:
            copy = copies.adopt(project, note.host, note.cwd, files.decode(RunReport, answer))
            copies.note_change(copy)
            launched = path.stat().st_mtime
            os.utime(copy.record, (launched, launched))
            recalled.started[note] = copy
        else:
            Screen().say(f"the launch of {note.name} on {note.host}, whose answer was lost, has started nothing")
        path.unlink(missing_ok=True)
    return recalled


def _read_if_lost(path: Path) -> Note | None:
    try:
        with path.open("rb") as file:
            with contextlib.suppress(OSError):  # The file system has no locks.
                if not files.flock(file, is_shared=True, wait=False):
                    return None
            return files.decode(Note, json.load(file))
    except (OSError, ValueError):  # Its launch has only just begun, or has just heard.
        return None
