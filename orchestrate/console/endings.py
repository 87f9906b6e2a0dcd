"""Puts into words how jobs have ended."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence

from orchestrate.runs import files
from orchestrate.runs.folder import AttemptFolder, RunFolder, shown
from orchestrate.runs.records import Job, State, Stop, Verdict
from orchestrate.util.words import numbered, plain, short


def title(job: Job, is_sweep: bool) -> str:
    words = plain(" ".join([*job.parent_overrides, *job.overrides]))
    return f"job {job.number}" + (f" ({words})" if is_sweep and words else "")


def headline(job: Job, verdict: Verdict) -> str:
    text = f"job {job.number} {verdict.state.value}"
    if verdict.has_moved:
        return f"job {job.number}: {verdict.note}"
    if verdict.state is State.COMPLETED:
        if verdict.result is None:
            return text
        return f"{text}: {short(verdict.result, 200)}"
    return f"{text}: {verdict.failure.message if verdict.failure else verdict.note}"


def interim(job: Job, verdict: Verdict | None, folder: AttemptFolder) -> str:
    """Describe the end of an attempt that is not the job's last."""
    if verdict is None:
        return f"job {job.number} {_how_it_vanished(folder)}, and has been started again"
    if verdict.again and verdict.stop:
        what = "was stopped by Slurm: if preempted it is requeued, if cancelled it ends"
        if verdict.stop is Stop.TIMEOUT:
            what = "reached its time limit, and is requeued"
        elif verdict.stop is Stop.EVICT:
            what = "was cut short by the end of its allocation, and waits for another"
        return "\n  ".join(filter(None, [f"job {job.number} {what}", verdict.error_after_stop]))
    restart = f"\njob {job.number} restarts" if verdict.again else ""
    return (_in_full(job, verdict, shown(folder.path)) if verdict.failure else headline(job, verdict)) + restart


def _how_it_vanished(folder: AttemptFolder) -> str:
    """Slurm kills a job soon after its signal, whether or not that has had time to write its verdict."""
    attempt = folder.read()
    if attempt is None or not files.is_listed(folder.stop_record):
        return "was ended without warning"
    records = folder.rank_records()
    if len(records["outcome"] | records["exit"]) == attempt.ranks:
        return "was stopped by Slurm, and its ranks ended in time"
    return "was stopped by Slurm, which killed its ranks before they had ended (a save that was complete still counts)"


def summary(
    run: RunFolder, jobs: Sequence[Job], found: Mapping[int, Verdict], is_sweep: bool
) -> list[tuple[str, bool]]:
    """Return the closing texts, and whether each is an alarm. Jobs that failed alike are reported once."""
    alike = defaultdict(list)
    for job in jobs:
        verdict = found[job.number]
        if verdict.failure:
            alike[verdict.symptom or verdict.failure.message].append(job)
        elif not is_sweep:
            alike[""].append(job)
    warned = defaultdict(list)
    for job in jobs:
        for warning in found[job.number].warnings:
            warned[warning].append(job.number)
    texts = [(f"warning: {numbered('job', numbers)}: {warning}", True) for warning, numbers in warned.items()]
    withdrawn = defaultdict(list)
    for job in jobs:
        if found[job.number].state is State.CANCELLED and found[job.number].symptom and is_sweep:
            withdrawn[found[job.number].note].append(job.number)
    for first, *others in alike.values():
        verdict = found[first.number]
        ran = [a for a in run.attempts_of(first) if a.has_started()]
        text = _in_full(first, verdict, shown(ran[-1].path) if ran and verdict.failure else str(run))
        if others:
            text += f"\n{numbered('job', (job.number for job in others))} failed in the same way."
        texts.append((text, verdict.failure is not None))
    return texts + [(f"{numbered('job', numbers)}: {note}", False) for note, numbers in withdrawn.items()]


def _in_full(job: Job, verdict: Verdict, logs: str) -> str:
    if not verdict.failure:
        return f"{headline(job, verdict)}\nRun folder: {logs}"
    lines = [headline(job, verdict), textwrap.indent(verdict.detail, "  "), f"{verdict.note} Logs: {logs}".strip()]
    return "\n".join(filter(None, lines))
