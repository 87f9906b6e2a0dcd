"""What kind of loader a training has: torch's, Accelerate's wrapper around one, ours, or any iterable."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from orchestrate.training import epochs
from orchestrate.training.objects import nodes
from orchestrate.training.objects.walk import Root


def roots_of(name: str, loaders: list[Any]) -> dict[str, Root]:
    """Return the objects that the program has given to these loaders."""
    roots = {}
    for number, loader in enumerate(map(inner, loaders)):
        prefix = f"{name} {number}" if number else name
        if isinstance(loader, DataLoader | epochs.Loader):
            for part in ("dataset", "sampler", "batch_sampler", "generator", "collate_fn"):
                roots[f"{prefix} {part}"] = Root(getattr(loader, part, None), nodes.DATA)
        else:
            roots[f"{prefix} loader"] = Root(loader, nodes.DATA)
    return roots


def stateful(loaders: list[Any]) -> list[Any]:
    return [each for each in loaders if hasattr(type(each), "load_state_dict") and not _is_accelerates(each)]


def _is_accelerates(loader: Any) -> bool:
    return hasattr(loader, "base_dataloader")


def inner(loader: Any) -> Any:
    """Return the DataLoader that holds the workers."""
    return getattr(loader, "base_dataloader", loader)


def end_workers(loaders: list[Any]) -> None:
    for loader in map(inner, loaders):
        if getattr(loader, "persistent_workers", False):
            loader._iterator = None


def has_workers(loader: Any) -> bool:
    return bool(getattr(loader, "num_workers", 0))


def is_stream(loader: Any) -> bool:
    """Return whether only the batches themselves show where the loader stands."""
    return not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset)


def can_skip(loader: Any) -> bool:
    """Accelerate's dispatcher reads on one rank for all, so they must take each batch together."""
    return not is_stream(loader) and type(loader).__name__ != "DataLoaderDispatcher"
