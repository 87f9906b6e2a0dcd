"""What the dataset of an `orchestrate.loader` keeps in itself, such as a generator or a counter, in a checkpoint."""

from typing import Any

from torch.utils.data import IterableDataset

from orchestrate.training import early_exits
from orchestrate.training.objects import nodes
from orchestrate.training.objects.tracker import Saved, Tracker
from orchestrate.training.objects.walk import Root, Rules, attributes_of


class DatasetState:
    def __init__(self, dataset: Any) -> None:
        """A dataset that can save its own state is left to do that, as one of the parts."""
        roots = {} if hasattr(type(dataset), "load_state_dict") else {"dataset": Root(dataset, nodes.DATA)}
        rules = Rules() if isinstance(dataset, IterableDataset) else Rules(hidden=_caches)
        self._tracker = Tracker(lambda: roots, rules, is_trusted=False)

    @property
    def contents(self) -> str:
        return self._tracker.tensors_at_entry

    def save(self) -> dict[str, Any]:
        return self._tracker.save().copied().plain()

    def restore(self, state: dict[str, Any]) -> None:
        if differing := self._tracker.restore(Saved.from_plain(state)):
            early_exits.differs(f"{differing[0]} could not be restored")


def _caches(owner: Any) -> list[str]:
    """The collections that a map-style dataset fills are caches and logs, while a stream may read from its own."""
    collections = [name for name, value in attributes_of(owner).items() if isinstance(value, list | dict | set)]
    return [name for name in collections if name not in ("indices", "datasets", "transforms")]
