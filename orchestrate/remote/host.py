"""`orchestrate --from-laptop=VERSION`, which ssh runs on the host: reads an order, takes the project in, and obeys."""

import contextlib
import os
import pickle
import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from orchestrate import __version__
from orchestrate.cli import flags
from orchestrate.cli.main import FROM_LAPTOP
from orchestrate.launch.request import Origin
from orchestrate.remote import copy_state, host_output
from orchestrate.remote.messages import (
    Console,
    Describe,
    Kind,
    Launch,
    Manifest,
    Method,
    Order,
    Recall,
    Report,
    RunReport,
    Subcommand,
    Survey,
)
from orchestrate.remote.receiving import ProjectFolder, ProjectLock
from orchestrate.runs import files, find, ledger
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.locks import Lock
from orchestrate.util.errors import Refused, RefusedExit, exit_on_refusal, refusal_of
from orchestrate.util.words import plain

_MOST_NAMED = 6


@dataclass
class _Command:
    """A launch, a subcommand or a method that is ready to start."""

    order: Order
    console: Console
    folder: ProjectFolder
    lock: ProjectLock | None  # A launch holds it until it has its snapshot.
    has_reported_jobs: bool = False


_reports_fd = -1  # A duplicate of stdout, as a detached launch points descriptor 1 at stderr for a while.
_command: _Command | None = None  # None in the driver of a detached search, which also calls `note_snapshot`.


def serve_laptop(argv: list[str]) -> int:
    """Return the exit status. After `_start_anew`, the second word is a descriptor from which to read the command."""
    global _reports_fd
    _reports_fd = os.dup(1)
    with exit_on_refusal():
        if argv[0] != FROM_LAPTOP + __version__:
            raise Refused(f"this host has orchestrate {__version__}, and the laptop another. Give both the same.")
    if argv[1:]:
        return _run(_take_over(int(argv[1])))

    with contextlib.suppress(PermissionError):  # The process leads its own group already.
        os.setsid()  # The laptop's Ctrl-C is for this process and its children, and not for the shell above it.
    ready = Report(Kind.READY, [os.uname().nodename, os.getpid()]).encode()
    os.write(2, ready)
    os.write(1, ready)
    try:
        folder, order, console = pickle.load(sys.stdin.buffer)
        command = _prepare(ProjectFolder(Path(os.path.realpath(Path.home() / folder))), order, console)
    except (EOFError, pickle.UnpicklingError):  # The laptop has gone.
        return 1
    except (Refused, OSError) as error:
        _report(Kind.REFUSAL, str(refusal_of(error) if isinstance(error, OSError) else error))
        return 2
    if command is None:
        return 0
    if program := _other_program(command):
        _start_anew(program, command)
    return _run(command)


def _report(kind: Kind, value: Any = None) -> None:
    with contextlib.suppress(OSError), open(_reports_fd, "wb", closefd=False) as pipe:  # The laptop may have gone.
        pipe.write(Report(kind, value).encode())


# Before the command


def _prepare(folder: ProjectFolder, order: Order, console: Console) -> _Command | None:
    """Bring the project up to date, and go there. Return None if nothing is left to run, as after a question."""
    task = order.task
    for path, created in order.created.items():
        if RunFolder(path).is_gone() or RunFolder(path).read().created != created:
            _report(Kind.GONE, path)
            return None
    if order.manifest or isinstance(task, Recall):
        folder.create(order.folder_mode)
    cwd = folder.root / order.cwd
    if order.manifest:
        cwd.mkdir(parents=True, exist_ok=True)
    os.chdir(cwd if cwd.is_dir() else Path.home())
    os.environ["PWD"] = os.getcwd()

    lock = _receive(folder, order.manifest) if order.manifest else None
    if isinstance(task, Launch):
        if folder.has_answer(task.token):
            raise Refused("the laptop has abandoned this launch.")
    elif lock:
        lock.release()
        lock = None
    if isinstance(task, Survey | Recall | Describe):
        _report(Kind.RESULT, _answer(folder, task))
        return None
    return _Command(order, console, folder, lock)


def _receive(folder: ProjectFolder, manifest: Manifest) -> ProjectLock:
    is_first = folder.is_new()
    lock = folder.receive(manifest.files, _ask_for_files)
    if is_first:
        _name_missing(folder, manifest.left_out, "only code and configs are sent, and not")
    _name_missing(folder, manifest.withheld, "what git ignores or only you can read is not sent:")
    return lock


def _ask_for_files(checksums: list[str], into: Path) -> None:
    _report(Kind.NEEDED, [str(into), checksums])
    if not sys.stdin.buffer.readline():
        raise EOFError


def _name_missing(folder: ProjectFolder, names: list[str], reason: str) -> None:
    missing = [name for name in names if not os.path.lexists(folder.root / name)]
    if len(missing) > _MOST_NAMED:
        missing[_MOST_NAMED:] = ["..."]
    if missing:
        fix = f"If your jobs read that, copy it to {folder.root}"
        with contextlib.suppress(OSError):  # The laptop has gone.
            print(f"{reason} {plain(', '.join(missing))}. {fix}", file=sys.stderr)


def _other_program(command: _Command) -> list[str] | None:
    """Return what a new interpreter has to run, where this one differs from a command typed in the project."""
    manifest = command.order.manifest
    if manifest and manifest.launcher:  # `python launch.py` runs the package and the conf/ beside it.
        return [str(command.folder.root / manifest.launcher)]
    search_path = os.environ.get("PYTHONPATH")
    if search_path and not all(map(os.path.isabs, search_path.split(os.pathsep))):  # Python resolves it as it starts.
        return sys.orig_argv[1:-1]
    return None


def _start_anew(program: list[str], command: _Command) -> NoReturn:
    with tempfile.TemporaryFile() as file:
        pickle.dump(command, file)
        file.seek(0)
        os.set_inheritable(file.fileno(), True)
        if command.lock:
            os.set_inheritable(command.lock.fd, True)
        os.execv(sys.executable, [sys.executable, *program, FROM_LAPTOP + __version__, str(file.fileno())])


def _take_over(fd: int) -> _Command:
    with open(fd, "rb") as file:
        command: _Command = pickle.load(file)
    if command.lock:
        os.set_inheritable(command.lock.fd, False)
    return command


# Questions


def _answer(folder: ProjectFolder, question: Survey | Recall | Describe) -> Any:
    if isinstance(question, Survey):
        found = map(find.matching, question.runs)
        return [_survey(folder, runs[0]) if runs else None for runs in found]
    if isinstance(question, Recall):
        run = folder.recall(question.token)
        return run and _describe(folder, run)
    return {"project": str(folder.root), "command": sys.argv[0], "has_slurm": bool(shutil.which("sbatch"))}


def _describe(folder: ProjectFolder, run: RunFolder) -> RunReport:
    if run.is_gone():
        return RunReport(str(run.path), str(folder.root))
    stage = run.waiting_stage()
    return RunReport(str(run.path), str(folder.root), run.read(), stage)


def _survey(folder: ProjectFolder, run: RunFolder) -> RunReport:
    from orchestrate.backends import control, stage_status

    if run.is_gone():
        return _describe(folder, run)
    may_grow = control.may_grow(run)  # Asked first, or the last jobs could be added unseen.
    stage = stage_status.of(run)
    jobs = list(map(copy_state.SeenJob.of, control.survey(run)))
    may_grow |= control.is_ending_a_sweep(run)
    stage_state = [stage.state, stage.note] if stage else None
    return replace(_describe(folder, run), jobs=jobs, may_grow=may_grow, stage_state=stage_state)


# The command


def _run(command: _Command) -> int:
    global _command
    _command = command
    task = command.order.task
    _report(Kind.STARTED)
    try:
        with host_output.like_laptops(command.console, command.order.outlives_connection):
            if isinstance(task, Launch):
                return _launch(command, task)
            with exit_on_refusal():
                if isinstance(task, Method):
                    return _call(task)
                assert isinstance(task, Subcommand)
                options = flags.parse(task.argv)
                vars(options).update(task.replacements)
                return int(options.subcommand(options))
    except RefusedExit as refusal:
        _report(Kind.REFUSAL, refusal.message)
        raise


def _call(method: Method) -> int:
    from orchestrate.api import Run

    result = getattr(Run(method.run), method.name)(**method.arguments)
    _report(Kind.RESULT, None if isinstance(result, Run) else list(map(str, result)))
    return 0


def _launch(command: _Command, launch: Launch) -> int:
    from orchestrate.launch import entry

    assert command.order.manifest
    assert launch.request.origin
    sent = [str(command.folder.root / name) for name in command.order.manifest.files]
    origin = replace(launch.request.origin, sent=sent, answer=str(command.folder.answer(launch.token)))
    try:
        entry.serve(replace(launch.request, origin=origin), command.console.gives_advice)
    finally:
        _report_run()
    return 0


def note_snapshot(origin: Origin, lock: Lock, launch: int) -> None:
    """Record the laptop's git state in a launch that has its snapshot, and so needs the project's files no longer."""
    run = lock.run
    files.write(
        run.launch(launch).path / "laptop.json", {"git_commit": origin.git_commit, "git_dirty": origin.git_dirty}
    )
    if origin.diff:
        files.write_bytes(run.launch(launch).path / "laptop.diff", os.fsencode(origin.diff), mode=0o600)
    record = run.read()
    if not record.jobs:
        record = replace(record, git_commit=origin.git_commit, git_dirty=origin.git_dirty)
        ledger.note_run(lock, record, record.is_open_ended)
    files.write_bytes(Path(origin.answer), os.fsencode(run.path))
    _report_run()


def note_jobs() -> None:
    """Report the run once it has its first jobs, or its stage. The connection may not last to the launch's end."""
    if _command and not _command.has_reported_jobs:
        _command.has_reported_jobs = True
        _report_run()


def _report_run() -> None:
    if _command is None:
        return
    assert isinstance(_command.order.task, Launch)
    if _command.lock:
        _command.lock.release()
        _command.lock = None
    if run := _command.folder.run_of(_command.order.task.token):
        _report(Kind.RUN, _describe(_command.folder, run))
