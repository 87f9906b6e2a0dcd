"""What the dataset of an `orchestrate.loader` keeps in itself, such as a generator or a counter, in a checkpoint."""

from typing import Any

from torch.utils.data import IterableDataset

from orchestrate.training import early_exits
from orchestrate.training.objects import libraries, nodes
from orchestrate.training.objects.tracker import Saved, Tracker
from orchestrate.training.objects.walk import Root, Rules, attributes_of


class DatasetState:
    def __init__(self, dataset: Any, **others: Any) -> None:
        """A dataset that can save its own state is left to do that, as one of the parts."""
        owners = {"dataset": dataset, **others}
        roots = {name: Root(each, nodes.DATA) for name, each in owners.items() if not _saves_itself(each)}
        self._caches: dict[int, list[str]] = {}
        rules = Rules() if isinstance(dataset, IterableDataset) else Rules(hidden=self._caches_of)
        self._tracker = Tracker(lambda: roots, rules, is_trusted=False)

    def _caches_of(self, owner: Any) -> list[str]:
        """The collections that a map-style dataset fills from nothing are caches and logs."""
        if id(owner) not in self._caches:
            collections = {name: each for name, each in attributes_of(owner).items() if type(each) in (list, dict, set)}
            self._caches[id(owner)] = [name for name, each in collections.items() if not each]
        return self._caches[id(owner)]

    @property
    def contents(self) -> str:
        return self._tracker.tensors_at_entry

    def save(self) -> dict[str, Any]:
        return self._tracker.save().copied().plain()

    def restore(self, state: dict[str, Any]) -> None:
        if differing := self._tracker.restore(Saved.from_plain(state)):
            early_exits.differs(f"{differing[0]} could not be restored")


def _saves_itself(owner: Any) -> bool:
    """A stream of `datasets` has such a method too, but people do not make it one of the parts."""
    return hasattr(type(owner), "load_state_dict") and not libraries.state_attributes(type(owner))
