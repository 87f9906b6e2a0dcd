"""For in-process tests of our loops: a clock that only they move, and jobs that exist only as their records."""

import os
import time

from orchestrate.runs import files, ledger, locks, records
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Attempt, Job, Placement, Run, Size, Verdict
from orchestrate.runs.settings import Settings
from orchestrate.util.clock import Clock
from orchestrate.util.system import ProcessId


class ScriptedClock(Clock):
    """A sleep returns at once, after doing what was planned for its span of time."""

    def __init__(self):
        self.time = 0.0
        self._planned = []

    def at(self, time, action):
        self._planned = sorted([*self._planned, (time, action)], key=lambda each: each[0])

    def play(self, script):
        """Run a generator, which yields the seconds that it sleeps."""
        if (seconds := next(script, None)) is not None:
            self.at(self.time + seconds, lambda: self.play(script))

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds
        assert self.time < 2000, "the loop never ends"
        while self._planned and self._planned[0][0] <= self.time:
            self._planned.pop(0)[1]()

    def repeat(self, action, pause_s, until):
        def script():
            yield pause_s
            while not until.is_set():
                action()
                yield pause_s

        self.play(script())


def new_run(folder):
    run = RunFolder(folder)
    run.meta.mkdir(parents=True)
    run.create()
    with locks.take(run, locks.Role.SUBMIT) as lock:
        ledger.note_run(lock, Run(records.FORMAT, "run", time.time()), is_open_ended=False)
    return run


def job(number, ranks=1, backend="local", trial=None, **settings):
    return Job(number, [f"n={number}"], str(number), backend, Size(1, ranks, 0), Settings(**settings), trial=trial)


def submit(run, *jobs):
    with ledger.lock_run(run) as lock:
        return ledger.submit(lock, jobs)


def begin(run, job):
    """Start the job's next attempt, with this process as its supervisor."""
    folder = ledger.next_attempt(run, job, run.attempts_of(job), "1")
    ledger.begin(folder, Attempt(time.time(), "1", job.dir, ProcessId.own(), job.size.ranks, "", 0), has_growth=False)
    for rank in range(job.size.ranks):
        files.write(folder.of_rank(rank, "placement"), Placement("host", [], os.getpid()))
    return folder


def end(folder, state, **facts):
    files.write(folder.verdict_record, Verdict(state, time.time(), **facts))


def say(folder, rank, text, stream="out"):
    with folder.log(rank, stream).open("a") as log:
        log.write(text)
