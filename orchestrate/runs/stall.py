"""From what each rank is doing to a short report on who holds the others up. These functions are pure."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from orchestrate.runs.records import Collective, Sample
from orchestrate.util.words import numbered


@dataclass(frozen=True)
class Diagnosis:
    lines: list[str]  # The odd one out comes first.
    culprit: int | None
    hopeless: bool  # Some rank is gone, or waits for a peer or a worker, and nobody is debugging.
    kind: str = "hang"  # The failure gets this kind, if the job is ended.


def diagnose(
    samples: Mapping[int, Sample | None],
    hosts: Mapping[int, str],
    finished: Collection[int] = (),
    timed_out: Collection[int] = (),
) -> Diagnosis:
    """`samples` has every live rank, with None for one that did not answer."""
    answered = {rank: sample for rank, sample in samples.items() if sample}
    waits = {rank: wait for rank, sample in answered.items() if (wait := _wait(sample))}
    awaited = _awaited(waits, answered)
    majority = [rank for rank, wait in waits.items() if _same(wait, awaited)]
    passes = min((answered[rank].passes for rank in majority), default=None)

    groups: dict[tuple[int, str], list[int]] = defaultdict(list)
    for rank, sample in sorted(samples.items()):
        groups[_describe(sample, rank in majority, awaited, passes)].append(rank)
    if finished and (waits or timed_out):
        groups[2, "\0has already finished"] = sorted(finished)
    if timed_out:
        groups[5, "timed out waiting"] = sorted(timed_out)

    ordered = sorted(groups.items(), key=lambda group: (group[0][0], len(group[1]), group[1]))
    lines = [line for (order, text), ranks in ordered for line in _phrase(text, ranks, hosts, odd=order < 4)]
    culprit = ordered[0][1][0] if ordered and ordered[0][0][0] < 4 else None
    if culprit is None and answered and all(_in_first_collective(sample) for sample in answered.values()):
        lines.append("Every rank is in its first collective, so the transport is at fault: run `doctor`.")
    waiting = bool(waits or timed_out) or any(sample.worker is not None for sample in answered.values())
    gone = len(answered) < len(samples)  # Slurm misses a node that restarts quickly.
    hopeless = (waiting or gone) and not any(sample.debugged for sample in answered.values())
    return Diagnosis(lines, culprit, hopeless, "lost" if gone else "hang")


def _wait(sample: Sample) -> Collective | None:
    if sample.frozen or sample.worker is not None:
        return None
    return Collective("init_process_group") if sample.joining else sample.collective


def _same(one: Collective, other: Collective | None) -> bool:
    return other is not None and (one.name, one.number) == (other.name, other.number)


def _awaited(waits: Mapping[int, Collective], samples: Mapping[int, Sample]) -> Collective | None:
    """Return the collective that most ranks are in. In a tie, that of those still in their pass over the data."""
    votes = Counter((wait.name, wait.number) for wait in waits.values())
    ranks = sorted(waits, key=lambda r: (samples[r].passes, -votes[waits[r].name, waits[r].number], r))
    return waits[ranks[0]] if ranks else None


def _in_first_collective(sample: Sample) -> bool:
    return sample.joining or (sample.collective is not None and sample.finished_collectives == 0)


def _name(collective: Collective) -> str:
    return collective.name if collective.number is None else f"{collective.name} #{collective.number}"


def _describe(
    sample: Sample | None, with_majority: bool, awaited: Collective | None, passes: int | None
) -> tuple[int, str]:
    """Return how early in the report a rank belongs, and its words. A NUL marks each verb that must agree in number."""
    if sample is None:
        return 0, "\0does not answer: the node or the guard may be down"
    at = f" at {sample.where}" if sample.where else ""
    if sample.frozen:
        return 0, "\0is suspended by a signal (SIGSTOP)"
    if sample.debugged:
        return 0, f"\0is in a debugger{at}"
    if with_majority and awaited:
        return 4, f"\0waits in {_name(awaited)}{at}"
    late = f"\0has not entered {_name(awaited)}. \0It is" if awaited else "\0is"
    if sample.worker is not None:
        which = f", which is at\n  {sample.worker_where}" if sample.worker_where else at
        return 1, f"{late} waiting for loader worker {sample.worker}{which}"
    if awaited and passes is not None and sample.passes > passes:
        late = f"ran out of batches after {sample.batches}, before the others. \0It is"
    if wait := _wait(sample):
        return 3, f"{late} in {_name(wait)}{at}"
    if awaited and awaited.name == "init_process_group" and not sample.joined:
        late = "never reached init_process_group. \0It is"
    return 1, f"{late} at\n  {sample.where or 'an unknown line'}"


def _phrase(text: str, ranks: list[int], hosts: Mapping[int, str], odd: bool) -> list[str]:
    verbs = {"is": "are", "has": "have", "does": "do", "waits": "wait", "It is": "They are"}
    for one, many in verbs.items():
        text = text.replace(f"\0{one}", one if len(ranks) == 1 else many)
    places = {hosts.get(rank) for rank in ranks}
    host = f" ({places.pop()})" if odd and len(places) == 1 and None not in places else ""
    return f"{numbered('rank', ranks)}{host} {text}".split("\n")
