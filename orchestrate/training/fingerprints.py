"""Fingerprints of training state, and the failure of a resume whose state is not the interrupted one.

A fingerprint maps the path of each value, as in `optimizer.state.0.exp_avg`, to a short text that stands for it.
"""

import contextlib
import marshal
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy
import torch
import xxhash

from orchestrate.training.shards import is_sharded as is_sharded
from orchestrate.util import caveats, environment, system

Fingerprint = dict[str, str]
_STRETCHES = 8
_STRETCH = 512
_NAMED_AT_MOST = 4
_LARGE = 1 << 20
_MOST_THREADS = 4
REGARDLESS = "`resume` with hydra.launcher.check_resume=false"


class ResumeDiffers(RuntimeError):
    """The message names the parts that differ, the checkpoint, and how to resume regardless."""


def require_same(differing: Iterable[str], checkpoint: os.PathLike[str] | None, regardless: str = REGARDLESS) -> None:
    names = list(dict.fromkeys(differing))
    if not names:
        return
    named = ", ".join(names[:_NAMED_AT_MOST])
    if len(names) > _NAMED_AT_MOST:
        named += f" and {len(names) - _NAMED_AT_MOST} more"
    problem = f"the resumed training is not the one that was saved. It differs in {named}"
    if not is_checked():
        caveats.warn(problem)
        return
    kept = f" The checkpoint is kept: {checkpoint}." if checkpoint else ""
    raise ResumeDiffers(f"{problem}.{kept} To resume regardless, use {regardless}.")


def is_checked() -> bool:
    return os.environ.get(environment.CHECK_RESUME) != "False"


def differences(then: Fingerprint, now: Fingerprint) -> list[str]:
    """Return what has changed or is missing. A newer library may have added values, so those do not count."""
    return [path for path in then if now.get(path) != then[path]]


def of(value: Any, path: str = "") -> Fingerprint:
    """Return the fingerprint of nested dicts and lists, such as a `state_dict()`."""
    return {each: token(leaf) for each, leaf in leaves(value, path)}


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """A long list of numbers is one leaf."""
    if isinstance(value, Mapping):
        items: Iterable[tuple[Any, Any]] = value.items()
    elif isinstance(value, list | tuple) and not _are_plain(value):
        items = enumerate(value)
    else:
        yield path, value
        return
    for key, item in items:
        yield from leaves(item, f"{path}.{key}".removeprefix("."))


def lasting(first: Fingerprint, read_again: Callable[[], Fingerprint]) -> Fingerprint:
    """Leave out what changes by itself, such as the time that has passed."""
    second = read_again()
    return {path: first[path] for path in first if second.get(path) == first[path]}


def token(value: Any) -> str:
    """A number is the same as an int, a float or a tensor, since loading may turn one into another."""
    if isinstance(value, torch.Tensor | numpy.ndarray | numpy.generic):
        if not is_readable(value):
            return "unreadable"
        if value.ndim:
            return of_tensor(value)
        value = local(value).item()
    if isinstance(value, list | tuple):
        return of_plain_values(value) or str(len(value))
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, str | bytes):
        return "text " + of_bytes(ascii(value).encode())
    if value is None or isinstance(value, int | float):
        return repr(value)
    return type(value).__name__


def of_bytes(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def of_plain_values(values: Any) -> str | None:
    """Return one token for a long collection of numbers and words, or None for any other."""
    if not _are_plain(values):
        return None
    try:
        # Later versions of the format depend on which objects are shared.
        return of_bytes(marshal.dumps(list(values.items() if isinstance(values, Mapping) else values), 2))
    except ValueError:
        return None


def _are_plain(values: Any) -> bool:
    if len(values) < 100:
        return False
    first = next(iter(values.values() if isinstance(values, Mapping) else values))
    return all(type(each) in (int, float, str) for each in (first if type(first) is tuple else [first]))


def is_readable(tensor: Any) -> bool:
    """Lazy layers have no values yet, and FSDP frees the memory beneath its views."""
    if not isinstance(tensor, torch.Tensor):
        return tensor.dtype.kind not in "OVT"
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested:
        return False
    tensor = local(tensor)
    if hasattr(tensor, "__tensor_flatten__") or tensor.is_quantized:  # The values are in tensors of other types.
        return False
    return tensor.layout is not torch.strided or tensor.numel() == 0 or tensor.untyped_storage().size() > 0


def local(tensor: Any) -> Any:
    """Return this rank's part of a tensor."""
    if is_sharded(tensor):
        return tensor.detach().to_local()
    return tensor


def of_tensor(tensor: Any) -> str:
    """Return a checksum of all values of a tensor or an array, behind their type and shape."""
    tensor = local(tensor)
    return f"{_layout(tensor)} {of_bytes(_bytes(_flat(tensor)))}"


@contextlib.contextmanager
def checksums_of(tensors: Sequence[Any]) -> Iterator[Iterator[str]]:
    """Give `of_tensor` of each. Threads begin on the large ones in main memory; a GPU's need this thread's stream."""
    with ThreadPoolExecutor(min(_MOST_THREADS, system.cores())) as pool:
        pending = {index: pool.submit(of_tensor, each) for index, each in enumerate(tensors) if _suits_a_thread(each)}
        yield (pending[index].result() if index in pending else of_tensor(each) for index, each in enumerate(tensors))


def _suits_a_thread(tensor: Any) -> bool:
    """Nothing may need a copy, for which torch would start threads of its own."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided
    return is_plain and tensor.is_contiguous() and tensor.nbytes >= _LARGE


def of_sample(tensor: Any) -> str:
    """Return the same for a few stretches of its values, at a cost that does not grow with its size."""
    tensor = local(tensor)
    values = _flat(tensor) if isinstance(tensor, torch.Tensor) else tensor.flat
    if len(values) <= _STRETCHES * _STRETCH:
        return of_tensor(tensor)
    step = (len(values) - _STRETCH) // (_STRETCHES - 1)
    if isinstance(tensor, torch.Tensor):
        sample = values.unfold(0, _STRETCH, step).reshape(-1)
    else:
        sample = numpy.concatenate([values[number * step : number * step + _STRETCH] for number in range(_STRETCHES)])
    return f"{_layout(tensor)} {of_bytes(_bytes(sample))}"


def _layout(tensor: Any) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}".replace(" ", "")


def _flat(tensor: Any) -> Any:
    if not isinstance(tensor, torch.Tensor):
        return tensor.reshape(-1)
    if tensor.layout is not torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    return tensor.detach().as_subclass(torch.Tensor).reshape(-1)


def _bytes(values: Any) -> Any:
    if not isinstance(values, torch.Tensor):
        return numpy.ascontiguousarray(values).view(numpy.uint8).data
    if len(values) == 0:
        return b""
    if values.stride(0) != 1:
        values = values.clone(memory_format=torch.contiguous_format)
    # `numpy()` would forbid the tensor's owner to resize it, which FSDP and quantization observers do.
    return numpy.from_dlpack(values.resolve_conj().cpu().view(torch.uint8)).data
