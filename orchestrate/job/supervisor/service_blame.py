"""Decides whether a service or a rank is to blame for an attempt. These functions are pure.

Each may die of the other's death, and a dying server closes its connections well before its process ends. So the order
of the deaths does not decide alone.
"""

import re
import signal
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from orchestrate.job.messages import Sample, ServiceFailure
from orchestrate.runs import hints
from orchestrate.runs.records import Failure, ServiceStatus, State, Stop, Verdict
from orchestrate.runs.services import Copy
from orchestrate.runs.verdicts import Diagnosis, RankEnd
from orchestrate.util.words import numbered, plain

_LOST_SERVER = (
    r"(?i)Connect(ion)?\w*(Error|Timeout)|Connection (refused|reset|closed|aborted|lost)|Broken ?pipe|EOFError"
    r"|(Remote|Server)Disconnected|IncompleteRead|(Remote)?ProtocolError|ChunkedEncodingError|ReadError"
    r"|Failed to connect|Could not connect|Empty reply|StatusCode\.UNAVAILABLE|No route to host"
    r"|HTTP Error 5\d\d|5\d\d Server Error|Internal ?Server ?Error|Service Unavailable"
)
_TOGETHER_S = 1
_SHELLS_OFFSET = 128  # A shell exits with this plus the signal that has killed its child.
_ACTIVITIES = {
    "working": "is working",
    "idle": "is idle",
    "suspended": "is suspended by a signal (SIGSTOP)",
    "silent": "has gone silent: its node or its monitoring process may be down",
}


@dataclass
class ServiceEnd:
    """All that is known about one copy of a service."""

    copy: Copy
    status: ServiceStatus
    failure: ServiceFailure | None = None
    is_listening: bool | None = None  # This is asked only after a rank has failed.
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"service {self.status.label}" + (f" ({self.status.host})" if self.status.host else "")


def suspects_services(verdict: Verdict, ranks: Sequence[RankEnd]) -> bool:
    """Return whether the rank that a verdict on the ranks alone blames has failed as a dead server's client would."""
    culprit = _culprit(verdict, ranks)
    return culprit is not None and _has_lost_a_server(culprit)


def judge(verdict: Verdict, ranks: Sequence[RankEnd], services: Sequence[ServiceEnd], stop: Stop | None) -> Verdict:
    """Take the verdict on the ranks alone, and return that on the whole attempt."""
    warnings = [f"{end}: {warning}" for end in services for warning in end.warnings]
    dead = sorted(((end, end.failure) for end in services if end.failure), key=lambda pair: pair[1].time)
    for end, failure in dead:
        if _is_cause(failure, verdict, ranks, stop):
            return replace(_blame(end, failure, ranks), used=verdict.used, warnings=warnings)
        if stop:
            warnings.append(f"{end} {failure.what} while the job was being stopped")
        elif verdict.failure:
            warnings.append(f"after that, {end} {failure.what}")
        elif failure.time < max(rank.time for rank in ranks):
            warnings.append(f"{end} {failure.what} just before the ranks had finished")
    if not stop and suspects_services(verdict, ranks):
        stood = [_how_it_stood(end) for end in services if end.is_listening is not None and not end.failure]
        verdict = replace(verdict, detail="\n".join([verdict.detail, *stood]).strip("\n"))
    return replace(verdict, warnings=warnings)


def _culprit(verdict: Verdict, ranks: Sequence[RankEnd]) -> RankEnd | None:
    if verdict.failure is None or verdict.failure.rank is None:
        return None
    return ranks[verdict.failure.rank]


def _has_lost_a_server(rank: RankEnd) -> bool:
    """A client library's own error mostly has the system's as its cause, further up in the traceback."""
    traceback = rank.outcome.traceback if rank.outcome else ""
    said = [line for line in traceback.splitlines() if not line.startswith(" ")]
    last_words = rank.exit.last_words if rank.exit and not rank.error else ""
    return rank.is_victim or bool(re.search(_LOST_SERVER, "\n".join([rank.words, last_words, *said])))


def _is_cause(failure: ServiceFailure, verdict: Verdict, ranks: Sequence[RankEnd], stop: Stop | None) -> bool:
    if verdict.state is State.COMPLETED:
        return failure.code != 0 and failure.time < max(rank.time for rank in ranks)
    if stop:
        return False
    if verdict.failure is None:  # The ranks were only ended.
        return True
    if failure.is_lost and any(rank.never_started and abs(rank.lost - failure.time) < _TOGETHER_S for rank in ranks):
        return False  # The scheduler starts nothing for this job.
    culprit = _culprit(verdict, ranks)
    if failure.time <= (culprit.time if culprit else min(rank.time for rank in ranks)):
        return True
    if culprit is None or verdict.failure.kind not in ("exception", "exit", "signal"):
        return False
    return _has_lost_a_server(culprit) or (verdict.failure.kind != "signal" and _was_struck(failure))


def _was_struck(failure: ServiceFailure) -> bool:
    """Return whether the service has ended in a way that a client's death does not cause."""
    if failure.code is None:
        return True
    return any(failure.code in (-signum, _SHELLS_OFFSET + signum) for signum in (signal.SIGKILL, signal.SIGTERM))


def _blame(end: ServiceEnd, failure: ServiceFailure, ranks: Sequence[RankEnd]) -> Verdict:
    message = f"{end} {failure.what}"
    parts = [failure.advice]
    if failure.last_lines:
        parts.append(f"Its last lines:\n{textwrap.indent(failure.last_lines, '  ')}")
    if failure.last_lines and 0 < (failure.code or 0) < _SHELLS_OFFSET:
        message += f": {plain(failure.last_lines.splitlines()[-1].strip())[:300]}"
    evidence = f"{failure.what}\n{failure.last_lines}"
    if failure.code:
        parts.append(hints.fix_for(evidence, "all") or "")
    return Verdict(
        State.FAILED,
        failure=Failure(None, "service", message, end.status.host),
        detail="\n".join(filter(None, parts)),
        note=_about_ranks(ranks),
        blames_host=(failure.is_lost and end.copy.own_node is not None) or hints.is_gpu_fault(evidence),
        symptom=f"service {end.status.name} {failure.what}",
    )


def _about_ranks(ranks: Sequence[RankEnd]) -> str:
    if all(rank.never_started or (rank.exit and rank.exit.was_called_off) for rank in ranks):
        return "No rank was started."
    ended = [rank.rank for rank in ranks if not rank.finished]
    return f"{numbered('rank', ended)} ended because of it." if ended else ""


def _how_it_stood(end: ServiceEnd) -> str:
    if end.is_listening:
        return f"Service {end.status.label} was running, and listened on {end.status.address}."
    return f"Service {end.status.label} was running, and had never listened on {end.status.address}."


def with_services(
    diagnosis: Diagnosis, samples: Mapping[int, Sample | None], activities: Mapping[str, str]
) -> Diagnosis:
    """Add to a stall report what the services do for which ranks wait. A job whose service works is not hopeless."""
    if not activities:
        return diagnosis
    lines = [*diagnosis.lines, *(f"Service {label} {_ACTIVITIES[activity]}." for label, activity in activities.items())]
    is_debugged = any(sample and sample.debugged for sample in samples.values())
    if is_debugged or "working" in activities.values():
        return replace(diagnosis, lines=lines, hopeless=False)
    culprit = None if diagnosis.culprit is None else samples.get(diagnosis.culprit)
    if culprit and culprit.services:
        return replace(diagnosis, lines=lines, hopeless=True, kind="service", culprit=None)
    return replace(diagnosis, lines=lines)
