"""Works out who holds the others up, from what each rank is doing. These functions are pure.

Each rank that waits points to the ranks that have not joined it there. The culprit is where those chains end.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from orchestrate.job.messages import Collective, Sample
from orchestrate.runs.verdicts import Diagnosis
from orchestrate.util.words import numbered

_JOINING = Collective("init_process_group")
_OPPOSITES = {"send": "recv", "recv": "send"}
_TRANSPORT = (
    "Every rank is in its first collective, or NCCL is still connecting, so the transport is at fault: often the "
    "network interface, peer-to-peer under ACS or the IOMMU, or a small /dev/shm. Run `doctor`."
)


class _Role(IntEnum):
    """The report has the ranks in this order."""

    UNREACHABLE = 0
    CULPRIT = 1
    WAITER = 2
    BYSTANDER = 3


class _Verbs(NamedTuple):
    """The words that must agree in number with the ranks that a line is about."""

    is_: str
    has: str
    does: str
    waits: str
    it_is: str


_OF_ONE = _Verbs("is", "has", "does", "waits", "It is")
_OF_SEVERAL = _Verbs("are", "have", "do", "wait", "They are")


def diagnose(
    samples: Mapping[int, Sample | None],
    hosts: Mapping[int, str],
    finished: Collection[int] = (),
    timed_out: Mapping[int, Collective | None] | None = None,
) -> Diagnosis:
    """`samples` has every live rank, with None for one that did not answer. `timed_out` has where others died."""
    answered = {rank: sample for rank, sample in samples.items() if sample}
    calls = {rank: _wait(sample) for rank, sample in answered.items()}
    waits = {rank: wait for rank, wait in calls.items() if wait}
    waits |= {rank: wait or Collective("a collective") for rank, wait in (timed_out or {}).items()}
    waits = {rank: _unanswered_part(rank, wait, answered) for rank, wait in waits.items()}
    everyone = {*samples, *finished, *waits}
    missed = _culprits(waits, answered, everyone)
    if not waits:
        missed = dict.fromkeys(samples)

    def describe(rank: int, verbs: _Verbs) -> tuple[_Role, str]:
        if rank in samples:
            return _describe(rank, samples[rank], missed, waits, answered, verbs)
        if rank in missed:
            return _Role.CULPRIT, f"{verbs.has} already finished"
        return _Role.WAITER, f"timed out in {_name(waits[rank])}"

    alike: dict[tuple[_Role, str], list[int]] = defaultdict(list)
    for rank in sorted({*samples, *missed, *waits} & everyone):
        alike[describe(rank, _OF_ONE)].append(rank)
    ordered = sorted((role, len(ranks), ranks) for (role, _), ranks in alike.items())
    lines = []
    texts = []
    for role, count, ranks in ordered:
        _, text = describe(ranks[0], _OF_ONE if count == 1 else _OF_SEVERAL)
        host = _common_host(ranks, hosts) if role < _Role.WAITER else ""
        lines += f"{numbered('rank', ranks)}{host} {text}".split("\n")
        texts.append(text)
    blamed = [rank for role, _, ranks in ordered if role < _Role.WAITER for rank in ranks]
    culprit = next(iter(blamed), None)
    if culprit is None and len(set(map(_what, waits.values()))) > 1:
        lines.append(
            "They wait for each other. All ranks must make the same calls in the same order, with equal sizes."
        )
    elif culprit is None and answered and all(map(_is_connecting, answered.values())):
        lines.append(_TRANSPORT)
    lines += _known_causes(answered.values())
    is_waiting = bool(waits) or any(sample.worker is not None for sample in answered.values())
    is_gone = len(answered) < len(samples)  # Slurm misses a node that restarts quickly.
    hopeless = (is_waiting or is_gone) and not any(sample.debugged for sample in answered.values())
    kind = "lost" if is_gone else "hang"
    return Diagnosis(lines, culprit, hopeless, kind, next(iter(texts), ""), sorted(blamed))


def _known_causes(samples: Collection[Sample]) -> list[str]:
    lines = []
    if not any(sample.builds_extension for sample in samples):
        for path in sorted({sample.lock_file for sample in samples} - {""}):
            lines.append(
                f"torch waits for the lock file {path}, and no rank of this job is building that extension. A build "
                "that was killed leaves the file behind. Unless another job is building it now, delete the file."
            )
    for file in sorted({sample.blocked_import for sample in samples} - {""}):
        lines.append(
            f"A pool or a thread was started while {file} is being imported. It needs that module to send or run its "
            "work, and so waits for the import, which waits for it. Move the work into a function, and call that "
            "after the import."
        )
    return lines


def _wait(sample: Sample) -> Collective | None:
    if sample.frozen or sample.worker is not None:
        return None
    return _JOINING if sample.joining else sample.collective


def _unanswered_part(rank: int, wait: Collective, samples: Mapping[int, Sample]) -> Collective:
    """Of a batch of sends and receives, return one whose peer has not made the opposite call."""
    for name, peer in wait.batch:
        ours = replace(wait, name=name, peer=peer)
        theirs = replace(wait, name=_OPPOSITES[name], peer=rank)
        if not {rank, peer} <= samples.keys():
            continue
        if samples[rank].transfers.get(ours.route, 0) > samples[peer].transfers.get(theirs.route, 0):
            return ours
    return wait


def _what(wait: Collective) -> tuple[object, ...]:
    return wait.name, wait.number, wait.group, wait.peer, wait.sizes


def _culprits(
    waits: Mapping[int, Collective], samples: Mapping[int, Sample], everyone: set[int]
) -> dict[int, int | None]:
    """Return each rank at the end of a chain of waits, with one of the ranks that wait for it."""
    alike: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for rank, wait in sorted(waits.items()):
        alike[(*_what(wait), rank if wait.peer is not None else None)].append(rank)
    cohorts = sorted(alike.values(), key=len, reverse=True)
    awaited = {cohort[0]: _awaited(cohort, waits, samples, everyone) for cohort in cohorts}
    is_certain = {first: waits[first].number is not None or waits[first].peer is not None for first in awaited}
    for firsts in ([first for first in awaited if is_certain[first]], list(awaited)):
        ends = {rank: first for first in reversed(firsts) for rank in awaited[first] if rank not in waits}
        if ends:
            return dict(ends)
    return _odd_ones_in_a_circle(cohorts, awaited, samples)


def _awaited(
    cohort: list[int], waits: Mapping[int, Collective], samples: Mapping[int, Sample], everyone: set[int]
) -> set[int]:
    """Return the ranks without which a cohort cannot continue. A cohort is all ranks that wait in the same call."""
    wait = waits[cohort[0]]
    if wait.peer is not None:
        theirs = waits.get(wait.peer)
        is_matched = theirs and (theirs.name, theirs.peer) == (_OPPOSITES.get(wait.name), cohort[0])
        return set() if is_matched else {wait.peer}
    absent = (set(wait.members) or everyone) - set(cohort)
    if wait.number is None:
        return absent
    # A rank that has gone past the collective, as the root of a broadcast may, holds no one up.
    has_entered = {rank for rank in absent & samples.keys() if samples[rank].entered.get(wait.group, 0) >= wait.number}
    disagrees = {
        rank for rank in absent & waits.keys() if (waits[rank].group, waits[rank].number) == (wait.group, wait.number)
    }
    return (absent - has_entered) | disagrees


def _odd_ones_in_a_circle(
    cohorts: list[list[int]], awaited: Mapping[int, set[int]], samples: Mapping[int, Sample]
) -> dict[int, int | None]:
    """Where all wait, blame those that ran out of data first, or else a clear minority. A tie blames no one."""
    while True:
        waited_for = set().union(*(awaited[cohort[0]] for cohort in cohorts))
        inner = [cohort for cohort in cohorts if awaited[cohort[0]] and waited_for.intersection(cohort)]
        if inner == cohorts:
            break
        cohorts = inner  # The others only wait for the circle.
    if len(cohorts) < 2:
        return {}

    def oddness(cohort: list[int]) -> tuple[int, int]:
        return min(samples[rank].epochs if rank in samples else 0 for rank in cohort), -len(cohort)

    usual, *others = sorted(cohorts, key=oddness)
    if oddness(usual) == oddness(others[0]):
        return {}
    return {rank: usual[0] for cohort in others for rank in cohort if rank in awaited[usual[0]]}


def _is_connecting(sample: Sample) -> bool:
    """While NCCL connects, a rank spins in a call of which the flight recorder has no entry yet."""
    if sample.joining or sample.collective is None:
        return sample.joining
    return sample.finished_collectives == 0 or (sample.collective.number is None and sample.is_computing)


def _name(wait: Collective) -> str:
    if wait.peer is not None:
        return f"{wait.name} {'to' if wait.name == 'send' else 'from'} rank {wait.peer}"
    number = "" if wait.number is None else f" #{wait.number}"
    return wait.name + number + (f" among {numbered('rank', wait.members)}" if wait.members else "")


def _describe(
    rank: int,
    sample: Sample | None,
    missed: Mapping[int, int | None],
    waits: Mapping[int, Collective],
    samples: Mapping[int, Sample],
    verbs: _Verbs,
) -> tuple[_Role, str]:
    """Return a rank's role, and the words that follow its name."""
    if sample is None:
        return _Role.UNREACHABLE, f"{verbs.does} not answer: the node or its monitoring process may be down"
    at = f" at {sample.where}" if sample.where else ""
    if sample.frozen:
        return _Role.UNREACHABLE, f"{verbs.is_} suspended by a signal (SIGSTOP)"
    if sample.debugged:
        return _Role.UNREACHABLE, f"{verbs.is_} in a debugger{at}"
    if rank in waits and rank not in missed:
        return _Role.WAITER, f"{verbs.waits} in {_name(waits[rank])}{_sizes_if_they_differ(waits[rank], waits)}{at}"
    role = _Role.CULPRIT if rank in missed else _Role.BYSTANDER
    waiter = missed.get(rank)
    start = verbs.is_
    if waiter is not None:
        start = f"{_omission(sample, waiter, waits, samples, verbs)}. {verbs.it_is}"
    if sample.services:
        return role, f"{start} waiting for service {' and '.join(sample.services)}{at}"
    if sample.worker is not None:
        which = f", which is at\n  {sample.worker_where}" if sample.worker_where else at
        return role, f"{start} waiting for loader worker {sample.worker}{which}"
    if rank in waits:
        return role, f"{start} in {_name(waits[rank])}{_sizes_if_they_differ(waits[rank], waits)}{at}"
    if sample.service_calls:
        return role, f"{start} still calling service {' and '.join(sample.service_calls)}{at}"
    return role, f"{start}{' computing' if sample.is_computing else ''} at\n  {sample.where or 'an unknown line'}"


def _omission(
    sample: Sample, waiter: int, waits: Mapping[int, Collective], samples: Mapping[int, Sample], verbs: _Verbs
) -> str:
    wait = waits[waiter]
    if wait == _JOINING and not sample.joined:
        return "never reached init_process_group"
    if waiter in samples and sample.worker is None and sample.epochs > samples[waiter].epochs:
        return f"ran out of batches after {sample.batches}, before the others"
    if wait.peer is not None:
        return f"{verbs.has} not {'received from' if wait.name == 'send' else 'sent to'} rank {waiter}"
    if wait.name.startswith("store."):
        return f"{verbs.has} not set what rank {waiter} waits for in {wait.name}"
    return f"{verbs.has} not entered {_name(wait)}{_sizes_if_they_differ(wait, waits)}"


def _sizes_if_they_differ(wait: Collective, waits: Mapping[int, Collective]) -> str:
    sizes = Counter(other.sizes for other in waits.values() if _what(other)[:3] == _what(wait)[:3])
    return f" of {wait.sizes}" if len(sizes) > 1 else ""


def _common_host(ranks: list[int], hosts: Mapping[int, str]) -> str:
    places = {hosts.get(rank) for rank in ranks}
    return f" ({places.pop()})" if len(places) == 1 and None not in places else ""
