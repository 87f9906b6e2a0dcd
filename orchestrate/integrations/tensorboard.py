"""The scalars that a program writes through `torch.utils.tensorboard` become metrics."""

import sys
from typing import Any

from orchestrate.integrations import common
from orchestrate.training import metrics
from orchestrate.util import patching


def install() -> None:
    writer = sys.modules["torch.utils.tensorboard.writer"].SummaryWriter
    patching.wrap_all([(writer, "add_scalar", _add_scalar), (writer, "add_scalars", _add_scalars)])


def _add_scalar(
    original: Any, writer: Any, tag: str, scalar_value: Any, global_step: Any = None, *args: Any, **kwargs: Any
) -> None:
    original(writer, tag, scalar_value, global_step, *args, **kwargs)
    _record(global_step, {tag: scalar_value})


def _add_scalars(
    original: Any, writer: Any, main_tag: str, tag_scalar_dict: Any, global_step: Any = None, *args: Any, **kwargs: Any
) -> None:
    original(writer, main_tag, tag_scalar_dict, global_step, *args, **kwargs)
    _record(global_step, {f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()})


def _record(step: Any, values: dict[str, Any]) -> None:
    if not common.has_announced():  # A framework's own logger would have each value recorded twice.
        metrics.record(None if step is None else int(step), values)
