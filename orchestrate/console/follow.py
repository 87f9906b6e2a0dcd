"""Follows jobs through the run folder until each has its verdict."""

import select
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from orchestrate.backends import control
from orchestrate.console import endings
from orchestrate.console.monitor import Monitor, Survey
from orchestrate.console.screen import Screen
from orchestrate.console.stream import AttemptStream, Choice, LastLines, Replay
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job, State, Verdict
from orchestrate.util import inotify
from orchestrate.util.clock import REAL_TIME, Clock
from orchestrate.util.errors import Refused
from orchestrate.util.words import duration

_LOCAL_PAUSE_S = 0.1
_REST_S = 1
_LONGEST_PAUSE_S = 3
_REMOTE_PAUSE_S = 0.25  # A supervisor on a cluster reports new output no more often than this.
_JOBS_PER_S = 20
_FILES_PER_S = 30
_RANK_POLL_S = 3e-5  # Polling one rank takes this long. A round that takes longer had something to show.
_LIST_S = 1e-6  # Listing one attempt takes this long.
_IDLE_SHARE = 0.01  # The share of a core that polling may take when nothing is new.


class Follower:
    def __init__(
        self,
        run: RunFolder,
        jobs: Sequence[Job],
        screen: Screen,
        is_sweep: bool,
        ranks: Collection[int] | None = None,
        history: Replay | None = None,
        survey: Survey = control.survey,
        clock: Clock = REAL_TIME,
        services: Collection[str] | None = None,
    ) -> None:
        """With `history`, the attempts from before the jobs' latest submission are shown too."""
        self.verdicts: dict[int, Verdict] = {}
        self._run = run
        self._screen = screen
        self._is_sweep = is_sweep
        self._choice = Choice(ranks, services)
        self._history = history
        self._clock = clock
        self.jobs = {job.number: job for job in jobs}
        self._unfinished = dict(self.jobs)
        self._names: set[str] = set()
        self._listing_due = 0.0
        self._has_listed = False
        # Each job's attempts that have not been shown to their end.
        self._backlog: dict[int, list[AttemptFolder]] = {}
        self._streams: dict[int, AttemptStream] = {}
        self._last_lines: dict[int, LastLines] = {}
        if history and history.tail is not None:
            self._last_lines = {number: LastLines(history.tail) for number in self.jobs}
        self._monitor = Monitor(run, self._unfinished, survey, clock)
        self._waiting = ""
        self._with_pauses: set[AttemptFolder] = set()
        self._files_per_job = 2
        self._began = self._clock.now()

    def add(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self.jobs[job.number] = self._unfinished[job.number] = job
            self._names -= {name for name in self._names if name.startswith(f"{job.number}.")}
            self._monitor.hurry()

    def follow(
        self, each_round: Callable[[], object] = lambda: None, is_local: bool = False, is_steered: bool = False
    ) -> None:
        """`each_round` may `add` jobs. While it returns true, more may come.

        Jobs on this host need a round only when they have written something, unless `each_round` steers them.
        """
        self._monitor.start()
        writes = inotify.Writes()
        shortest_pause = _LOCAL_PAUSE_S if is_local else _REMOTE_PAUSE_S
        try:
            while True:
                began = time.thread_time()
                more = self._round()
                if not (each_round() or self._unfinished):
                    return
                if self._screen.is_terminal:
                    live = [line for stream in self._streams.values() for line in stream.live_lines()]
                    self._screen.show_live([*live, *self._summary()])
                if not more:
                    self._clock.sleep(self._pause(time.thread_time() - began, shortest_pause))
                if not more and is_local and not is_steered and self._is_woken_by_writes(writes):
                    select.select([writes.fd], [], [], _REST_S)
                writes.clear()
        finally:
            writes.close()
            self._monitor.close()
            self._screen.show_live([])

    def _is_woken_by_writes(self, writes: inotify.Writes) -> bool:
        """Return whether the next thing to show will come with a write that wakes us."""
        folders = {self._run.attempts_folder, *(attempts[0].path for attempts in self._backlog.values())}
        is_up_to_date = self._has_listed and all(stream.has_begun for stream in self._streams.values())
        return writes.watch_only(folders) and is_up_to_date

    def _pause(self, round_s: float, shortest: float) -> float:
        """Poll less often with many ranks or jobs, to spare a core and the file server."""
        ranks = sum(self.jobs[number].size.ranks for number in self._streams)
        for_core = min(round_s, _RANK_POLL_S * ranks) / _IDLE_SHARE
        pause = min(_LONGEST_PAUSE_S, max(shortest, for_core, len(self._streams) / _JOBS_PER_S))
        self._files_per_job = max(2, int(_FILES_PER_S * pause / max(1, len(self._streams))))
        return pause

    def with_pauses(self) -> set[AttemptFolder]:
        """Return the running attempts in which a rank has been in a debugger."""
        return {folder for folder in self._with_pauses if folder.job in self._streams}

    def show_news(self) -> None:
        self._round()

    def catch_up(self) -> None:
        """Show all that is there, and do not wait for more."""
        while self._round():
            pass
        for stream in self._streams.values():
            stream.close()

    def _round(self) -> bool:
        if self._run.is_gone():
            self._screen.say(
                f"the run folder {self._run} was moved or deleted, so its jobs are stopped. "
                "If it was moved, give its new path to `resume`.",
                alarm=True,
            )
            raise SystemExit(1)
        ended = []
        while not self._monitor.news.empty():
            news = self._monitor.news.get()
            if isinstance(news, Exception):
                raise Refused(f"cannot follow {self._run}: {news}")
            if isinstance(news, str):
                self._screen.say(news)
            else:
                ended.append(news)
        self._has_listed = bool(ended) or self._clock.now() >= self._listing_due
        if self._has_listed:
            self._discover()
        for number, _ in ended:  # A job's end must not overtake the output of its attempts.
            while len(self._backlog.get(number, ())) > 1:
                self._advance(number)
        more = [self._advance(number) for number in sorted(self._backlog)]
        for number, verdict in ended:  # An observer has judged these, and may not have written that down.
            if number in self._unfinished:
                self._close(number)
                self._conclude(number, verdict, None)
        waiting = self._run.why_waiting() if len(self._streams) < len(self._unfinished) else ""
        if waiting not in ("", self._waiting):
            self._screen.say(waiting)
        self._waiting = waiting
        return any(more)

    def _discover(self) -> None:
        new = set(self._run.attempt_names()) - self._names
        self._names |= new
        self._listing_due = self._clock.now() + _LIST_S * len(self._names) / _IDLE_SHARE  # A long list costs more.
        for folder in sorted(map(self._run.attempt_named, new), key=lambda folder: folder.number):
            job = self._unfinished.get(folder.job)
            if job and (self._history or folder.number >= job.first_attempt):
                self._backlog.setdefault(folder.job, []).append(folder)

    def _advance(self, number: int) -> bool:
        folder, *later = self._backlog[number]
        names = set(folder.names())
        verdict = folder.verdict(names)  # The verdict comes first: once there is one, the logs are complete.
        if folder.has_paused.name in names and not (verdict or later):
            self._with_pauses.add(folder)
        else:
            self._with_pauses.discard(folder)
        stream = self._streams.get(number)
        if stream:
            stream.mark_time()
        elif attempt := folder.read(names):
            self._streams[number] = self._open(folder, attempt.ranks)
            self._show_past(number, has_ended=bool(verdict or later))
        if not later and number in self._last_lines:
            for line in self._last_lines.pop(number).lines:
                self._screen.lines(*line)
        if not (verdict or later):
            return number in self._streams and self._streams[number].pump(names, self._files_per_job)
        self._close(number)
        if later:
            self._backlog[number] = later
        else:
            del self._backlog[number]
        if verdict and not verdict.again and not later and folder.number >= self.jobs[number].first_attempt:
            self._conclude(number, verdict, folder)
        else:
            self._screen.say(endings.interim(self.jobs[number], verdict, folder), bool(verdict and verdict.failure))
            self._monitor.hurry()
        return bool(later)

    def _show_past(self, number: int, has_ended: bool) -> None:
        if self._history:
            self._streams[number].show_past(self._history, self._last_lines.get(number), has_ended)

    def _open(self, folder: AttemptFolder, ranks: int) -> AttemptStream:
        title = endings.title(self.jobs[folder.job], self._is_sweep)
        title += f", attempt {folder.number + 1}" if folder.number else ""
        label = f"job {folder.job} " if self._is_sweep else ""
        return AttemptStream(folder, ranks, self.jobs[folder.job], title, label, self._choice, self._screen)

    def _close(self, number: int) -> None:
        stream = self._streams.pop(number, None)
        if stream:
            stream.close()

    def _conclude(self, number: int, verdict: Verdict, folder: AttemptFolder | None) -> None:
        self.verdicts[number] = verdict
        self._backlog.pop(number, None)
        job = self._unfinished.pop(number)
        if self._is_sweep and (verdict.failure or verdict.has_moved or (folder and folder.has_started())):
            self._screen.say(endings.headline(job, verdict), alarm=verdict.failure is not None)

    def _summary(self) -> list[str]:
        if not self._is_sweep:
            return []
        counts = Counter(verdict.state for verdict in self.verdicts.values())
        running = len(self._streams)
        left = len(self._unfinished)
        done = counts[State.COMPLETED] + counts[State.PRUNED]
        failed = counts[State.FAILED]
        text = f"{done} done, {running} running, {left - running} queued, {failed} failed"
        if self.verdicts:
            text += f", about {duration((self._clock.now() - self._began) / len(self.verdicts) * left)} left"
        return [text]
