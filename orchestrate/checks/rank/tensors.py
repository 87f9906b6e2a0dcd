"""Reads a little of the program's tensors, and makes a GPU wait as seldom as it can."""

import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy
import torch

from orchestrate.checks.rank import torch_internals

Label = TypeVar("Label")
SAMPLE_SIZE = 256
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_MOST_PARTS = 1000
_MOST_WAITING = 1024


def may_be_read() -> bool:
    """Return False while a tracer, a counter of operations or a CUDA graph would take our reads for the program's."""
    if torch_internals.is_in_dispatch_mode():
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def readable(tensor: Any) -> Any:
    """Return the plain tensor that has this rank's values, or None: it may be sparse, quantized, fake or empty."""
    if type(tensor) not in _PLAIN and torch_internals.is_dtensor(tensor):
        tensor = torch_internals.local_shard(tensor)
    if type(tensor) not in _PLAIN or not (tensor.is_cpu or tensor.is_cuda):
        return None
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or not tensor.numel():
        return None
    return tensor


def readable_floats(tensor: Any) -> Any:
    """FSDP and others free a parameter's memory between its uses, and leave its shape."""
    plain = readable(tensor)
    if plain is None or plain.dtype not in _FLOATS or not plain.untyped_storage().size():
        return None
    return plain


def gradient_of(parameter: Any) -> Any:
    """To ask a tensor that is no leaf for its gradient would print a warning."""
    return parameter.grad if parameter.is_leaf else None


def spread(tensor: Any, most: int = SAMPLE_SIZE) -> Any:
    """Return at most so many values, from all over a readable tensor. Only an oddly laid out one is copied."""
    values = tensor.detach()
    if values.dim() == 1 and values.numel() <= most:
        return values
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True)).contiguous()
    count = min(values.numel(), most)
    return values.as_strided((count,), ((values.numel() - 1) // max(1, count - 1),))


def samples(tensors: Sequence[Any]) -> numpy.ndarray:
    """Return a row of values for each tensor, filled up with zeros. One that cannot be read has only zeros.

    Each device and dtype costs one copy to the host, however many tensors there are.
    """
    alike = defaultdict(list)
    for place, tensor in enumerate(tensors):
        plain = readable_floats(tensor)
        if plain is not None:
            alike[plain.device, plain.dtype].append((place, spread(plain)))
    rows = numpy.zeros((len(tensors), SAMPLE_SIZE))
    for (device, _), parts in alike.items():
        views = [view for _, view in parts]
        with torch.autocast(device.type, enabled=False):
            values = torch.cat(views).cpu().double().numpy()
        start = 0
        for place, view in parts:
            count = view.numel()
            rows[place, :count] = values[start : start + count]
            start += count
    return rows


def checksum(*parts: bytes) -> str:
    return hashlib.blake2b(b"\0".join(parts), digest_size=8).hexdigest()


def checksum_of_batch(batch: Any, most_values: int) -> str | None:
    """Return None if the batch has no tensor, or has a part that may hold data which we cannot see."""
    if not may_be_read():
        return None
    parts = [batch]
    found = []
    for part in parts:
        if len(parts) > _MOST_PARTS:
            return None
        if isinstance(part, torch.Tensor):
            if type(part) not in _PLAIN or (part.numel() and readable(part) is None):
                return None
            found.append(_bytes_of(part, most_values))
        elif isinstance(part, numpy.ndarray) and not part.dtype.hasobject:
            found.append(part.flat[:: max(1, part.size // most_values)].tobytes())
        elif isinstance(part, str):
            found.append(part.encode(errors="replace"))
        elif isinstance(part, list | tuple):
            parts += part
        elif isinstance(part, Mapping):
            parts += part.values()
        elif dataclasses.is_dataclass(part) and hasattr(part, "__dict__"):
            parts += vars(part).values()
        elif not (part is None or isinstance(part, int | float)):
            return None
    return checksum(*found) if found else None


def _bytes_of(tensor: Any, most_values: int) -> bytes:
    if not tensor.numel():
        return b""
    values = spread(tensor, most_values).resolve_conj().resolve_neg()
    copy = values.clone(memory_format=torch.contiguous_format).cpu()
    return bytes(copy.as_strided((copy.numel(),), (1,)).view(torch.uint8).numpy().data)


class Readings(Generic[Label]):
    """Single numbers that are noted often and read seldom. Those of a GPU wait there, in a small buffer of ours."""

    def __init__(self, waits_on_cpu: bool = False) -> None:
        """`waits_on_cpu` lets a machine without a GPU test the buffer."""
        self._waits_on_cpu = waits_on_cpu
        self._known: list[tuple[Label, float]] = []
        self._waiting: list[Label] = []
        self._buffer: Any = None

    def add(self, label: Label, number: Any) -> None:
        """`number` is a readable tensor with one element."""
        if number.is_cpu and not self._waits_on_cpu:
            if self._waiting:
                self._fetch()
            self._known.append((label, number.item()))
            return
        if self._buffer is None or self._buffer.device != number.device:
            self._fetch()
            self._buffer = torch.zeros(_MOST_WAITING, dtype=torch.float64, device=number.device)
        self._buffer[len(self._waiting)].copy_(number.detach().reshape(()))
        self._waiting.append(label)
        if len(self._waiting) == _MOST_WAITING:
            self._fetch()

    def take(self, may_wait: bool) -> list[tuple[Label, float]]:
        """Return, in their order, the numbers that are new. Without `may_wait`, those on a GPU stay there."""
        if may_wait:
            self._fetch()
        known = self._known
        self._known = []
        return known

    def _fetch(self) -> None:
        if self._waiting:
            self._known += zip(self._waiting, self._buffer[: len(self._waiting)].tolist(), strict=True)
            self._waiting = []
