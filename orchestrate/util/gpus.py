"""Which GPUs this machine offers, and who uses them. Asks NVML, and never touches CUDA."""

import contextlib
import importlib.util
import itertools
import os
import runpy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrate.util.errors import Refused


@dataclass(frozen=True)
class Gpu:
    id: str  # CUDA_VISIBLE_DEVICES takes it in this form.
    uuid: str | None = None
    name: str = ""
    exclusive: bool = False  # Its compute mode admits one process.
    pids: tuple[int, ...] = ()  # These processes compute on it. In a container, their ids may be the host's.


def parse_visible(value: str) -> list[str]:
    """Return the ids in a value of CUDA_VISIBLE_DEVICES. As for CUDA, an invalid one (-1) ends the list."""
    ids = (part.strip() for part in value.split(","))
    return list(itertools.takewhile(lambda id: id.isdecimal() or id.startswith(("GPU-", "MIG-")), ids))


def named_by_user() -> bool:
    return "CUDA_VISIBLE_DEVICES" in os.environ


def available() -> list[Gpu]:
    """Return the GPUs of the inherited CUDA_VISIBLE_DEVICES in its order, or else all that NVML finds."""
    if not named_by_user():
        return [gpu for device in _inventory() for gpu in device]
    ids = parse_visible(os.environ["CUDA_VISIBLE_DEVICES"])
    if len(set(ids)) < len(ids):
        raise Refused(f"CUDA_VISIBLE_DEVICES={','.join(ids)} names a GPU twice. Name each once.")
    return describe(ids)


def describe(ids: list[str]) -> list[Gpu]:
    known = _inventory() if ids else []
    described = []
    for id in ids:
        if id.isdecimal():
            matches = known[int(id)] if int(id) < len(known) else []
        else:
            matches = [gpu for device in known for gpu in device if gpu.id.startswith(id)]
        found = matches[0] if matches else Gpu(id)
        described.append(Gpu(id, found.uuid, found.name, found.exclusive, found.pids))
    return described


def _inventory() -> list[list[Gpu]]:
    """Return a list for each physical device, with itself or its MIG instances."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # There is no driver.
        return []
    try:
        return [list(_instances(pynvml, index)) for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()


def _instances(nvml: Any, index: int) -> Iterator[Gpu]:
    def ask(query: str, *args: object, default: Any = None) -> Any:
        # The query is not supported or not permitted, or the MIG slot is empty.
        with contextlib.suppress(nvml.NVMLError):
            return getattr(nvml, f"nvmlDeviceGet{query}")(*args)
        return default

    if (device := ask("HandleByIndex", index)) is None:
        return
    handles = [device]
    if ask("MigMode", device, default=[0])[0]:
        slots = range(ask("MaxMigDeviceCount", device, default=0))
        handles = [ask("MigDeviceHandleByIndex", device, slot) for slot in slots]
    exclusive = ask("ComputeMode", device, default=0) != 0
    for handle in handles:
        if handle is not None and (uuid := ask("UUID", handle)):
            pids = tuple(process.pid for process in ask("ComputeRunningProcesses", handle, default=[]))
            yield Gpu(uuid, uuid, ask("Name", handle, default=""), exclusive, pids)


def torch_is_cpu_only() -> bool:
    """Read that from torch's files, without importing it."""
    spec = importlib.util.find_spec("torch")
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py"))) if spec and spec.origin else {}
    return not (version.get("cuda") or version.get("hip"))
