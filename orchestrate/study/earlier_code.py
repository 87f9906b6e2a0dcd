"""Lets a launch import the program and read the configs of an earlier snapshot: for `--same-code`, and for a stage."""

from dataclasses import replace
from pathlib import Path

from orchestrate.plan.request import Request
from orchestrate.rank.view import patches
from orchestrate.rank.view.choices import COPY, LOOK, PROJECT, READ, Choices
from orchestrate.rank.view.snapshot import Snapshot
from orchestrate.runs.folder import LaunchFolder, shown
from orchestrate.runs.outputs import Outputs
from orchestrate.runs.records import Program
from orchestrate.util import system
from orchestrate.util.errors import Refused


def program(request: Request) -> Program:
    return replace(_launch(request).program(), argv=request.script_arguments, snapshot={}, task="")


def show(request: Request) -> None:
    """Give this process the view that the snapshot's jobs have."""
    launch = _launch(request)
    run = launch.path.parent if launch.path.name == "kept" else launch.path
    # A snapshot may hold another version of our own package, which must not be mixed with the one that is running.
    snapshot = Snapshot(launch.copies(), left_out=str(system.PACKAGE))
    patches.install(_WithoutGuard(snapshot, Outputs(LaunchFolder(run).run)))


def _launch(request: Request) -> LaunchFolder:
    assert request.code
    return LaunchFolder(Path(request.code))


class _WithoutGuard(Choices):
    def __init__(self, snapshot: Snapshot, outputs: Outputs) -> None:
        super().__init__(snapshot, guard="")
        self._outputs = outputs

    def ask(self, *words: str) -> str:
        if words[0] not in (LOOK, READ):
            return COPY
        entry = self.snapshot.entry(words[1])
        if entry is None or entry.path in self._outputs:
            return PROJECT
        if words[0] == READ and entry.is_withheld:
            raise Refused(
                f"{shown(Path(entry.path))} has changed since its snapshot was taken, which has no copy, as the file "
                "is ignored by git, private or compiled. Launch with today's code."
            )
        return COPY
