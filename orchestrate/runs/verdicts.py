"""Judges an attempt from the records of its ranks. These functions are pure."""

import math
import re
import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from orchestrate.runs import hints
from orchestrate.runs.records import Exit, Failure, Outcome, Placement, Resources, State, Stop, Verdict
from orchestrate.util.words import how_ended, numbered

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (peer|remote)|gloo.*(Broken pipe|Connection refused|Read error|Socket closed)"
    r"|DistNetworkError|ncclRemoteError|remote process exit|connectFullMesh failed"
)
_FROM_TORCH = re.compile(r"gloo|c10d|nccl|Dist\w+Error", re.IGNORECASE)
_TIMED_OUT = re.compile(
    r"Timed out waiting|collective operation timeout|DistStoreError|wait timeout after|monitoredBarrier"
    r"|Application timeout caused pair closure"
)
_HIT_BY_STOP = re.compile(r"KeyboardInterrupt|DataLoader worker|SIGTERM|SIGUSR2")
_STOP_SIGNALS = (-signal.SIGTERM, -signal.SIGUSR2, -signal.SIGINT)
_LONG_IDLE_S = 60  # In a shorter job, the samples may have missed a GPU's work.
_WHY = {
    Stop.INTERRUPT: "it was interrupted",
    Stop.TERMINATE: "it was asked to end, or its launcher ended",
    Stop.CANCEL: "it was cancelled",
    Stop.TIMEOUT: "it reached its time limit",
    Stop.PREEMPT: "Slurm preempted it",
    Stop.PRUNE: "it did worse than other trials",
    Stop.EVICT: "its allocation ended",
}


@dataclass(frozen=True)
class Diagnosis:
    """Who holds a stalled job up."""

    lines: list[str]  # The report, with the odd one out first.
    culprit: int | None
    hopeless: bool  # Some rank is gone, or waits for a peer or a worker, and nobody is debugging.
    kind: str = "hang"  # The failure's kind, if the job is ended.
    symptom: str = ""  # What the first line or two say of some ranks.
    blamed: list[int] = field(default_factory=list, compare=False)  # The culprit, and all others like it.


@dataclass(frozen=True)
class RankEnd:
    """All that is on record about one rank."""

    rank: int
    placement: Placement | None = None
    outcome: Outcome | None = None
    exit: Exit | None = None
    joining: bool = False  # The rank has called init_process_group.
    is_alone: bool = False  # No process has come to the job's store, so what it says of peers is of another group.
    lost: float = 0  # At this time its guard was found gone, without a record.

    @property
    def time(self) -> float:
        record = self.outcome or self.exit
        return record.time if record else self.lost or math.inf

    @property
    def host(self) -> str | None:
        return self.placement.host if self.placement else None

    @property
    def error(self) -> str | None:
        return self.outcome.error if self.outcome else None

    @property
    def never_started(self) -> bool:
        return bool(self.lost) and self.placement is None

    @property
    def crashed(self) -> bool:
        return bool(self.exit and self.exit.code and not self.exit.killed)

    @property
    def failed(self) -> bool:
        return bool(self.crashed or self.lost or (self.outcome and self.outcome.is_failure))

    @property
    def finished(self) -> bool:
        return not self.failed and self.exit is not None and (self.exit.code == 0 or self.outcome is not None)

    @property
    def words(self) -> str:
        """NCCL's watchdog aborts the process, so a crash speaks through stderr."""
        return self.error or (self.exit.last_words if self.exit and self.crashed else "")

    @property
    def timed_out(self) -> bool:
        return self._speaks_of_peers(_TIMED_OUT)

    @property
    def is_victim(self) -> bool:
        """Return whether the rank's failure only says that a peer went away or never came."""
        return self.timed_out or self._speaks_of_peers(_LOST_PEER)

    def _speaks_of_peers(self, pattern: re.Pattern[str]) -> bool:
        return not self.is_alone and bool(pattern.search(self.words) and _FROM_TORCH.search(self.words))

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.placement})" if self.placement else f"rank {self.rank}"


def tells_of_a_peer(message: str, kind: str) -> bool:
    """Return whether an exception of that class only says that a peer went away or never came."""
    return RankEnd(0, outcome=Outcome(0, f"{kind}: {message}")).is_victim


def causes(ends: Sequence[RankEnd], stop: Stop | None) -> list[RankEnd]:
    """Return the ranks that failed on their own account, earliest first.

    None does once the job is being stopped: the scheduler's signal also ends helpers that the program relies on.
    """
    own = [end for end in ends if end.failed and not end.is_victim and not stop]
    return sorted(own, key=lambda end: end.time)


def errors(ends: Sequence[RankEnd]) -> list[RankEnd]:
    """Return the ranks that failed in another way than a stop signal itself would explain, earliest first."""
    return [end for end in causes(ends, None) if not _ended_by_stop(end)]


def left_too_early(ends: Sequence[RankEnd]) -> RankEnd | None:
    """Return a rank that finished while others still needed it."""
    finished = sorted((end for end in ends if end.finished), key=lambda end: end.time)
    if any(end.is_victim and not end.timed_out for end in ends):
        return finished[0] if finished else None
    if any(end.joining and not end.finished for end in ends):
        return next((end for end in finished if not end.joining), None)
    return None


def judge(
    ends: Sequence[RankEnd], stop: Stop | None, hang: Diagnosis | None = None, gpu_visibility: str = "all"
) -> Verdict:
    """`hang` is given if the attempt was ended for a stall, or a collective timed out."""
    return replace(_judge(ends, stop, hang, gpu_visibility), used=_used(ends))


def _used(ends: Sequence[RankEnd]) -> Resources | None:
    each = [end.exit.used for end in ends if end.exit and end.exit.used]
    if not each or len(each) < len(ends):
        return None
    memory: Counter[str | None] = Counter()
    for end, used in zip(ends, each, strict=True):
        memory[end.host] += used.peak_bytes
    seconds = max(used.seconds for used in each)
    cpu_seconds = round(sum(used.cpu_seconds for used in each), 2)
    return Resources(seconds, cpu_seconds, max(memory.values()), [gpu for used in each for gpu in used.gpus])


def _judge(ends: Sequence[RankEnd], stop: Stop | None, hang: Diagnosis | None, gpu_visibility: str) -> Verdict:
    victims = sorted((end for end in ends if end.is_victim), key=lambda end: end.time)
    # After a hang, a rank is lost only because its guard was slow to end it.
    if own := [end for end in causes(ends, stop) if not (hang and end.lost and not end.outcome)]:
        together = [end for end in own if end.lost == own[0].time]
        is_no_ones_fault = len({end.host for end in together}) > 1 or len(together) == len(ends) > 1
        if is_no_ones_fault or any(end.never_started for end in together):
            return lost_together(together)
        return _blame(own[0], ends, gpu_visibility)
    if hang:
        count = hang.symptom.count("\n") + 1
        first = " ".join(line.strip() for line in hang.lines[:count])
        detail = "\n".join(hang.lines[count:])
        failure = Failure(hang.culprit, hang.kind, first, None if hang.culprit is None else ends[hang.culprit].host)
        return Verdict(
            State.FAILED, 0, failure, detail, "The job hung.", blames_host=hang.kind == "lost", symptom=hang.symptom
        )
    left = left_too_early(ends)
    if left and not stop:
        how = "returned" if left.outcome and left.outcome.exit_code is None else "exited with status 0"
        needed = "others still needed it" if victims else "others waited for it in init_process_group"
        symptom = f"{how} while {needed}"
        failure = Failure(left.rank, "exit", f"{left} {symptom}", left.host)
        parts = [left.outcome.traceback if left.outcome else "", "Every rank must take part in every collective."]
        return Verdict(
            State.FAILED, 0, failure, "\n".join(filter(None, parts)), _stopped_with(left, ends), symptom=symptom
        )
    if not stop and victims:
        return _blame(victims[0], ends, gpu_visibility)
    if all(_completed(end) for end in ends):
        return Verdict(State.COMPLETED, result=ends[0].outcome.result if ends[0].outcome else None)
    return _with_error(_stopped(ends, stop or Stop.TERMINATE), ends, gpu_visibility)


def warnings(verdict: Verdict, ends: Sequence[RankEnd], disk_was_full: bool) -> list[str]:
    """Return the reasons not to trust a job's result or its logs."""
    found = {warning for end in ends for record in (end.outcome, end.exit) if record for warning in record.warnings}
    if disk_was_full:
        found.add(hints.OUTPUT_GAP)
    if verdict.state is State.COMPLETED and len(ends) > 1 and not any(end.joining for end in ends):
        found.add(hints.NEVER_JOINED)
    if verdict.state is State.COMPLETED and all(end.exit and end.exit.left_gpu_idle for end in ends):
        found.add(hints.IDLE_GPU)
    elif verdict.state is State.COMPLETED:
        idle = [gpu for end in ends for gpu in _surely_idle(end.exit)]
        if idle:
            found.add(hints.idle_gpus(idle))
    return sorted(found)


def _surely_idle(exit: Exit | None) -> list[str]:
    if not (exit and exit.used and (exit.left_gpu_idle or exit.used.seconds > _LONG_IDLE_S)):
        return []
    return [f"{gpu['id']} of {gpu['host']}" for gpu in exit.used.gpus if gpu["is_idle"]]


def lost(what: str) -> Verdict:
    """Return the verdict on a job that one of the launcher's own processes has let down."""
    return Verdict(State.FAILED, failure=Failure(None, "lost", what), detail="`resume` starts it again.")


def lost_together(ends: Sequence[RankEnd]) -> Verdict:
    """One process, such as srun, stands for many ranks. Its end does not tell which of them was the first to go."""
    ranks = [end.rank for end in ends]
    has_started = not all(end.never_started for end in ends)
    what = "ended with the process that had started them, and left no record" if has_started else "never started"
    failure = Failure(ranks[0] if len(ranks) == 1 else None, "lost", f"{numbered('rank', ranks)} {what}")
    return Verdict(State.FAILED, failure=failure, symptom=what)


def _ended_by_stop(end: RankEnd) -> bool:
    if end.error:
        return bool(_HIT_BY_STOP.search(end.error))
    return end.exit is None or end.exit.code >= 0 or end.exit.code in _STOP_SIGNALS


def _completed(end: RankEnd) -> bool:
    if not end.finished or end.exit is None:
        return False
    if end.outcome and (end.outcome.asks_to_stop or end.outcome.told_to_stop):
        return not end.outcome.told_to_stop
    return not end.exit.signalled  # Its own handler may have cut the work short.


def _stopped(ends: Sequence[RankEnd], stop: Stop) -> Verdict:
    saved = any(end.finished and not _completed(end) for end in ends)
    if stop is Stop.TIMEOUT and not saved:
        failure = Failure(None, "timeout", _WHY[stop])
        fix = (
            "Raise hydra.launcher.timeout_min (or pack_timeout_min, for a packed job without a limit of its own), "
            "or save and return when orchestrate.should_stop() is true."
        )
        return Verdict(State.FAILED, failure=failure, detail=fix, stop=stop)
    if stop is Stop.PRUNE:
        return Verdict(State.PRUNED, note=_WHY[stop], stop=stop)
    resumable = stop is not Stop.CANCEL and (saved or stop in (Stop.PREEMPT, Stop.EVICT))
    return Verdict(State.STOPPED if resumable else State.CANCELLED, note=_WHY[stop], stop=stop)


def _with_error(verdict: Verdict, ends: Sequence[RankEnd], gpu_visibility: str) -> Verdict:
    """Add to the verdict on a stopped job the first error that a rank met meanwhile."""
    erring = errors(ends)
    if not erring:
        return verdict
    blamed = _blame(erring[0], ends, gpu_visibility)
    assert blamed.failure
    error = f"after the interruption, {blamed.failure.message}"
    note = "; ".join(filter(None, [verdict.note, error]))
    detail = "\n".join(filter(None, [blamed.detail, verdict.detail]))
    return replace(verdict, note=note, detail=detail, error_after_stop=error)


def _blame(end: RankEnd, ends: Sequence[RankEnd], gpu_visibility: str) -> Verdict:
    last_words = end.exit.last_words if end.exit else ""
    if end.outcome and end.error:
        kind = "exception"
        what = f"raised {end.error.splitlines()[0][:500]}"
        detail = end.outcome.traceback
    elif end.outcome and end.outcome.exit_code:
        kind = "exit"
        what = how_ended(end.outcome.exit_code)
        detail = f"{end.outcome.traceback}\n{_quote(last_words)}"
    elif end.exit is None:
        kind = "lost"
        what = "was lost: its node or the process that monitored it died, and left no record"
        detail = ""
    elif end.exit.code > 0:
        kind = "exit"
        what = how_ended(end.exit.code)
        detail = _quote(last_words)
    else:
        kind = "signal"
        what = how_ended(end.exit.code)
        detail = f"{end.exit.traceback}\n{_quote(last_words) if end.exit.code == -signal.SIGABRT else ''}"
    # A worker's death reaches the rank as a bare "exited unexpectedly"; the reason is on stderr.
    evidence = f"{what}\n{end.error or ''}\n{last_words if 'DataLoader worker' in what or not end.error else ''}"
    if end.outcome and end.error == "AssertionError":  # A bare assertion speaks through its source line.
        evidence += end.outcome.traceback.rpartition('  File "')[2]
    fixes = [hints.fix_for(evidence, gpu_visibility)]
    memory_note = ""
    if re.search(hints.KILLED, evidence):
        memory_note = "it was killed, most likely for memory"
        if end.exit and end.exit.memory_ran_out:
            fixes = [hints.OUT_OF_MEMORY]
            memory_note = "it was killed for memory"
    fixes += [hints.stray_context(e.rank, e.exit.stray_gpus) for e in ends if e.exit and e.exit.stray_gpus]
    detail = "\n".join(filter(None, [detail.strip("\n"), *fixes]))
    failure = Failure(end.rank, kind, f"{end} {what}", end.host)
    is_hardware = kind == "lost" or hints.is_gpu_fault(evidence)
    verdict = Verdict(State.FAILED, 0, failure, detail, _stopped_with(end, ends))
    return replace(verdict, blames_host=is_hardware, symptom=what, memory_note=memory_note)


def _quote(last_words: str) -> str:
    return "Its last lines on stderr:\n  " + last_words.replace("\n", "\n  ") if last_words else ""


def _stopped_with(culprit: RankEnd, ends: Sequence[RankEnd]) -> str:
    others = [end.rank for end in ends if end is not culprit and not end.finished]
    if not others:
        return ""
    return f"{numbered('rank', others)} {'was' if len(others) == 1 else 'were'} stopped because of it."
