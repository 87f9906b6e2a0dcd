"""`same_batches`: takes checksums of the data in a model's first steps, for the supervisor to compare.

Under DDP the data is what the wrapper is called with, wherever that has come from. FSDP has no such wrapper, so there
it is what the loaders give. Each model's first steps are recorded once.
"""

import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from orchestrate.checks.rank import models, tensors, torch_internals
from orchestrate.checks.rank.check import Check, Training, current_line
from orchestrate.checks.rank.groups import Groups
from orchestrate.checks.rank.models import Models
from orchestrate.checks.reports import Batches, Group

_STEPS = 8
_LEAST_STEPS = 3
_MOST_BATCHES = 64
_MOST_VALUES = 1 << 16  # Of each tensor. A few would not do, as much of a batch may be padding or background.


@dataclass
class _Recording:
    group: Group
    line: str
    steps_before: int
    is_of_loaders: bool = False
    has_dropout: bool = False
    data: list[str | None] = field(default_factory=list)
    losses: tensors.Readings[None] = field(default_factory=tensors.Readings)


class SameBatches(Check):
    name = "same_batches"
    events = ("after_wrapping", "sample", "at_the_end")

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._groups = Groups()
        self._unrecorded: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()
        self._recording: _Recording | None = None

    def after_wrapping(self, ddp: Any) -> None:
        """A model of which DDP ignores a part may be split by hand, and then needs the same data on each rank."""
        group = self._groups.for_next_model(ddp.process_group)
        if group.size > 1 and not ddp.parameters_to_ignore:
            self._unrecorded[ddp] = group
            self._listen("before_ddp_forward")

    def before_ddp_forward(self, ddp: Any, inputs: Any) -> None:
        """All models of a step are recorded together. A GAN's ranks may share their noise, and not their images."""
        if not torch.is_grad_enabled():
            return
        group = self._unrecorded.pop(ddp, None)
        if group and self._recording is None:
            has_dropout = models.has_dropout(ddp.module)
            self._recording = _Recording(group, current_line(), self._training.steps, has_dropout=has_dropout)
            self._listen("before_backward", "after_step")
        if self._recording and not self._recording.is_of_loaders:
            self._record(self._recording, inputs)

    def sample(self, optimizer: Any, models: Models) -> None:
        self._ignore("sample")
        process_group = _fsdp_group(models)
        if process_group is not None and process_group.size() > 1 and self._recording is None:
            group = self._groups.for_next_model(process_group)
            self._recording = _Recording(group, current_line(), self._training.steps, is_of_loaders=True)
            self._listen("after_batch", "before_backward", "after_step")

    def after_batch(self, iterator: Any, batch: Any) -> None:
        if self._recording and batch is not None and torch.is_grad_enabled():
            self._record(self._recording, batch)

    def before_backward(self, loss: Any) -> None:
        if self._recording and loss is not None:
            self._recording.losses.add(None, loss)

    def after_step(self, optimizer: Any) -> None:
        recording = self._recording
        if recording is None or not tensors.may_be_read():
            return
        if self._steps_of(recording) >= _STEPS or len(recording.data) == _MOST_BATCHES:
            self._send(recording)

    def at_the_end(self, models: Models) -> None:
        if self._recording and self._steps_of(self._recording) >= _LEAST_STEPS:
            self._send(self._recording)

    def _steps_of(self, recording: _Recording) -> int:
        return self._training.steps - recording.steps_before

    def _record(self, recording: _Recording, batch: Any) -> None:
        if len(recording.data) < _MOST_BATCHES:
            recording.data.append(tensors.checksum_of_batch(batch, _MOST_VALUES))

    def _send(self, recording: _Recording) -> None:
        """An input that never changes, such as a grid of coordinates, is not the data."""
        self._recording = None
        self._ignore("after_batch", "before_backward", "after_step")
        if not self._unrecorded:
            self._ignore("before_ddp_forward")
        losses = [value for _, value in recording.losses.take(may_wait=True)]
        if None in recording.data or len(set(recording.data)) < 2 or not losses:
            return
        data = tensors.checksum(repr(recording.data).encode())
        of_losses = "" if recording.has_dropout else tensors.checksum(repr(losses).encode())
        self._training.outbox.send(Batches(recording.group, self._steps_of(recording), data, of_losses, recording.line))


def _fsdp_group(found: Models) -> Any:
    """Return the ranks among which `fully_shard` averages, or None. They are the first dimension of its mesh."""
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    if sharded is None:
        return None
    for model in found.modules:
        if isinstance(model, sharded):
            for _, module in models.parts_of(model):
                for _, parameter in torch_internals.own_parameters(module):
                    if torch_internals.is_dtensor(parameter):
                        return parameter.device_mesh.get_group(0)
    return None
