"""Gathers the ranks' reports of one attempt, and announces each check's first finding."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict

from orchestrate.checks import reports
from orchestrate.checks.reports import Batches, Draws, Mistake, TrainingLoader, Weights
from orchestrate.checks.supervisor import mistakes, same_data
from orchestrate.checks.supervisor.replicas import Replicas
from orchestrate.runs import files
from orchestrate.runs.folder import AttemptFolder
from orchestrate.runs.records import Failure, Finding, Job, State, Verdict
from orchestrate.util.clock import Clock

# A finding waits for this many of the guards' rounds, unless all ranks have reported, so that it can name them all.
_ROUNDS_OF_WAITING = 3


class Monitor:
    def __init__(self, job: Job, folder: AttemptFolder, earlier: list[AttemptFolder], clock: Clock) -> None:
        self._job = job
        self._folder = folder
        self._earlier = [each for each in earlier if each.number >= job.first_attempt]
        self._clock = clock
        self._findings: dict[str, Finding] = {}
        self._mistakes: dict[str, dict[int, Mistake]] = {}  # By the check, and then by the rank.
        self._replicas: dict[str, Replicas] = {}
        self._batches: dict[str, dict[int, Batches]] = {}
        self._workers = same_data.Workers()
        self._due: dict[str, float] = {}  # The time at which a check stops waiting for more ranks.

    @property
    def must_end_job(self) -> bool:
        return self._job.settings.checks == "fail" and bool(self._findings)

    def take(self, lines: Iterable[tuple[int, str]]) -> None:
        """Take each new report with its rank. Call this in every round, as a finding may have been waiting."""
        for rank, line in lines:
            self._note(rank, reports.decode(line))
        self._decide(self._clock.now())

    def conclude(self, has_completed: bool) -> None:
        """Wait for no more reports."""
        self._decide(math.inf)
        if has_completed:
            for replicas in self._replicas.values():
                self._announce(replicas.at_the_end())

    def judge(self, verdict: Verdict) -> Verdict:
        """Return the verdict on a job that a finding has ended, or that had completed just before."""
        finding = next(iter(self._findings.values()))
        rank = finding.ranks[0] if len(finding.ranks) == 1 else None
        placement = None if rank is None else self._folder.placements().get(rank)
        failure = Failure(rank, "check", str(finding), placement.host if placement else None)
        others = [str(each) for each in self._findings.values() if each is not finding]
        detail = "\n".join([*others, _how_to_turn_off(finding)])
        note = "hydra.launcher.checks=fail has ended the job."
        return Verdict(State.FAILED, 0, failure, detail, note, used=verdict.used)

    def _note(self, rank: int, report: reports.Report | None) -> None:
        if isinstance(report, Mistake):
            self._mistakes.setdefault(report.check, {}).setdefault(rank, report)
        elif isinstance(report, Weights):
            self._announce(self._replicas.setdefault(report.group.key, Replicas()).add(rank, report))
        elif isinstance(report, Batches):
            of_group = self._batches.setdefault(report.group.key, {})
            of_group[rank] = report
            if len(of_group) == report.group.size:
                self._announce(same_data.same_batches(self._batches.pop(report.group.key)))
        elif isinstance(report, Draws | TrainingLoader):
            self._workers.add(rank, report)

    def _decide(self, now: float) -> None:
        ranks = self._job.size.ranks
        for check, by_rank in self._mistakes.items():
            if self._is_due(check, len(by_rank) == ranks, now):
                self._announce(mistakes.merged(by_rank, ranks))
        finding = self._workers.finding()
        if finding and self._is_due(finding.check, len(finding.ranks) == ranks, now):
            self._announce(finding)

    def _is_due(self, check: str, has_all_ranks: bool, now: float) -> bool:
        if check in self._findings:
            return False
        waiting_s = _ROUNDS_OF_WAITING * self._job.settings.progress_interval_s
        return has_all_ranks or now >= self._due.setdefault(check, now + waiting_s)

    def _announce(self, finding: Finding | None) -> None:
        if finding is None or finding.check in self._findings:
            return
        self._findings[finding.check] = finding
        files.append(self._folder.findings_record, json.dumps(asdict(finding)))
        is_known = any(old.check == finding.check for folder in self._earlier for old in folder.findings())
        if not (is_known or self.must_end_job):  # Under `fail`, the failure report has it.
            note = f"warning: job {self._job.number}: {finding}\n  {_how_to_turn_off(finding)}"
            files.append(self._folder.notes, note)


def _how_to_turn_off(finding: Finding) -> str:
    return f"If that is intended, set 'hydra.launcher.checks_off=[{finding.check}]'."
