"""Turns the ranks' profiles into a table and one sentence. These functions are pure."""

import statistics
from collections.abc import Mapping

from orchestrate.runs.records import Profile

_MOST_ROWS = 8
_CLEAR_GAP = 0.3  # The others must wait this much more of their time than a rank, before it is blamed.
_MUCH = 0.3


def table(profiles: Mapping[int, Profile], hosts: Mapping[int, str]) -> list[list[str]]:
    """A large job shows a typical rank, and those that differ most from it."""
    ranks = sorted(profiles)
    if len(ranks) > _MOST_ROWS:
        data, waits = (statistics.median(getattr(p, kind) for p in profiles.values()) for kind in ("data", "ranks"))
        distances = {rank: abs(each.data - data) + abs(each.ranks - waits) for rank, each in profiles.items()}
        typical, *others = sorted(ranks, key=distances.__getitem__)
        ranks = sorted([typical, *(rank for rank in others[1 - _MOST_ROWS :] if distances[rank] > _CLEAR_GAP / 2)])
    rows = [["rank", "host", "data", "other ranks", "computing", "GPU", "busiest line"]]
    for rank in ranks:
        each = profiles[rank]
        shares = [f"{share:.0%}" for share in (each.data, each.ranks, each.computing)]
        rows.append([str(rank), hosts.get(rank, ""), *shares, each.gpu, each.busiest_line[:100]])
    return rows


def conclusion(profiles: Mapping[int, Profile], hosts: Mapping[int, str]) -> str:
    uses_nccl = any(each.uses_nccl for each in profiles.values())
    slowest = min(profiles, key=lambda rank: (profiles[rank].ranks, -profiles[rank].data))
    own = profiles[slowest]
    others = [each for rank, each in profiles.items() if rank != slowest]
    gap = statistics.mean(each.ranks for each in others) - own.ranks if others else 0
    if uses_nccl and others:  # The others' waits for a slow loader may be too short to be seen.
        gap = max(gap, own.data - statistics.mean(each.data for each in others))
    if gap > _CLEAR_GAP:
        blame = f"rank {slowest} ({hosts.get(slowest, '?')}) holds the others back"
        if own.data > own.computing:
            return f"{blame}: it waits for its loader {own.data:.0%} of the time; raise data.workers (num_workers)"
        return f"{blame}: it computes {own.computing:.0%} of the time, most of it at {own.busiest_line}"
    data, waits = (statistics.mean(getattr(p, kind) for p in profiles.values()) for kind in ("data", "ranks"))
    if data > _MUCH:
        return f"the ranks wait for their loaders {data:.0%} of the time; raise data.workers (num_workers)"
    if others and uses_nccl:
        return "no rank stands out, and none waits much for data. Under NCCL, only torch.profiler can time the traffic"
    if others and waits > 2 * _MUCH:
        return f"the job is balanced, but {waits:.0%} of its time goes to communication; try a larger batch"
    return "the job is balanced: no rank is slower than the rest, and none waits much for data"
