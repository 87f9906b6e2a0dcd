"""What a walk knows of other libraries' classes, by name. It imports none of them."""

import sys
from typing import Any

from orchestrate.training import fingerprints

_SERVICES = {"logging", "hydra", "wandb", "mlflow", "tqdm", "rich", "fsspec", "orchestrate", "threading"}
_WRAPPERS = ("torch.distributed.", "torch.nn.parallel.", "torch._dynamo.", "deepspeed.")
OF_A_MODULE = frozenset({"_parameters", "_buffers", "_modules", "training"})
_STATE_BY_MODULE = {  # Of these classes, the other attributes are bookkeeping.
    _WRAPPERS: OF_A_MODULE | {"param_groups", "state", "optim"},
    ("omegaconf.",): frozenset({"_content", "_val"}),
    ("datasets.arrow_dataset",): frozenset({"_data", "_indices", "_format_kwargs"}),
    ("datasets.iterable_dataset",): frozenset({"_epoch"}),
}
_SAMPLED_ROWS = 8


def is_service(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in _SERVICES


def state_attributes(kind: type) -> frozenset[str] | None:
    """Return the only attributes that count, or None if all do."""
    return next((names for modules, names in _STATE_BY_MODULE.items() if kind.__module__.startswith(modules)), None)


def token_of_table(value: Any) -> str | None:
    """Return a checksum of some rows of pandas' or Arrow's, or None for any other value."""
    pandas = sys.modules.get("pandas")
    arrow = sys.modules.get("datasets.table")
    if pandas and issubclass(type(value), pandas.DataFrame | pandas.Series):
        rows = value.iloc[_positions(len(value))].to_numpy().tolist()
    elif arrow and issubclass(type(value), arrow.Table):
        rows = [value.fast_slice(position, 1).to_pylist() for position in _positions(len(value))]
    else:
        return None
    return f"table[{len(value)}] {fingerprints.of_bytes(ascii(fingerprints.of(rows)).encode())}"


def _positions(length: int) -> list[int]:
    return sorted({(length - 1) * number // (_SAMPLED_ROWS - 1) for number in range(_SAMPLED_ROWS) if length})
