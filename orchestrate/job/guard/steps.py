"""Runs in the guard of rank 0: records how many steps the job has taken, how fast, and how long it has left."""

import contextlib
import math
import time
from dataclasses import replace

from orchestrate.job.guard import bar_loops
from orchestrate.job.guard.bars import Bar, Bars, Span
from orchestrate.job.guard.pace import Pace
from orchestrate.job.guard.rank_start import RankSpec, StartedRank
from orchestrate.job.messages import Link
from orchestrate.job.rank import probe
from orchestrate.job.step_counts import Count, Counter
from orchestrate.runs import files, progress
from orchestrate.runs.progress import Progress
from orchestrate.util.stacks import Frame

_SHORTEST_PAUSE_S = 0.25
_CALM_PAUSE_S = 1
_BAR_LAG_S = 1  # A step that is counted this long after a bar's end is of other work than the bar's.
_NOTHING = Progress(0, None)
_PAUSE_SHARE = 0.02  # A record may be as old as this share of the time that has run, or of the time that is left.


class StepRecorder:
    def __init__(self, spec: RankSpec, rank: StartedRank, link: Link) -> None:
        self._spec = spec
        self._rank = rank
        self._link = link
        self._bars = Bars(self._span_by_stack)
        self._counts: dict[Counter, Count] = {}
        self._paces = {counter: Pace() for counter in Counter}
        self._recorded: Progress | None = None
        self._first_recorded_at = math.inf
        self._record_at = 0.0
        self._earlier = self._of_earlier_attempts() if spec.number == 0 else _NOTHING
        self.due_at = 0.0 if spec.number == 0 else math.inf

    def record_if_due(self) -> None:
        now = time.monotonic()
        if now < self.due_at:
            return
        found = self._measure()
        if found and now >= self._record_at:
            self._first_recorded_at = min(self._first_recorded_at, now)
            nearest_end_s = min(now - self._first_recorded_at, found.seconds_left or math.inf)
            self._record_at = now + min(progress.LONGEST_PAUSE_S - _CALM_PAUSE_S, nearest_end_s * _PAUSE_SHARE)
            self._record(found)
        pause_s = self._record_at - now if found else _CALM_PAUSE_S / 2
        self.due_at = now + min(_CALM_PAUSE_S, max(_SHORTEST_PAUSE_S, pause_s))

    def finish(self) -> None:
        found = self._measure() if self._spec.number == 0 else None
        if found:
            self._record(found)

    def _record(self, found: Progress) -> None:
        if self._recorded is None or replace(self._recorded, time=found.time) != found:
            self._recorded = found
            with self._link.using_files():
                files.try_write(self._spec.folder.progress, found)

    def _measure(self) -> Progress | None:
        """A trainer's own count is best, and then a bar that knows the job's total."""
        for counter in Counter:
            count = self._rank.step_counts.read(counter)
            if count:
                self._counts[counter] = count
                self._paces[counter].add(count.step, count.time)
        if Counter.TRAINER in self._counts:
            return self._of_count(Counter.TRAINER)
        self._bars.read(self._rank.logs.new_output())
        bar = self._bars.best()
        of_bar = self._of_bar(bar) if bar else None
        if not self._counts:
            return of_bar
        of_helpers = self._of_count(min(self._counts))
        if of_bar is None or of_bar.is_rough or (of_bar.is_at_its_end and of_bar.time + _BAR_LAG_S < of_helpers.time):
            return of_helpers
        return of_bar

    def _of_count(self, counter: Counter) -> Progress:
        count = self._counts[counter]
        is_rough = counter is not Counter.TRAINER
        return self._progress(self._paces[counter], count.step, count.total, count.ends_job, is_rough)

    def _of_bar(self, bar: Bar) -> Progress:
        if bar.counts_the_job:
            return self._progress(bar.pace, bar.position, bar.length, is_rough=bar.length is None)
        is_first_attempt = self._spec.folder.number == 0
        if bar.span is Span.EPOCH and bar.length and bar.epoch and bar.epochs:
            total = bar.epochs * bar.length
            # `Epoch 3/5` may be the third or the fourth. Only the job's very first label tells.
            if total == self._earlier.total or (is_first_attempt and bar.first_epoch == 1):
                return self._progress(bar.pace, (bar.epoch - 1) * bar.length + bar.position, total)
        return self._progress(bar.pace, bar.steps_seen if is_first_attempt else None, None, is_rough=True)

    def _progress(
        self, pace: Pace, step: int | None, total: int | None, ends_job: bool = True, is_rough: bool = False
    ) -> Progress:
        """Until a resumed job has a rate of its own, its time left goes by the rate that it had before."""
        rate = pace.steps_per_s(total)
        expected_rate = rate or (self._earlier.steps_per_s if total == self._earlier.total else None)
        seconds_left = None
        if ends_job and expected_rate and total and step is not None and step < total:
            seconds_left = (total - step) / expected_rate
        reached = time.time() - (time.monotonic() - pace.reached_at)
        return Progress(reached, step, total, rate, seconds_left, is_rough)

    def _span_by_stack(self) -> Span:
        answer = self._rank.watch.ask(probe.QUICK)
        if answer is None:
            return Span.UNKNOWN
        with self._link.using_files():  # The program's source is read.
            return bar_loops.span_of_bar([Frame(*frame) for frame in answer["stack"]])

    def _of_earlier_attempts(self) -> Progress:
        """Return the latest record that has a total."""
        spec = self._spec
        for number in reversed(range(spec.folder.number)):
            folder = spec.run.attempt(spec.job.number, number)
            with self._link.using_files(), contextlib.suppress(OSError):
                found = progress.recorded(folder, folder.names())
                if found and found.total:
                    return found
        return _NOTHING
