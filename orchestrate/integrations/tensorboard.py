"""The scalars that a program writes through `torch.utils.tensorboard` become metrics."""

import functools
import sys
from typing import Any

from orchestrate.integrations import common
from orchestrate.training import metrics


def install() -> None:
    writer = sys.modules["torch.utils.tensorboard.writer"].SummaryWriter
    add_one = writer.add_scalar
    add_several = writer.add_scalars

    @functools.wraps(add_one)
    def add_scalar(self: Any, tag: str, scalar_value: Any, global_step: Any = None, *args: Any, **kwargs: Any) -> None:
        add_one(self, tag, scalar_value, global_step, *args, **kwargs)
        _record(global_step, {tag: scalar_value})

    @functools.wraps(add_several)
    def add_scalars(
        self: Any, main_tag: str, tag_scalar_dict: Any, global_step: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        add_several(self, main_tag, tag_scalar_dict, global_step, *args, **kwargs)
        _record(global_step, {f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()})

    writer.add_scalar = add_scalar
    writer.add_scalars = add_scalars


def _record(step: Any, values: dict[str, Any]) -> None:
    if not common.has_announced():  # A framework's own logger would have each value recorded twice.
        metrics.record(None if step is None else int(step), values)
