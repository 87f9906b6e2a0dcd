"""Which runs `watch` shows: those that were named, or else all that are live, as they come."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from orchestrate import optional
from orchestrate.console.watch.watched import WatchedRun, may_be_live, stamp_of
from orchestrate.runs import files, find
from orchestrate.runs.folder import RunFolder
from orchestrate.util.errors import Refused

_LOOK_EVERY_S = 10
_LOOK_AT_ONCE_S = 0.3  # A project may have thousands of old runs, and the screen does not wait for them all.
_FIRST_ANSWER_S = 0.3


class Runs:
    """A run that ends while it is watched stays. Without any live run, the latest is shown."""

    def __init__(self, named: Sequence[RunFolder]) -> None:
        self.has_news = threading.Event()
        self.watched = [WatchedRun(run, self.has_news) for run in named]
        self._finds_runs = not named
        self._candidates: deque[RunFolder] = deque()
        self._look_at = 0.0
        self._stamps: dict[Path, object] = {}  # A run that has ended needs no second look until this changes.
        self._unconfirmed: set[WatchedRun] = set()  # Only their records say so far that these are live.
        self._hosts: set[str] = set()

    @property
    def is_looking(self) -> bool:
        return bool(self._candidates)

    def title(self) -> str:
        return str(self.watched[0].run) if len(self.watched) == 1 else f"{len(self.watched)} runs"

    def notes(self) -> list[str]:
        notes = [f"{each.run}: {each.note}" for each in self.watched if each.note]
        return notes + [f"a run on {host} may be live too: `watch --on {host}`" for host in sorted(self._hosts)]

    def refresh(self, shown: Callable[[WatchedRun], Collection[int]] = lambda _: (), patience_s: float = 0) -> None:
        """`shown` gives the numbers of a run's jobs that must be up to date."""
        if self._finds_runs:
            self._find_more(patience_s or _FIRST_ANSWER_S)
        for each in self.watched:
            try:
                each.refresh(shown(each), patience_s)
            except (Refused, OSError) as problem:
                each.problem = str(problem)
            if each in self._unconfirmed and each.was_surveyed:
                self._unconfirmed.remove(each)
                if not each.is_live():
                    self.watched = [other for other in self.watched if other is not each]

    def _find_more(self, patience_s: float) -> None:
        began = time.monotonic()
        if not self._candidates and began >= self._look_at:
            known = {each.run.path for each in self.watched}
            self._candidates.extend(run for run in find.recent() if run.path not in known)
            self._look_at = began + _LOOK_EVERY_S
        while self._candidates and time.monotonic() < began + _LOOK_AT_ONCE_S:
            with contextlib.suppress(Refused, OSError):  # `list` says what is wrong with it.
                self._consider(self._candidates.popleft(), patience_s)
        if not (self.watched or self._candidates):
            self.watched = [WatchedRun(run, self.has_news) for run in find.matching(None) if not run.is_copy()]

    def _consider(self, run: RunFolder, patience_s: float) -> None:
        stamp = stamp_of(run.meta, (run.record.name, run.submissions_folder.name, run.locks.name))
        if stamp == self._stamps.get(run.path):
            return
        self._stamps[run.path] = stamp
        if files.is_listed(run.home):
            self._hosts.update(optional.remote.live_hosts([run]))
        elif may_be_live(run):
            found = WatchedRun(run, self.has_news)
            found.refresh(patience_s=patience_s)
            if found.is_live():
                self.watched = [*self.watched, found]
                if not found.was_surveyed:
                    self._unconfirmed.add(found)
