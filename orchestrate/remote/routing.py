"""Sends a launch or a verb to the host that it belongs on."""

import argparse
import contextlib
import itertools
import os

from orchestrate.console.screen import Screen
from orchestrate.launch.request import LaunchRequest
from orchestrate.remote import commands, copies, copy_state, session, ssh
from orchestrate.remote.project import Project
from orchestrate.remote.wire import Kind
from orchestrate.runs import files, find
from orchestrate.runs.folder import RunFolder
from orchestrate.util.errors import Refused

_READ_HERE = ("plot", "diff")  # A figure is wanted on this machine, and two jobs may be on two hosts.
_READING = ("status", "metrics", "logs", "wait")  # A copy will do for these, where the host cannot be reached.
_CHANGING = ("resume", "cancel", "clean")


def launch_elsewhere(request: LaunchRequest, on: str | None) -> int | None:
    """Return the exit status, or None if the launch belongs on this machine."""
    if (place := commands.place_for(request, on)) is None:
        return None
    ending, copy = commands.launch(request, place)
    return _conclude(ending, place.host, copy, starts_jobs=True)


def _conclude(ending: session.Ending, host: str, copy: RunFolder | None, starts_jobs: bool) -> int:
    if not ending.is_known and starts_jobs:
        Screen().say(commands.after_a_loss(ending, host, copy), alarm=True)
    elif not ending.is_known:
        Screen().say(f"the connection to {host} was lost. A run there goes on: give the command again.", alarm=True)
    elif ending.kept.get(Kind.OUT) and copy:  # It is a detached run's folder.
        session.show(Kind.OUT, os.fsencode(copy.path) + b"\n")
    return ending.code


def serve_verb(argv: list[str], options: argparse.Namespace) -> int:
    """The verb's own flags pass as they are, so a new one needs nothing here."""
    name, project = argv[0], Project.here()
    if name == "doctor" and options.on is not None:
        from orchestrate.remote import doctor

        return doctor.check(argv, options, project)
    if name == "list" and options.on is not None:
        place = project.place(options.on)
        return _conclude(commands.obey(place, project.cwd(), {"argv": argv}), place.host, None, starts_jobs=False)
    if name == "list":
        _look_at_all(project)
    elif name == "diff":
        _fetch_jobs(options)
    elif "run" in options or "runs" in options:
        return _serve_for_runs(argv, options, project)
    elif options.on:
        raise Refused(f"`{name}` works on this machine alone. Leave out --on.")
    return int(options.subcommand(options))


def _look_at_all(project: Project) -> None:
    for note in commands.settle(project)[1].values():
        Screen().say(f"a launch of {note.name} may have started on {note.host}, which cannot be reached")
    live = []
    for run in find.recent():
        with contextlib.suppress(files.Damaged):  # The list says so.
            live += [run] if (home := copy_state.home_of(run)) and not home.is_whole else []
    for problem in dict.fromkeys(map(str, copies.look(live, may_prompt=False).values())):
        Screen().say(problem)


def _fetch_jobs(options: argparse.Namespace) -> None:
    if options.on:
        raise Refused("`diff` finds each job's host by itself. Leave out --on; `fetch --on` makes a run known here.")
    found = filter(None, map(copies.holding, (options.first, options.second)))
    for path in dict.fromkeys(run.path for run, _ in found):
        copies.refresh(RunFolder(path))


def _serve_for_runs(argv: list[str], options: argparse.Namespace, project: Project) -> int:
    name, is_single = argv[0], "run" in options
    if name == "resume" and options.run and "=" in options.run and not os.path.exists(options.run):
        options.run, options.overrides = None, [options.run, *options.overrides]
    given = [options.run] if is_single else options.runs or [None]
    runs = _runs(given, options.on, project)
    # These flags take the word after them, which may have been meant as a run. The verb itself decides that.
    taken = [word for flag, word in itertools.pairwise(argv) if flag in ("--group", "--smooth")]
    maybe = [run for word in taken for run in find.matching(word)[:1]]
    remote = [run for run in runs + maybe if run and copy_state.is_copy(run)]
    if not remote or None in runs:
        return int(options.subcommand(options))
    if given != [None] or options.on:
        paths = [str(run.path) for run in runs if run]
        vars(options).update({"run": paths[0]} if is_single else {"runs": paths})
    is_one_place = len(remote) == len(runs) and len(set(map(copies.place_of, remote))) == 1 and not maybe
    if is_one_place and name not in (*_READ_HERE, "fetch"):
        try:
            return _forward(argv, options, remote)
        except ssh.Unreachable as problem:
            _fall_back(name, options, remote, problem)
    elif name != "fetch":
        for copy in remote:
            copies.refresh(copy)
    return int(options.subcommand(options))


def _runs(words: list[str | None], on: str | None, project: Project) -> list[RunFolder | None]:
    if on is not None:
        return [_run_on(on, word, project) for word in words]
    unanswered = commands.settle(project)[1]
    runs = list(map(copies.named, words))
    for path, note in unanswered.items():  # An older run must not be taken for the one that the user means.
        for word, run in zip(words, runs, strict=True):
            if word in (None, note.name) and not (run and run.record.stat().st_mtime > path.stat().st_mtime):
                raise Refused(
                    f"the state of {note.name} is unknown: its launch may have started on {note.host}, which cannot "
                    f"be reached. Try again, or give another run's folder. To forget that launch, remove {path}"
                )
    return runs


def _run_on(on: str, word: str | None, project: Project) -> RunFolder:
    """Without a DIR, a run that is known to be on that host is meant, whichever its DIR."""
    place, known = project.place(on), copies.named(word)
    home = copy_state.home_of(known) if known else None
    if known and home and home.host == place.host and ((word and os.path.exists(word)) or not place.has_folder):
        return known
    return copies.find_there(project, place, word)


def _forward(argv: list[str], options: argparse.Namespace, runs: list[RunFolder]) -> int:
    name, homes, place = argv[0], list(map(copies.home_of, runs)), copies.place_of(runs[0])
    instead = {"run": homes[0].path} if "run" in options else {"runs": [home.path for home in homes]}
    if name == "resume":
        instead["overrides"] = options.overrides
    expected = {home.path: run.read().created for home, run in zip(homes, runs, strict=True)}
    ending = commands.obey(
        place,
        homes[0].cwd,
        {"argv": argv, "instead": instead, "created": expected},
        outlives=name in _CHANGING,
        sends=getattr(options, "current_code", False),
        may_prompt=not (name in _READING and all(home.is_whole for home in homes)),
        reads_input=name == "clean" and not options.yes,
        keep=[Kind.OUT] * getattr(options, "detach", False),
        changes=runs[0] if name == "resume" else None,
    )
    return _conclude(ending, place.host, runs[0], name == "resume" or getattr(options, "follow", False))


def _fall_back(name: str, options: argparse.Namespace, runs: list[RunFolder], problem: ssh.Unreachable) -> None:
    """Let the verb read the copies, or refuse where they cannot answer it."""
    for copy in runs:
        home = copies.home_of(copy)
        needs_end = name == "wait" or getattr(options, "follow", False)
        lacks_files = name != "status" and home.fetched is None
        if name not in _READING or lacks_files or (needs_end and not home.is_whole):
            raise Refused(f"{problem}\nThe state of {copy} is unknown.")
        copies.read_as_it_is(copy, problem)
