"""The supervisor: one process for each job. It runs attempts, and decides on restarts and requeues."""

import time
from dataclasses import replace

from orchestrate import processes, system
from orchestrate.runs import files, metrics
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job, State, Stop, Verdict
from orchestrate.task.attempt import KILL_NOW, STOP_SIGNALS, RunningAttempt, Site


def supervise(run: RunFolder, job: Job, site: Site) -> Verdict:
    """Run attempts until one needs no restart."""
    signals = processes.Signals(KILL_NOW, *STOP_SIGNALS)
    system.adopt_orphans()
    while True:
        earlier = run.attempts_of(job.number)
        folder = run.attempt(job.number, len(earlier))
        attempt = RunningAttempt(run, job, folder, site, signals, earlier)
        found, stop = attempt.run(), attempt.order.stop
        requeue = False
        if stop and found.stop:
            stop, requeue = (Stop.CANCEL, False) if run.cancel_request(job).exists() else site.settle(stop)
            found = attempt.judge(stop)
        crashes = sum(1 for a in earlier[job.first_attempt :] if (v := a.verdict()) and v.failure and not v.stop)
        restart = found.state is State.FAILED and not stop and crashes < job.settings["max_restarts"]
        found = replace(found, time=time.time(), again=restart or requeue)
        metrics.save_summary(run.metrics(job.number))
        files.try_write(folder.verdict_record, found)
        if requeue:
            site.requeue()
        if not restart:
            return found
