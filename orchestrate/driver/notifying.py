"""`hydra.launcher.notify`: runs the user's command when a job fails, stalls or has a finding, and when the run ends.

The driver watches the run folder from the host that submitted the jobs. So it also learns of a job that died without
a word, and needs no network on the compute nodes. Each event is claimed by exclusive creation, and so is sent once.
"""

import contextlib
import hashlib
import json
import os
import subprocess
import time
from collections import Counter
from pathlib import Path
from typing import Any

from orchestrate.backends import control
from orchestrate.console import endings, report
from orchestrate.driver.steps import LONGEST_LOCAL_PAUSE_S, Step
from orchestrate.runs import files, locks, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State
from orchestrate.runs.status import JobStatus
from orchestrate.util.clock import Backoff

_TIMEOUT_S = 60


class Notifying(Step):
    def __init__(self, run: RunFolder) -> None:
        super().__init__(run, Backoff(LONGEST_LOCAL_PAUSE_S, shortest_s=0.2))
        self._live: list[int] | None = None  # The only jobs that can have news, where that is known.

    def wake(self) -> None:
        super().wake()
        self._live = None

    def advance(self) -> bool:
        run = self._run
        if self._live is None and not any(each.job.settings.notify for each in status.read_all(run).values()):
            return False
        with run.locked("notify.lock"):  # A command that waits for its driver thus waits for any other's events too.
            # Asked first, or the last jobs could be added unseen. This very process may lead the search.
            may_grow = control.may_grow(run) or locks.is_own(run, locks.Role.SWEEP)
            statuses = control.survey(run, self._live)
            self._report_jobs(statuses)
            live = [each.job for each in statuses if each.verdict is None]
            if not (live or may_grow or self._live):
                _report_end(run, statuses)
                return False
        self._live = [job.number for job in live] if live and not may_grow else None
        self.backoff.longest_s = max(LONGEST_LOCAL_PAUSE_S, control.longest_pause_s(job.backend for job in live))
        return bool(live or may_grow) or self.advance()

    def _report_jobs(self, statuses: list[JobStatus]) -> None:
        sent = set(files.listing(self._run.notified))
        for each in statuses:
            if command := each.job.settings.notify:
                for key, event, text in _events(each):
                    if key not in sent:
                        facts = {"event": event, "text": text, "job": report.row_of(self._run, each)}
                        _notify(self._run, command, key, facts)


def _events(found: JobStatus) -> list[tuple[str, str, str]]:
    """Return a key, a kind and a text for each event of the job's latest submission."""
    job = found.job
    events = []
    for folder in found.attempts:
        names = folder.names() if folder.number >= job.first_attempt else []
        if job.settings.checks != "fail":  # Otherwise the job's failure has the finding.
            for finding in folder.findings(names):
                key = f"{job.number}.{job.first_attempt}.{finding.check}"
                events.append((key, "finding", f"job {job.number}: {finding}"))
        if folder.stalls.name in names:
            reports = _stall_reports(folder.stalls)
            events += [(f"{folder.path.name}.stalled-{index}", "stalled", text) for index, text in enumerate(reports)]
    if found.verdict and found.state is State.FAILED:
        events.append((f"{job.number}.{job.first_attempt}.failed", "failed", endings.headline(job, found.verdict)))
    return events


def _stall_reports(path: Path) -> list[str]:
    reports = []
    for line in files.read_bytes(path).splitlines():
        with contextlib.suppress(ValueError):  # The line is still being written, or the disk was full.
            reports.append(json.loads(line))
    return reports


def _report_end(run: RunFolder, statuses: list[JobStatus]) -> None:
    """A run that is resumed or grows ends again, so the key stands for all its submissions."""
    if commands := [each.job.settings.notify for each in statuses if each.job.settings.notify]:
        digest = hashlib.sha256(str([each.job.first_attempt for each in statuses]).encode()).hexdigest()[:16]
        states = Counter(each.state.value for each in statuses)
        text = "the run has ended: " + ", ".join(f"{count} {state}" for state, count in states.items())
        _notify(run, commands[-1], f"ended-{digest}", {"event": "ended", "text": text, "states": states})


def of_stage(run: RunFolder, command: str | None, error: str) -> None:
    """Report that a stage has ended without any job."""
    if command:
        facts = {"event": "ended", "text": f"it could not start: {error}", "states": {}}
        _notify(run, command, f"unstarted-{time.time()}", facts)


def _notify(run: RunFolder, command: str, key: str, facts: dict[str, Any]) -> None:
    run.notified.mkdir(exist_ok=True)
    if not files.create(run.notified / key, b""):
        return
    name = run.read().name
    cwd = run.launch(run.launch_numbers()[0]).program().cwd
    facts = {"job": None, **facts, "text": f"{name}: {facts['text']}", "name": name, "dir": str(run.path)}
    # `timeout` ends the whole process group. What the command leaves running may keep a pipe open, but not a file.
    with (run.notified / key).open("wb") as output:
        line = json.dumps(facts).encode() + b"\n"
        shell = ["timeout", "--kill-after=5", str(_TIMEOUT_S), "sh", "-c", command]
        code = subprocess.run(
            shell, input=line, stdout=output, stderr=output, cwd=cwd if os.path.isdir(cwd) else None
        ).returncode
    if code:
        how = f"took over {_TIMEOUT_S} s" if code == 124 else f"exited with {code}"
        said = files.tail(run.notified / key, lines=3)
        files.append(run.driver_log, f"warning: hydra.launcher.notify {how}, for `{facts['event']}`. {said}".strip())
