"""Runs a launch or a verb on a host."""

import contextlib
import fcntl
import json
import os
import re
import shlex
import sys
import uuid
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from orchestrate.console.screen import Screen
from orchestrate.launch.request import LaunchRequest
from orchestrate.remote import copies, copy_state, ssh, wire
from orchestrate.remote.project import Project, Shipment, checksum
from orchestrate.remote.session import Dropped, Ending, Session
from orchestrate.remote.wire import Kind, Message
from orchestrate.runs import files
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.settings import Settings
from orchestrate.util.configs import key_of
from orchestrate.util.errors import Refused
from orchestrate.util.system import IS_LINUX, PACKAGE
from orchestrate.util.words import command_name

_UNANSWERED = "outputs/.unanswered"


@dataclass(frozen=True)
class Unanswered:
    """A launch that was let start, and whose run we have not heard of yet."""

    host: str
    folder: str
    cwd: str
    name: str
    request: str  # This is its checksum.


def place_for(request: LaunchRequest, on: str | None) -> ssh.Place | None:
    """Return where the launch is to run. One that builds on a host's run goes there by itself."""
    runs = [found[0] for word in request.earlier_runs if (found := copies.holding(word))]
    remote = list(filter(copy_state.is_copy, runs))
    if on is not None:
        place = Project.here().place(on)
        remote = [copy for copy in remote if copy_state.host_of(copy) == place.host]
        if place.has_folder or not remote:
            return place
    if not remote:
        if not IS_LINUX:
            raise Refused("jobs run only on Linux. Add --on HOST, to launch on such a machine.")
        return None
    _project_of(remote[0])
    Screen().say(f"working on {copies.place_of(remote[0])}, as that run did")
    return copies.place_of(remote[0])


def _project_of(copy: RunFolder) -> Project:
    """Another project's files must not take the place of this run's on its host."""
    project = Project.here()
    if project.name_of(copy.path) is None:
        raise Refused(f"{copy} is not a run of the project in {project.root}. Give the command in its own project.")
    return project


def launch(request: LaunchRequest, place: ssh.Place, for_api: bool = False) -> tuple[Ending, RunFolder | None]:
    """Send the project and launch. The output is shown, except for a detached run's folder and all of the API's."""
    project = Project.here()
    recalled = dict(settle(project, place.host)[0])  # The request may name one of these runs.
    request, named = _as_there(request, project, place)
    shipment = project.to_send(named, _words(request), _max_mb(request))
    identity = checksum(files.encode(request))
    note = Unanswered(place.host, place.folder, project.cwd(), request.run_name(), identity)
    if same := recalled.get(note):
        raise Refused(f"this very launch has already started, as {same}. For a second run, launch it once more.")
    order = {"request": asdict(replace(request, origin=project.origin(shipment.contents))), "for_api": for_api}
    is_detached = request.is_detached
    keep = (Kind.OUT, Kind.ERR) if for_api else (Kind.OUT,) * is_detached
    path, made = project.root / _UNANSWERED / uuid.uuid4().hex, []

    def on_run(about: Message) -> None:
        if about["record"]:
            try:
                made.append(copies.adopt(project, place.host, note.cwd, about))
                copies.note_change(made[-1], named)
            except OSError as error:  # The run has started all the same, so this must not end as a refusal.
                Screen().say(f"warning: the run in {about['path']} cannot be noted on this machine: {error}")
                return
        elif made:
            copies.forget_if_empty(made[-1])
            made.clear()
        path.unlink(missing_ok=True)

    with Session(place) as session:
        _prepare(session, order, note.cwd, request.debug_job is None, project, shipment, token=path.name)
        with _written(path, note):
            ending = session.relay(on_run, keep, reads_input=request.debug_job is not None)
            if ending.is_known:
                path.unlink(missing_ok=True)
    copy = made[-1] if made else None
    if is_detached and ending.code == 0 and copy is None:  # `--into` has found nothing to add.
        copy = copies.find_there(project, place, os.fsdecode(ending.kept[Kind.OUT]).rstrip("\n"))
    if copy and not for_api and not copies.home_of(copy).path.endswith(f"/{copy}"):
        Screen().say(f"On this machine, that run is {copy}")
    return ending, copy


def _as_there(request: LaunchRequest, project: Project, place: ssh.Place) -> tuple[LaunchRequest, list[str]]:
    """Return the request with the host's names for runs and files, and the project's files that it names."""
    named: list[str] = []

    def run_there(word: str) -> str:
        if not (found := copies.holding(word)):
            return word
        home = copy_state.home_of(found[0])
        if home is None or home.host != place.host:
            where = f"on {home.host}" if home else "of this machine"
            raise Refused(f"{word} is a run {where}, so a launch on {place.host} cannot build on it.")
        named.extend(home.named)
        return os.path.normpath(os.path.join(home.path, found[1]))

    def file_there(word: Any) -> Any:
        if not (isinstance(word, str) and os.path.exists(word)):
            return word
        if (name := project.name_of(word)) is None:
            Screen().say(f"warning: {word} is outside the project, and is not sent. {place.host} must have its own")
            return word
        if os.path.isfile(word):
            named.append(name)
        return os.path.join(".", os.path.relpath(project.root / name)) if os.path.isabs(word) else word

    target, stage = request.target, request.stage
    paths = {name: file_there(value) for name, value in target.hydra_flags.items() if name.endswith(("-dir", "-path"))}
    there = replace(
        request,
        target=replace(target, name=file_there(target.name), hydra_flags=target.hydra_flags | paths),
        experiment=file_there(request.experiment),
        into=request.into and run_there(request.into),
        branch=replace(request.branch, jobs=list(map(run_there, request.branch.jobs))),
        stage=replace(stage, after=stage.after and run_there(stage.after), each=stage.each and run_there(stage.each)),
    )
    return there, named


def _words(request: LaunchRequest) -> list[str]:
    """Return all in the request that may name a file or choose a config."""
    words = [*request.overrides, *request.target.arguments]
    if name := request.target.hydra_flags.get("config-name"):
        words.append(f"--config-name={name}")
    if request.experiment:
        with contextlib.suppress(OSError, UnicodeError):  # The host says what is wrong with it.
            words += [re.sub(r"\s+|#.*", "", line) for line in Path(request.experiment).read_text().splitlines()]
    return words


def _max_mb(request: LaunchRequest) -> float:
    for override in reversed(request.overrides):
        if key_of(override) == "hydra.launcher.snapshot_max_mb":
            with contextlib.suppress(ValueError):  # The host says what is wrong with it.
                return float(override.partition("=")[2])
    return Settings.snapshot_max_mb


def _prepare(
    session: Session,
    order: Message,
    cwd: str,
    outlives: bool,
    project: Project | None = None,
    shipment: Shipment | None = None,
    token: str | None = None,
) -> None:
    """Have the agent get ready to start the command. If this fails, nothing has started."""
    asked: Message = {"to": "run", "order": order, "cwd": cwd, "outlives": outlives, "token": token}
    if project and shipment:
        launcher = project.name_of(PACKAGE.parent / "launch.py")
        asked |= {"files": shipment.listing, "launcher": launcher if launcher in shipment.contents else None}
        asked |= {"left_out": shipment.left_out, "withheld": shipment.withheld, "mode": project.root.stat().st_mode}
    try:
        answer = session.ask(**asked)
        while shipment and "needed" in answer:
            for name in answer["needed"]:
                session.send(wire.frame(Kind.FILE, shipment.contents[name]))
            answer = session.answer()
    except Dropped as dropped:
        raise Dropped(f"{dropped}\nNothing was started.") from None


@contextlib.contextmanager
def _written(path: Path, note: Unanswered) -> Iterator[None]:
    """The note is locked for as long as its launch may still hear the answer itself."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb", buffering=0) as file:
        with contextlib.suppress(OSError):  # The file system has no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        file.write(files.encode(note))
        yield


def settle(
    project: Project, host: str | None = None
) -> tuple[list[tuple[Unanswered, RunFolder]], dict[Path, Unanswered]]:
    """Ask what has become of launches whose answers were lost. Return those that made a run, and those still open."""
    started, left = [], {}
    for name in files.listing(project.root / _UNANSWERED):
        path = project.root / _UNANSWERED / name
        try:
            with path.open("rb") as file:
                with contextlib.suppress(PermissionError):
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                note = files.decode(Unanswered, json.load(file))
        except (OSError, ValueError):  # Its launch is still waiting, or has just heard.
            continue
        if host not in (None, note.host):
            continue
        try:
            with Session(ssh.Place(note.host, note.folder)) as session:
                about = session.ask(to="recall", token=name)["run"]
        except Refused:
            if host:
                raise
            left[path] = note
            continue
        if about and about["record"]:
            started.append((note, copy := copies.adopt(project, note.host, note.cwd, about)))
            copies.note_change(copy)
            os.utime(copy.record, (launched := path.stat().st_mtime, launched))
        else:
            Screen().say(f"the launch of {note.name} on {note.host}, whose answer was lost, has started nothing")
        path.unlink(missing_ok=True)
    return started, left


def send(place: ssh.Place, project: Project) -> int:
    """Send the project, and start nothing. Return the number of its files."""
    shipment = project.to_send()
    with Session(place) as session:
        _prepare(session, {}, project.cwd(), False, project, shipment)
    return len(shipment.contents)


def obey(
    place: ssh.Place,
    cwd: str,
    order: Message,
    *,
    outlives: bool = False,
    sends: bool = False,
    may_prompt: bool = True,
    reads_input: bool = False,
    keep: Collection[Kind] = (),
    changes: RunFolder | None = None,
) -> Ending:
    """Run a verb on the host. One that `outlives` a lost connection goes on there. It may start jobs in `changes`."""
    project, shipment = None, None
    if sends and changes:
        project = _project_of(changes)
        shipment = project.to_send(copies.home_of(changes).named, changes.read().command)
    with Session(place, may_prompt) as session:
        _prepare(session, order, cwd, outlives, project, shipment)
        if changes:
            copies.note_change(changes)
        return session.relay(keep=tuple(keep), reads_input=reads_input)


def after_a_loss(ending: Ending, host: str, copy: RunFolder | None) -> str:
    """Say what is known of a run whose launcher we no longer hear."""
    follow_it = f"{command_name()} logs -f" + (f" {shlex.quote(str(copy))}" if copy else "")
    lost = f"the connection to {host} was lost."
    if ending.was_interrupted:
        return f"{lost} The stop may not have arrived there. To see: {follow_it}"
    if copy:
        return f"{lost} The run goes on there.\n  follow it: {follow_it}"
    return f"{lost} The launch may have started, so do not repeat it. To find out, and follow it: {follow_it}"


def launch_for_api(request: LaunchRequest, place: ssh.Place) -> RunFolder:
    ending, copy = launch(request, place, for_api=True)
    _raise_unless_done(ending, place.host, copy)
    assert copy
    return copy


def call(copy: RunFolder, method: str, **arguments: Any) -> Any:
    """Call a method of `Run` on the host, and return its result as JSON has it."""
    home = copies.home_of(copy)
    order = {"method": method, "run": home.path, "arguments": arguments, "created": {home.path: copy.read().created}}
    changes = copy if method == "resume" else None
    ending = obey(copies.place_of(copy), home.cwd, order, outlives=True, keep=(Kind.OUT, Kind.ERR), changes=changes)
    _raise_unless_done(ending, home.host, copy)
    return json.loads(ending.kept[Kind.OUT])


def _raise_unless_done(ending: Ending, host: str, copy: RunFolder | None) -> None:
    """Raise as the API does on this machine, or else pass the warnings on."""
    said = ending.kept[Kind.ERR].decode(errors="backslashreplace")
    if ending.was_interrupted:
        raise KeyboardInterrupt
    if not ending.is_known:
        raise ConnectionError(after_a_loss(ending, host, copy))
    if ending.refusal:
        raise Refused(ending.refusal)
    if ending.code:
        raise RuntimeError(f"it has failed on {host}:\n{said}")
    sys.stderr.write(said)
