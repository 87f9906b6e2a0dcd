"""Runs in the supervisor: says which ranks wait in a debugger, and keeps that time off the attempt's clocks."""

import contextlib
import math
import shlex
from collections.abc import Mapping, Sequence

from orchestrate.runs import files, pauses
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.pauses import Abandoned, Pause
from orchestrate.runs.records import Failure, Job, State, Stop, Verdict
from orchestrate.runs.verdicts import RankEnd
from orchestrate.util.clock import Clock
from orchestrate.util.words import duration, numbered

_TORCHS_TIMEOUT = (
    "The other ranks wait for it in their next collective. torch's own timeout then fails the job: by default after "
    "30 min with gloo, 10 min with NCCL, or an hour at torch.distributed.breakpoint(). "
    "init_process_group(timeout=...) changes that."
)


class PausedRanks:
    def __init__(self, run: RunFolder, job: Job, folder: AttemptFolder, clock: Clock) -> None:
        self._run = run
        self._job = job
        self._folder = folder
        self._clock = clock
        self._checked_at = clock.now()
        self._last_seen_at = -math.inf
        self._said: set[tuple[int, str]] = set()
        self.now: list[Pause] = []
        self.rounds = 0  # The rounds in which some rank was paused.
        self.total_s = 0.0
        self.abandoned: tuple[int, Abandoned] | None = None  # The first rank whose pause has failed the job.

    @property
    def has_post_mortem(self) -> bool:
        return any(pause.error for pause in self.now)

    def seconds_since_last(self) -> float:
        return self._clock.now() - self._last_seen_at

    def check(self, records: Mapping[str, set[int]], live: set[int]) -> None:
        """`records` is the listing of the ranks' records."""
        now = self._clock.now()
        self.now = [pause for pause in pauses.among(self._folder, records) if pause.rank in live]
        if self.now:
            self.rounds += 1
            self.total_s += now - self._checked_at
            self._last_seen_at = now
        self._checked_at = now
        new = [pause for pause in self.now if (pause.rank, pause.where) not in self._said]
        if new:
            self._announce(new)
        for rank in sorted(records.get(pauses.ABANDONED, ())):
            if not self.abandoned and (
                found := files.read_if_whole(Abandoned, self._folder.of_rank(rank, pauses.ABANDONED))
            ):
                self.abandoned = rank, found

    def release(self) -> None:
        """Let the paused ranks run on, so that they can save."""
        for pause in self.now:
            with contextlib.suppress(OSError):
                self._folder.of_rank(pause.rank, pauses.RECORD).unlink()

    def judge(self, verdict: Verdict, ends: Sequence[RankEnd], stop: Stop | None) -> Verdict:
        if self.abandoned is None or stop:
            return verdict
        rank, reason = self.abandoned
        failure = Failure(rank, "exception", f"{ends[rank]} {reason.what}", ends[rank].host)
        return Verdict(State.FAILED, failure=failure, detail=reason.fix, symptom=reason.what, used=verdict.used)

    def _announce(self, new: list[Pause]) -> None:
        """A breakpoint in a loop is announced once for each rank."""
        with contextlib.suppress(OSError):
            self._folder.has_paused.touch()
        for where, error in dict.fromkeys((pause.where, pause.error) for pause in new):
            ranks = [pause.rank for pause in new if (pause.where, pause.error) == (where, error)]
            command = f"attach {shlex.quote(str(self._run.path))} --job {self._job.number} --rank {min(ranks)}"
            lines = [
                f"job {self._job.number}: {numbered('rank', ranks)} paused at {where}",
                *([f"It has raised {error}"] if error else []),
                f"To debug it, within {duration(self._job.settings.debugger_wait_s)}: orchestrate {command}",
            ]
            if self._job.size.ranks > 1 and not (error or self._said):
                lines.append(_TORCHS_TIMEOUT)
            files.append(self._folder.notes, "\n  ".join(lines))
        self._said.update((pause.rank, pause.where) for pause in new)
