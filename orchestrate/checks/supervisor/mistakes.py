"""Makes one finding of a mistake that several ranks have found by themselves. The function is pure."""

from collections.abc import Mapping

from orchestrate.checks.reports import Mistake
from orchestrate.runs.records import Finding
from orchestrate.util.words import numbered


def merged(by_rank: Mapping[int, Mistake], ranks_in_job: int) -> Finding:
    """A NaN spreads to all ranks with the next gradients, so those whose loss had it first are the ones to name."""
    onsets = {rank: mistake.onset for rank, mistake in by_rank.items() if mistake.onset is not None}
    if len(onsets) == ranks_in_job and len(set(onsets.values())) > 1:
        first = sorted(rank for rank, onset in onsets.items() if onset == min(onsets.values()))
        mistake = by_rank[first[0]]
        spread = f"it began on {numbered('rank', first)}, and has spread to {numbered('rank', onsets.keys() - first)}"
        return Finding(mistake.check, mistake.step, first, f"at step {mistake.step}, {spread}: {mistake.text}")
    ranks = sorted(by_rank)
    mistake = min((by_rank[rank] for rank in ranks), key=lambda each: each.step)
    message = f"at step {mistake.step}, on {numbered('rank', ranks)}, {mistake.text}"
    return Finding(mistake.check, mistake.step, ranks, message)
