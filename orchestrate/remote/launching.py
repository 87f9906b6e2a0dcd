"""A launch on a host, from the command or from the API."""

import contextlib
import os
import re
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrate.console.screen import Screen
from orchestrate.launch.request import LaunchRequest
from orchestrate.remote import copies, copy_state, lost_launches, run_names, ssh
from orchestrate.remote.laptop_output import Ending, Output
from orchestrate.remote.messages import Launch, Order, RunReport, checksum
from orchestrate.remote.project import Project
from orchestrate.remote.session import Session
from orchestrate.runs import files
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.settings import Settings
from orchestrate.util.configs import key_of
from orchestrate.util.errors import Refused
from orchestrate.util.system import IS_LINUX


def launch_for_command(request: LaunchRequest, on: str | None) -> int | None:
    """Return the exit status, or None if the launch belongs on this machine."""
    place = _place_for(request, on)
    if place is None:
        return None
    output = Output(out=bytearray() if request.is_detached else None)
    ending, copy = _launch(request, place, output)
    if copy and not copy_state.home_of_copy(copy).path.endswith(f"/{copy}"):
        Screen().say(f"On this machine, that run is {copy}")
    return ending.conclude(place.host, copy, has_live_run=True)


def launch_for_api(request: LaunchRequest, on: str | None) -> RunFolder | None:
    """Return the copy of the run, or None if the launch belongs on this machine."""
    place = _place_for(request, on)
    if place is None:
        return None
    output = Output(bytearray(), bytearray())
    ending, copy = _launch(request, place, output)
    ending.raise_unless_done(place.host, copy)
    assert copy
    return copy


def _place_for(request: LaunchRequest, on: str | None) -> ssh.Place | None:
    """Return where the launch is to run. One that builds on a host's run goes there by itself."""
    earlier = filter(None, map(run_names.holding, request.earlier_runs))
    remote = [run for run, _ in earlier if run.is_copy()]
    if on is not None:
        place = Project.here().place(on)
        remote = [copy for copy in remote if copy_state.host_of(copy) == place.host]
        if place.has_folder or not remote:
            return place
    if not remote:
        if not IS_LINUX:
            raise Refused("jobs run only on Linux. Add --on HOST, to launch on such a machine.")
        return None
    copies.project_of(remote[0])
    place = copies.place_of(remote[0])
    Screen().say(f"working on {place}, as that run did")
    return place


def _launch(request: LaunchRequest, place: ssh.Place, output: Output) -> tuple[Ending, RunFolder | None]:
    project = Project.here()
    recalled = lost_launches.recall(project, place.host)  # The request may name one of these runs.
    request, named = _with_hosts_paths(request, project, place)
    shipment = project.to_send(named, _words(request), _max_mb(request))
    note = lost_launches.Note(
        place.host, place.folder, project.cwd(), request.run_name(), checksum(files.encode(request))
    )
    if same := recalled.started.get(note):
        raise Refused(f"this very launch has already started, as {same}. For a second run, launch it once more.")

    token = uuid.uuid4().hex
    note_file = lost_launches.path_of(project, token)
    is_debugging = request.debug_job is not None
    order = Order(
        Launch(replace(request, origin=project.origin(shipment.manifest.files)), token),
        note.cwd,
        shipment.manifest,
        outlives_connection=not is_debugging,
        folder_mode=project.mode(),
    )
    copy = None

    def on_run(report: RunReport) -> None:
        nonlocal copy
        if report.record:
            try:
                copy = copies.adopt(project, place.host, note.cwd, report)
                copies.note_change(copy, named)
            except OSError as error:  # The run has started all the same, so this must not end as a refusal.
                Screen().say(f"warning: the run in {report.path} cannot be recorded on this machine: {error}")
                return
        elif copy:
            copies.forget_if_empty(copy)
            copy = None
        note_file.unlink(missing_ok=True)

    with Session(place, output) as session, lost_launches.noted(note_file, note):
        try:
            ending = session.run(order, shipment.contents, reads_input=is_debugging, on_run=on_run)
        except Refused:
            note_file.unlink(missing_ok=True)
            raise
        if ending.is_known:
            note_file.unlink(missing_ok=True)
    if output.out and ending.code == 0 and copy is None:  # A detached `--into` has found nothing to add.
        copy = copies.find_on_host(project, place, os.fsdecode(bytes(output.out)).rstrip("\n"))
    return ending, copy


def _with_hosts_paths(request: LaunchRequest, project: Project, place: ssh.Place) -> tuple[LaunchRequest, list[str]]:
    """Return the request with the host's names for runs and files, and the project's files that it names."""
    named: list[str] = []

    def run_there(word: str) -> str:
        found = run_names.holding(word)
        if found is None:
            return word
        run, rest = found
        home = copy_state.home_of(run)
        if home is None or home.host != place.host:
            where = f"on {home.host}" if home else "of this machine"
            raise Refused(f"{word} is a run {where}, so a launch on {place.host} cannot build on it.")
        named.extend(home.named)
        return os.path.normpath(os.path.join(home.path, rest))

    def file_there(word: Any) -> Any:
        if not (isinstance(word, str) and os.path.exists(word)):
            return word
        name = project.name_of(word)
        if name is None:
            Screen().say(f"warning: {word} is outside the project, and is not sent. {place.host} must have its own")
            return word
        if os.path.isfile(word):
            named.append(name)
        if os.path.isabs(word):
            return os.path.join(".", os.path.relpath(project.root / name))
        return word

    target = request.target
    stage = request.stage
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
