"""Names the ranks that share a model, so that the supervisor knows whose reports to compare."""

import collections
from typing import Any

import torch.distributed as dist

from orchestrate.checks.rank import tensors
from orchestrate.checks.reports import Group


class Groups:
    """To wrap a model is a collective call, so the ranks of a group count their models alike."""

    def __init__(self) -> None:
        self._models: collections.Counter[str] = collections.Counter()

    def for_next_model(self, process_group: Any) -> Group:
        ranks = dist.get_process_group_ranks(process_group)
        members = tensors.checksum(repr(ranks).encode())
        self._models[members] += 1
        return Group(f"{members}.{self._models[members]}", len(ranks))
