"""Runs a subcommand, or a method of `Run`, where it belongs: on the run's host, or here on a copy."""

import argparse
import contextlib
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrate.cli import watching
from orchestrate.cli.options import is_override
from orchestrate.console.screen import Screen
from orchestrate.console.watch.watched import may_be_live
from orchestrate.remote import copies, lost_launches, rsync, run_names, ssh, terminal
from orchestrate.remote.copy_state import home_of, home_of_copy, host_of
from orchestrate.remote.laptop_output import Output
from orchestrate.remote.messages import Describe, Method, Order, Subcommand
from orchestrate.remote.project import Project
from orchestrate.remote.session import Session
from orchestrate.runs import files, find
from orchestrate.runs.folder import RunFolder
from orchestrate.util.errors import Refused

_ALWAYS_HERE = ("plot", "fetch")  # A figure is wanted on this machine.
_READING = ("status", "metrics", "logs", "wait")  # A copy will do for these, where the host cannot be reached.
_CHANGING = ("resume", "cancel", "clean")  # Subcommands that must not end halfway with the connection.


def run_subcommand(argv: list[str], options: argparse.Namespace) -> int:
    """Return the exit status. A subcommand's own flags pass as they are, so a new one needs nothing here."""
    name = argv[0]
    project = Project.here()
    if name == "doctor" and options.on is not None:
        return _doctor(argv, options, project)
    if name == "list" and options.on is not None:
        place = project.place(options.on)
        with Session(place) as session:
            ending = session.run(Order(Subcommand(argv), project.cwd()))
        return ending.conclude(place.host, None, has_live_run=False)
    if name == "watch" and not options.runs and options.on is not None:
        return _watch_all(argv, options.on, project)
    if name == "list":
        _survey_all(project)
    elif name == "diff":
        _refresh_jobs(options)
    elif "run" in options or "runs" in options:
        return _run_for_runs(argv, options, project)
    elif options.on and name != "hold":  # A hold is a launch, and finds its way as one.
        raise Refused(f"`{name}` works on this machine alone. Leave out --on.")
    return _run_here(options)


def call_on_host(copy: RunFolder, method: str, **arguments: Any) -> Any:
    """Call a method of `Run` on the host. Return its result, in which a path is text."""
    home = home_of_copy(copy)
    created = {home.path: copy.read().created}
    order = Order(Method(home.path, method, arguments), home.cwd, created=created, outlives_connection=True)
    with Session(copies.place_of(copy), Output(bytearray(), bytearray())) as session:
        if method == "resume":
            copies.note_change(copy)
        ending = session.run(order)
    ending.raise_unless_done(home.host, copy)
    return ending.result


def _run_here(options: argparse.Namespace) -> int:
    try:
        return int(options.subcommand(options))
    except ssh.Dropped as dropped:
        Screen().say(f"{dropped} Give the command again.", alarm=True)
        return ssh.FAILED


def _survey_all(project: Project) -> None:
    for note in lost_launches.recall(project).unknown.values():
        Screen().say(f"a launch of {note.name} may have started on {note.host}, which cannot be reached")
    live = []
    for run in find.recent():
        with contextlib.suppress(files.Damaged):  # The list says so.
            home = home_of(run)
            if home and not home.is_whole:
                live.append(run)
    problems = copies.survey(live, may_prompt=False)
    for text in dict.fromkeys(map(str, problems.values())):
        Screen().say(text)


def _refresh_jobs(options: argparse.Namespace) -> None:
    """The two jobs of a `diff` may be on two hosts."""
    if options.on:
        raise Refused("`diff` finds each job's host by itself. Leave out --on; `fetch --on` makes a run known here.")
    found = filter(None, map(run_names.holding, (options.first, options.second)))
    for path in dict.fromkeys(run.path for run, _ in found):
        copies.refresh(RunFolder(path))


# Subcommands that take runs


def _run_for_runs(argv: list[str], options: argparse.Namespace, project: Project) -> int:
    name = argv[0]
    if name == "resume" and options.run and is_override(options.run):
        options.overrides = [options.run, *options.overrides]
        options.run = None
    words = run_names.words_of(options)
    runs = _runs(words, options.on, project)
    maybe = run_names.runs_taken_by_flags(argv)
    remote = [run for run in runs + maybe if run and run.is_copy()]
    if not remote or None in runs:
        return _run_here(options)

    if name == "watch" and words == [None]:  # The latest run is on a host.
        if any(may_be_live(run) for run in find.recent() if not run.is_copy()):
            return _run_here(options)
        return _watch_all(argv, str(copies.place_of(remote[0])), project)
    if words != [None] or options.on:
        vars(options).update(_naming(options, [str(run.path) for run in runs if run]))
    is_one_place = len(remote) == len(runs) and len(set(map(copies.place_of, remote))) == 1 and not maybe
    if is_one_place and name not in _ALWAYS_HERE:
        try:
            return _forward(argv, options, remote)
        except ssh.Unreachable as problem:
            _fall_back(name, options, remote, problem)
    elif name == "watch":
        raise Refused("`watch` shows the runs of one host at a time. Name only those.")
    elif name != "fetch":
        for copy in remote:
            copies.refresh(copy)
    return _run_here(options)


def _naming(options: argparse.Namespace, folders: list[str]) -> dict[str, Any]:
    """Return the options by which the subcommand takes these runs."""
    return {"run": folders[0]} if "run" in options else {"runs": folders}


def _runs(words: list[str | None], on: str | None, project: Project) -> list[RunFolder | None]:
    if on is not None:
        return [_run_on(on, word, project) for word in words]
    unknown = lost_launches.recall(project).unknown
    runs = list(map(run_names.named, words))
    for path, note in unknown.items():  # An older run must not be taken for the one that the user means.
        for word, run in zip(words, runs, strict=True):
            is_newer = run and run.record.stat().st_mtime > path.stat().st_mtime
            if word in (None, note.name) and not is_newer:
                raise Refused(
                    f"the state of {note.name} is unknown: its launch may have started on {note.host}, which cannot "
                    f"be reached. Try again, or give another run's folder. To forget that launch, remove {path}"
                )
    return runs


def _run_on(on: str, word: str | None, project: Project) -> RunFolder:
    """Without a DIR, a run that is known to be on that host is meant, whichever its DIR."""
    place = project.place(on)
    known = run_names.named(word)
    home = home_of(known) if known else None
    is_folder = word and os.path.exists(word)
    if known and home and home.host == place.host and (is_folder or not place.has_folder):
        return known
    return copies.find_on_host(project, place, word)


def _forward(argv: list[str], options: argparse.Namespace, runs: list[RunFolder]) -> int:
    name = argv[0]
    homes = list(map(home_of_copy, runs))
    replacements = _naming(options, [home.path for home in homes])
    if name == "resume":
        replacements["overrides"] = options.overrides
    order = Order(
        Subcommand(argv, replacements),
        homes[0].cwd,
        created={home.path: run.read().created for home, run in zip(homes, runs, strict=True)},
        outlives_connection=name in _CHANGING,
    )
    contents = None
    if name == "resume" and options.current_code:
        project = copies.project_of(runs[0])
        shipment = project.to_send(homes[0].named, runs[0].read().command)
        order = replace(order, manifest=shipment.manifest, folder_mode=project.mode())
        contents = shipment.contents

    place = copies.place_of(runs[0])
    output = Output(out=bytearray() if getattr(options, "detach", False) else None)
    copies_will_do = name in _READING and all(home.is_whole for home in homes)
    reads_input = name == "attach" or (name == "clean" and not options.yes)
    with Session(place, output, may_prompt=not copies_will_do) as session:
        if name == "watch":
            return _watch(session, order, place.host)
        if name == "resume":
            copies.note_change(runs[0])
        ending = session.run(order, contents, reads_input=reads_input)
    return ending.conclude(place.host, runs[0], has_live_run=name == "resume" or getattr(options, "follow", False))


def _fall_back(name: str, options: argparse.Namespace, runs: list[RunFolder], problem: ssh.Unreachable) -> None:
    """Let the subcommand read the copies, or refuse where they cannot answer it."""
    needs_end = name == "wait" or getattr(options, "follow", False)
    for copy in runs:
        home = home_of_copy(copy)
        lacks_files = name != "status" and home.fetched is None
        if name not in _READING or lacks_files or (needs_end and not home.is_whole):
            raise Refused(f"{problem}\nThe state of {copy} is unknown.")
        copies.read_as_it_is(copy, problem)


# watch


def _watch_all(argv: list[str], on: str, project: Project) -> int:
    """Without a DIR, that of the latest run which is known to be on that host is meant."""
    place = project.place(on)
    known = next((run for run in find.recent() if host_of(run) == place.host), None)
    if known and not place.has_folder:
        place = copies.place_of(known)
    with Session(place) as session:
        return _watch(session, Order(Subcommand(argv), project.cwd()), place.host)


def _watch(session: Session, order: Order, host: str) -> int:
    """The screen is drawn on the host, where the files are, so only what changes on it crosses the network."""
    assert isinstance(order.task, Subcommand)
    if not watching.has_terminal():
        return session.run(order).conclude(host, None, has_live_run=False)
    task = replace(order.task, replacements=order.task.replacements | {"has_laptops_terminal": True})
    with terminal.lent(session.send):
        ending = session.run(replace(order, task=task), reads_input=True)
    if not ending.is_known:
        terminal.reset()
    return ending.conclude(host, None, has_live_run=False)


# doctor --on


def _doctor(argv: list[str], options: argparse.Namespace, project: Project) -> int:
    """Check the login, the command, sending and fetching. Then have the host check itself."""
    from orchestrate.cli.doctor.findings import OK, PROBLEM, Finding, Results

    place = project.place(options.on)
    results = Results(options.json)
    try:
        connection = ssh.connect(place.host)
        results.add(Finding(OK, f"ssh logs in to {place.host}"))
        with Session(place) as session:
            facts = session.ask(Order(Describe()))
        results.add(Finding(OK, f"orchestrate answers there, from {facts['command']}"))

        shipment = project.to_send()
        order = Order(Describe(), project.cwd(), shipment.manifest, folder_mode=project.mode())
        with Session(place) as session:
            session.ask(order, shipment.contents)
        results.add(Finding(OK, f"the project's {len(shipment.manifest.files)} file(s) are in {facts['project']}"))
        with tempfile.TemporaryDirectory() as folder:
            received = ssh.Place(place.host, f"{facts['project']}/{find.RECEIVED}")
            rsync.pull(connection, received, Path(folder), ["--exclude=*"])
        results.add(Finding(OK, "rsync fetches from there"))

        if not (options.backend or options.inside):
            argv = [*argv, "-l"]
            if facts["has_slurm"]:
                results.add(
                    Finding(OK, "it has sbatch. What follows checks the host itself: add -g to check an allocation")
                )
        output = Output(out=bytearray() if options.json else None)
        with Session(place, output) as session:
            ending = session.run(Order(Subcommand(argv), project.cwd()))
        if not ending.is_known:
            raise ssh.Dropped(place.host)
        if output.out:
            results.add_json(output.out)
        elif options.json:
            results.add(Finding(PROBLEM, ending.refusal or f"`doctor` has ended there with status {ending.code}"))
    except Refused as refusal:
        results.add(Finding(PROBLEM, str(refusal)))
        return results.conclude()
    results.conclude()
    return ending.code
