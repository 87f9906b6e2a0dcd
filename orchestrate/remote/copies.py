"""The laptop's copies of runs: making one, asking its host about it, and fetching its files.

A copy begins as two records, by which subcommands find the run and its host.
"""

import contextlib
import itertools
import json
import math
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from orchestrate.console.screen import Screen
from orchestrate.console.waiting import Event
from orchestrate.remote import rsync, ssh
from orchestrate.remote.copy_state import Home, home_of, home_of_copy
from orchestrate.remote.messages import Order, RunReport, Survey
from orchestrate.remote.project import Project
from orchestrate.remote.session import Session
from orchestrate.runs import files, find, records
from orchestrate.runs.folder import MARKER, RunFolder, real, shown
from orchestrate.util.clock import Backoff
from orchestrate.util.errors import Refused

# Files that mean something only on the host, or are the copy's own.
_NEVER_IN_MARKER = ("run.json", "remote.json", "leads", "heartbeats", "waiting.txt", "launches/*/linked")
_NEVER = [*(f"/{MARKER}/{name}" for name in _NEVER_IN_MARKER), ".*.tmp", "__pycache__"]
_OUR_PACKAGE = f"/{MARKER}/orchestrate"
_RECORDS = [f"/{MARKER}/**", "/.submitit/**", ".hydra/*", "*.log", "/*.yaml", "events.out.tfevents.*", "*/"]
_LONGEST_PAUSE_S = 30


# Where a copy belongs


def place_of(copy: RunFolder) -> ssh.Place:
    home = home_of_copy(copy)
    return ssh.Place(home.host, home.project)


def project_of(copy: RunFolder) -> Project:
    """Return the project to send for that run. Another project's files must not take the place of the run's own."""
    project = Project.here()
    if project.name_of(copy.path) is None:
        raise Refused(f"{copy} is not a run of the project in {project.root}. Give the command in its own project.")
    return project


def find_on_host(project: Project, place: ssh.Place, word: str | None) -> RunFolder:
    """Return a copy of the run that the word means on the host, wherever it was launched from."""
    (report,) = _ask(place, [word], project.cwd())
    if not (report and report.record):
        which = f" {word!r}" if word else ""
        raise Refused(f"{place} has no run{which}. `list --on` shows its runs.")
    return adopt(project, place.host, project.cwd(), report)


# Making


def adopt(project: Project, host: str, cwd: str, report: RunReport) -> RunFolder:
    """Return the copy of a run that the host has reported. If it is new, it is made."""
    home = Home(host, report.project, cwd, report.path)
    record = files.decode(records.Run, report.record)
    for copy in _candidates(project, home, record.name):
        with contextlib.suppress(FileExistsError, NotADirectoryError, files.Damaged):
            copy.path.mkdir(parents=True, exist_ok=True)
            contents = {copy.home.name: home, copy.record.name: record}
            if not os.listdir(copy.path) and files.create_folder(copy.meta, contents):
                os.utime(copy.record, (record.created, record.created))  # Only a launch makes it the latest.
                break
            known = home_of(copy)
            if known and (known.host, known.path, copy.read().created) == (host, home.path, record.created):
                break
    _write_down(copy, report)
    find.remember(copy)
    return copy


def _candidates(project: Project, home: Home, name: str) -> Iterator[RunFolder]:
    """A copy lies where the run does within the project, unless something else is there."""
    there = Path(home.path)
    path = project.root / home.cwd / "outputs" / name / there.name
    if Path(home.project) in there.parents:
        path = project.root / there.relative_to(home.project)
    yield RunFolder(path)
    yield RunFolder(f"{path}-on-{home.host}")
    for number in itertools.count(2):
        yield RunFolder(f"{path}-on-{home.host}-{number}")


def forget_if_empty(copy: RunFolder) -> None:
    """Remove the copy of a launch that started nothing, as the host has removed the run."""
    if not copy.job_numbers() and os.listdir(copy.path) == [MARKER]:
        shutil.rmtree(copy.path)


def _write_down(copy: RunFolder, report: RunReport) -> None:
    if json.loads(files.read_bytes(copy.record)) != report.record:
        written = copy.record.stat().st_mtime_ns  # The record keeps its time, by which the latest run is found.
        files.write(copy.record, report.record)
        os.utime(copy.record, ns=(written, written))
    if report.stage:
        files.write(copy.stage_record, report.stage)
    if report.jobs is not None:
        home = home_of_copy(copy)
        home = replace(home, seen=report.jobs, seen_at=time.time(), may_grow=report.may_grow, stage=report.stage_state)
        files.write(copy.home, home)


def note_change(copy: RunFolder, named_files: Iterable[str] = ()) -> None:
    """Note that jobs are being started in the run, so it is the latest, and what we know of it is out of date."""
    home = home_of_copy(copy)
    names = sorted({*home.named, *named_files})
    files.write(copy.home, replace(home, named=names, seen=[], seen_at=0, may_grow=True))
    copy.record.touch()


# Asking the host


def _ask(place: ssh.Place, words: list[str | None], cwd: str = "", may_prompt: bool = True) -> list[RunReport | None]:
    with Session(place, may_prompt=may_prompt) as session:
        answers = session.ask(Order(Survey(words), cwd))
    return [answer and files.decode(RunReport, answer) for answer in answers]


def survey(runs: Iterable[RunFolder], may_prompt: bool = True) -> dict[Path, Refused]:
    """Ask each host once about its jobs. Return the problem of each copy that is now out of date."""
    by_place = defaultdict(list)
    for copy in runs:
        by_place[place_of(copy)].append(copy)
    problems = {}
    for place, copies in by_place.items():
        try:
            reports = _ask(place, [home_of_copy(copy).path for copy in copies], may_prompt=may_prompt)
            for copy, report in zip(copies, reports, strict=True):
                if report and report.record and report.record["created"] == copy.read().created:
                    _write_down(copy, report)
                else:
                    problems[copy.path] = Refused(f"{place.host} no longer has the run in {home_of_copy(copy).path}.")
        except Refused as problem:
            problems |= {copy.path: problem for copy in copies}
    for path in problems:
        _mark_stale(RunFolder(path))
    return problems


def _mark_stale(copy: RunFolder) -> None:
    """Note that what the host last said of live jobs no longer counts."""
    home = home_of_copy(copy)
    if home.seen_at:
        files.try_write(copy.home, replace(home, seen_at=0))


def wait(copy: RunFolder, timeout: float | None, until: Collection[Event]) -> None:
    """Return once the host has no live job in the run. Where it cannot be asked, only a whole copy proves that."""
    backoff = Backoff(_LONGEST_PAUSE_S, shortest_s=0.5)
    while True:
        problems = survey([copy], may_prompt=not home_of_copy(copy).is_whole)
        home = home_of_copy(copy)
        if problems and not home.is_whole:
            raise problems[copy.path]
        if not (home.may_grow or any(records.State(each["state"]).live for each in home.seen)):
            return
        if Event.FAILED in until and any(each["state"] == records.State.FAILED for each in home.seen):
            return
        if Event.STALLED in until and any(each.get("is_stalled") for each in home.seen):
            return
        left_s = math.inf if timeout is None else timeout - backoff.waited_s()
        if left_s <= 0:
            raise TimeoutError(f"{copy} is still live after {timeout:g} s")
        backoff.sleep(at_most_s=left_s)


# Fetching


def fetch(run: RunFolder, everything: bool) -> None:
    """Fetch because the user has asked for it, and say what the copy lacks."""
    if not run.is_copy():
        raise Refused(f"{run} is a run of this machine, so there is nothing to fetch. For another host's, add --on.")
    _fetch(run, everything)
    if not home_of_copy(run).is_whole:
        Screen().say(f"{run} has not ended. `fetch` it again once it has.")
    if everything:
        for path in run.path.rglob("*"):
            if path.is_symlink() and run.meta not in path.parents and not real(path).is_relative_to(real(run.path)):
                Screen().say(f"warning: {shown(path)} is a link to {os.readlink(path)}, which is not fetched")


def refresh(run: RunFolder) -> RunFolder:
    """Bring a copy up to date before it is read, or say why it is read as it is. Any other run is left alone."""
    if home := home_of(run):
        try:
            _fetch(run, everything=False, may_prompt=not home.is_whole)
        except (Refused, OSError) as problem:
            read_as_it_is(run, problem)
    return run


def read_as_it_is(copy: RunFolder, problem: Exception) -> None:
    _mark_stale(copy)
    if home_of_copy(copy).fetched is None:
        Screen().say(f"{problem}\n{copy} has not been fetched.")
    else:
        Screen().say(f"{problem}\n{copy} is shown as it was last fetched.")


def _fetch(copy: RunFolder, everything: bool, may_prompt: bool = True) -> None:
    """Nothing is deleted. The jobs are surveyed first, so the files of those that had ended are whole."""
    was_whole = home_of_copy(copy).is_whole
    if problems := survey([copy], may_prompt):
        raise problems[copy.path]
    home = home_of_copy(copy)
    options = [f"--exclude={pattern}" for pattern in _NEVER]
    if not everything:
        options.append(f"--exclude={_OUR_PACKAGE}")
        options += [f"--include={pattern}" for pattern in _RECORDS]
        options += ["--exclude=*", "--prune-empty-dirs"]
    if home.fetched is not None and not was_whole:  # A live run may rewrite a file at the same size, within a second.
        options.append("--checksum")
    rsync.pull(ssh.connect(home.host, may_prompt), ssh.Place(home.host, home.path), copy.path, options)
    files.write(copy.home, replace(home, fetched=home.seen, seen_at=time.time()))
