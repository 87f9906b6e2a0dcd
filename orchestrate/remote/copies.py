"""Keeps the laptop's copies of runs. A copy begins as two records, by which verbs find the run and its host."""

import contextlib
import itertools
import json
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from orchestrate.console.screen import Screen
from orchestrate.remote import copy_state, ssh
from orchestrate.remote.copy_state import Home
from orchestrate.remote.project import Project
from orchestrate.remote.session import Session
from orchestrate.remote.wire import Message
from orchestrate.runs import files, find, records
from orchestrate.runs.folder import MARKER, RunFolder, real, shown
from orchestrate.util.errors import Refused

# These mean something only on the host, or are the copy's own.
_NEVER = [f"/{MARKER}/{name}" for name in ("run.json", "remote.json", "leads", "waiting.txt", "launches/*/linked")]
_NEVER += [".*.tmp", "__pycache__"]
_RECORDS = [f"/{MARKER}/**", "/.submitit/**", ".hydra/*", "*.log", "/*.yaml", "events.out.tfevents.*", "*/"]
_LONGEST_PAUSE_S = 30


def home_of(copy: RunFolder) -> Home:
    home = copy_state.home_of(copy)
    assert home
    return home


def place_of(copy: RunFolder) -> ssh.Place:
    home = home_of(copy)
    return ssh.Place(home.host, home.project)


def named(word: str | None) -> RunFolder | None:
    """Return the run that a verb's word means, which may also be a copy's folder on its host."""
    if runs := find.matching(word):
        return runs[0]
    if word and os.path.isabs(word):
        for run in find.recent():
            with contextlib.suppress(files.Damaged):
                if (home := copy_state.home_of(run)) and home.path == os.path.normpath(word):
                    return run
    return None


def holding(word: str) -> tuple[RunFolder, str] | None:
    """Return the run that a word for a run or a job leads into, and the rest of the word."""
    path = Path(os.path.abspath(word))
    if run := named(word):
        return run, ""
    for above in path.parents:
        if (above / MARKER).exists():
            return RunFolder(above), str(path.relative_to(above))
    head, _, job = word.rpartition("/")
    return (run, job) if head and (run := named(head)) else None


def adopt(project: Project, host: str, cwd: str, about: Message) -> RunFolder:
    """Return the copy of a run that the host has told of. If it is new, it is made."""
    home = Home(host, about["project"], cwd, about["path"])
    record = files.decode(records.Run, about["record"])
    for copy in _candidates(project, home, record.name):
        contents = {copy.home.name: home, copy.record.name: record}
        with contextlib.suppress(FileExistsError, NotADirectoryError, files.Damaged):
            copy.path.mkdir(parents=True, exist_ok=True)
            if not os.listdir(copy.path) and files.create_folder(copy.meta, contents):
                os.utime(copy.record, (record.created, record.created))  # Only a launch makes it the latest.
                break
            known = copy_state.home_of(copy)
            if known and (known.host, known.path, copy.read().created) == (host, home.path, record.created):
                break
    _note(copy, about)
    find.remember(copy)
    return copy


def _candidates(project: Project, home: Home, name: str) -> Iterator[RunFolder]:
    """A copy lies where the run does within the project, unless something else is there."""
    there = Path(home.path)
    path = project.root / home.cwd / "outputs" / name / there.name
    if Path(home.project) in there.parents:
        path = project.root / there.relative_to(home.project)
    yield RunFolder(path)
    yield from (RunFolder(f"{path}-on-{home.host}" + f"-{n}" * (n > 1)) for n in itertools.count(1))


def forget_if_empty(copy: RunFolder) -> None:
    """The host has removed the folder of a launch that started nothing."""
    if not copy.job_numbers() and os.listdir(copy.path) == [MARKER]:
        shutil.rmtree(copy.path)


def _note(copy: RunFolder, about: Message) -> None:
    """The record keeps its time, by which the latest run is found."""
    if json.loads(files.read_bytes(copy.record)) != about["record"]:
        written = copy.record.stat().st_mtime_ns
        files.write(copy.record, about["record"])
        os.utime(copy.record, ns=(written, written))
    if about["stage"]:
        files.write(copy.stage_record, about["stage"])
    if "jobs" in about:
        news = {"seen": about["jobs"], "may_grow": about["may_grow"], "stage": about["standing"]}
        files.write(copy.home, replace(home_of(copy), seen_at=time.time(), **news))


def note_change(copy: RunFolder, named: Iterable[str] = ()) -> None:
    """We are starting jobs in the run, so it is the latest, and what we know of it is out of date."""
    home = home_of(copy)
    files.write(copy.home, replace(home, named=sorted({*home.named, *named}), seen=[], seen_at=0, may_grow=True))
    copy.record.touch()


def find_there(project: Project, place: ssh.Place, word: str | None) -> RunFolder:
    """Return a copy of the run that the word means on the host, wherever it was launched from."""
    with Session(place) as session:
        (about,) = session.ask(to="look", cwd=project.cwd(), runs=[word])["runs"]
    if not (about and about["record"]):
        raise Refused(f"{place} has no run{f' {word!r}' if word else ''}. `list --on` shows its runs.")
    return adopt(project, place.host, project.cwd(), about)


def look(runs: Iterable[RunFolder], may_prompt: bool = True) -> dict[Path, Refused]:
    """Ask each host once how its jobs fare. Return why not, for each copy that is now out of date."""
    by_place, problems = defaultdict(list), {}
    for copy in runs:
        by_place[place_of(copy)].append(copy)
    for place, copies in by_place.items():
        try:
            with Session(place, may_prompt) as session:
                answers = session.ask(to="look", cwd="", runs=[home_of(copy).path for copy in copies])["runs"]
            for copy, about in zip(copies, answers, strict=True):
                if about and about["record"] and about["record"]["created"] == copy.read().created:
                    _note(copy, about)
                else:
                    problems[copy.path] = Refused(f"{place.host} no longer has the run in {home_of(copy).path}.")
        except Refused as problem:
            problems |= {copy.path: problem for copy in copies}
    for path in problems:
        doubt(RunFolder(path))
    return problems


def doubt(copy: RunFolder) -> None:
    """What the host last said of live jobs no longer counts."""
    if (home := home_of(copy)).seen_at:
        files.try_write(copy.home, replace(home, seen_at=0))


def fetch(copy: RunFolder, everything: bool = False, may_prompt: bool = True) -> None:
    """Nothing here is deleted. The jobs are looked at first, so the files of those that had ended are whole."""
    was_whole = home_of(copy).is_whole
    if problems := look([copy], may_prompt):
        raise problems[copy.path]
    home = home_of(copy)
    options = [f"--exclude={pattern}" for pattern in _NEVER]
    if not everything:
        options += [*(f"--include={pattern}" for pattern in _RECORDS), "--exclude=*", "--prune-empty-dirs"]
    if home.fetched is not None and not was_whole:  # A live run may rewrite a file at the same size, within a second.
        options.append("--checksum")
    ssh.pull(home.host, home.path, copy.path, options)
    files.write(copy.home, replace(home, fetched=home.seen, seen_at=time.time()))


def bring_home(run: RunFolder, everything: bool) -> None:
    """Fetch at the user's word, and say what the copy lacks."""
    if not copy_state.is_copy(run):
        raise Refused(f"{run} is a run of this machine, so there is nothing to fetch. For another host's, add --on.")
    fetch(run, everything)
    if not home_of(run).is_whole:
        Screen().say(f"{run} has not ended. `fetch` it again once it has.")
    for path in run.path.rglob("*") if everything else ():
        if path.is_symlink() and run.meta not in path.parents and not real(path).is_relative_to(real(run.path)):
            Screen().say(f"warning: {shown(path)} is a link to {os.readlink(path)}, which is not fetched")


def wait(copy: RunFolder, timeout: float | None) -> None:
    """Return once the host has no live job in the run. Where it cannot be asked, only a whole copy proves that."""
    began = time.monotonic()
    while True:
        problems = look([copy], may_prompt=not home_of(copy).is_whole)
        home = home_of(copy)
        if problems and not home.is_whole:
            raise problems[copy.path]
        if not (home.may_grow or any(records.State(each["state"]).live for each in home.seen)):
            return
        waited = time.monotonic() - began
        if timeout is not None and waited >= timeout:
            raise TimeoutError(f"{copy} is still live after {timeout:g} s")
        pause = min(0.5 + waited / 10, _LONGEST_PAUSE_S)
        time.sleep(pause if timeout is None else min(pause, timeout - waited))


def refresh(run: RunFolder) -> RunFolder:
    """Bring a copy up to date before it is read, or say why it is read as it is. Any other run is left alone."""
    if home := copy_state.home_of(run):
        try:
            fetch(run, may_prompt=not home.is_whole)
        except (Refused, OSError) as problem:
            read_as_it_is(run, problem)
    return run


def read_as_it_is(copy: RunFolder, problem: Exception) -> None:
    doubt(copy)
    has = "has not been fetched" if home_of(copy).fetched is None else "is shown as it was last fetched"
    Screen().say(f"{problem}\n{copy} {has}.")
