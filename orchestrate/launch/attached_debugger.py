"""Takes a launch that is being followed straight into a rank that has paused."""

import contextlib
import os
import sys

from orchestrate.console import attaching
from orchestrate.console.follow import Follower
from orchestrate.console.screen import Screen
from orchestrate.runs import pauses, status
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.pauses import Pause
from orchestrate.util.errors import Refused


class AttachedDebugger:
    def __init__(self, run: RunFolder, follower: Follower, screen: Screen, is_debugging: bool) -> None:
        """Under `--debug` the input is pdb's even if it is a pipe, and its end ends the job, as under plain pdb."""
        self._run = run
        self._follower = follower
        self._screen = screen
        self._is_debugging = is_debugging
        self._left: set[Pause] = set()  # The user has left these as they were.
        self._ending: set[AttemptFolder] = set()  # Their other ranks' errors are no longer of interest.

    def check(self) -> None:
        for folder in self._follower.with_pauses() - self._ending:
            if not (self._is_debugging or _has_the_terminal()):
                return
            waiting = [pause for pause in pauses.among(folder, folder.rank_records()) if pause not in self._left]
            if waiting:
                self._attach(folder, waiting[0])

    def _attach(self, folder: AttemptFolder, pause: Pause) -> None:
        self._left.add(pause)
        self._follower.show_news()
        self._screen.show_live([])
        found = status.read_all(self._run, [folder.job])[folder.job]
        try:
            end = attaching.attach(found, pause, "quit" if self._is_debugging else None, self._follower.show_news)
        except Refused as refusal:
            self._screen.say(str(refusal), alarm=True)
            return
        if end is attaching.End.STILL_PAUSED:
            self._left.update(pauses.among(folder, folder.rank_records()))
            self._screen.say(f"rank {pause.rank} is still paused. `attach` returns to it")
        elif end is attaching.End.QUIT:
            self._ending.add(folder)


def _has_the_terminal() -> bool:
    """A command in the background would be suspended if it read there."""
    with contextlib.suppress(OSError, ValueError):  # The input is no terminal, or not this session's.
        return sys.stdout.isatty() and os.tcgetpgrp(0) == os.getpgrp()
    return False
