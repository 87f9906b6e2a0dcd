"""The sender: passes a job's metrics to its tracker, unless the program reports there itself.

The sender is a process of its own beside the ranks, so a tracker that is slow or down never holds up a step.
"""

import contextlib
import math
import os
import select
import signal
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from orchestrate.integrations.trackers import clients, job_runs
from orchestrate.integrations.trackers.job_runs import JobRuns, describe
from orchestrate.runs import files, metrics, splicing
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State
from orchestrate.util import caveats, system

_EVERY_S = 2
_FIRST_WAIT_S = 10  # A program may log its first metrics a little before it opens its own run.
_RETRY_S = 60


@dataclass(frozen=True)
class _Sent:
    rows: dict[str, int] = field(default_factory=dict)  # Earlier attempts have sent this many rows of each rank.


class _Points:
    """Reads the job's metrics bit by bit. Where several ranks log a name, the lowest counts."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._record = folder / "tracker-sent.json"
        self._sent = _Sent()
        if files.is_listed(self._record):
            self._sent = files.read_if_whole(_Sent, self._record) or _Sent()
        self._offsets: Counter[int] = Counter()
        self._rows: Counter[str] = Counter()
        self._calls: Counter[str] = Counter()  # Values without a step are numbered.
        self._ranks: dict[str, int] = {}

    def read(self, is_last: bool) -> list[clients.Point]:
        """Only at the end is it known which names rank 0 does not log, so the other ranks wait until then."""
        points = []
        for rank in metrics.ranks_in(self._folder):
            if rank > 0 and not is_last:
                break
            for rows, end in metrics.rows_of(metrics.file_of(self._folder, rank), self._offsets[rank]):
                self._offsets[rank] = end
                for row in rows:
                    self._rows[str(rank)] += 1
                    of_row = self._points_of(rank, row)
                    if self._rows[str(rank)] > self._sent.rows.get(str(rank), 0):
                        points += of_row
        return points

    def note_sent(self) -> None:
        files.try_write(self._record, _Sent(dict(self._rows)))

    def _points_of(self, rank: int, row: splicing.Row) -> list[clients.Point]:
        points = []
        fit = splicing.fit_of(row)
        for name, value in row["metrics"].items():
            if isinstance(value, int | float) and self._ranks.setdefault(name, rank) == rank:
                step = row["step"]
                if not (isinstance(step, int | float) and math.isfinite(step)):
                    step = self._calls[name]
                    self._calls[name] += 1
                shown = f"fit{fit + 1}/{name}" if fit else name
                points.append(clients.Point(shown, value, step, row.get("time") or time.time()))
        return points


def main(path: str, number: str) -> int:
    """The supervisor writes the attempt's last state to our input, and reads our warnings from our output."""
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, signal.SIG_IGN)
    system.die_with_parent()
    answers = os.dup(1)
    system.redirect(1, os.devnull)
    run = RunFolder(path)
    job = run.job(int(number))
    program = run.launch(job.launch).program()
    runs = JobRuns(run, job)
    tracker = str(job.settings.tracker)
    with contextlib.suppress(OSError):
        os.chdir(program.cwd)  # There the trackers look for their settings, and MLflow for its local store.
    os.environ.update(job_runs.variables_for_rank(tracker, runs, True, os.environ))
    # We do not see whether a program under `--exec` has the run open, so it gets its metrics at the end.
    _send(tracker, runs, _Points(run.metrics(job.number)), math.inf if program.runner == "exec" else _FIRST_WAIT_S)
    os.write(answers, "\n".join([*caveats.so_far(), ""]).encode() or b"\n")
    return 0


def _send(tracker: str, runs: JobRuns, source: _Points, first_wait_s: float) -> None:
    client: clients.Client | None = None
    waiting: list[clients.Point] = []
    due = None
    state = None
    while state is None:
        if select.select([sys.stdin], [], [], _EVERY_S)[0]:
            state = State(sys.stdin.readline().strip())
        if runs.program_reports():
            break
        waiting += source.read(is_last=state is not None)
        if waiting and due is None:
            due = time.monotonic() + first_wait_s
        if state is None and (due is None or time.monotonic() < due):
            continue
        try:
            client = client or clients.KINDS[tracker](runs)
            client.send(waiting)
            if state:
                client.close(state)
                source.note_sent()
        except Exception as error:  # Each client has errors of its own.
            due = time.monotonic() + _RETRY_S
            if state:
                caveats.add(f"{tracker} lacks some or all of its metrics ({describe(error)})")
