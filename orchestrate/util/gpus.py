"""Which GPUs this machine offers, and who uses them. Asks NVML, and never touches CUDA.

Without persistence mode, NVML takes seconds to start. So it stays open once it has, until its thread forks.
"""

import contextlib
import functools
import importlib.util
import itertools
import os
import re
import threading
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from orchestrate.util.errors import Refused

CUDA = "CUDA_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"
_HIP = "HIP_VISIBLE_DEVICES"
VARIABLES = (CUDA, ROCR, _HIP, "GPU_DEVICE_ORDINAL")
_opened = threading.local()  # NVML counts its starts, so one thread's shutdown does not disturb another.


@dataclass(frozen=True)
class Gpu:
    id: str  # CUDA_VISIBLE_DEVICES takes it in this form.
    uuid: str | None = None
    name: str = ""
    exclusive: bool = False  # Its compute mode admits one process.
    pids: tuple[int, ...] = ()  # The processes that compute on it. In a container, their ids may be the host's.


def parse_visible(value: str) -> list[str]:
    """Return the ids in a value of CUDA_VISIBLE_DEVICES. As for CUDA, an invalid one (-1) ends the list."""
    ids = (part.strip() for part in value.split(","))
    return list(itertools.takewhile(lambda id: id.isdecimal() or id.startswith(("GPU-", "MIG-")), ids))


def is_amd(env: Mapping[str, str]) -> bool:
    """Slurm may set the variables of both makers, so torch's build decides where it can."""
    if platform := torch_platform():
        return platform == "hip"
    return ROCR in env and CUDA not in env


def variable(env: Mapping[str, str]) -> str:
    """Return the variable through which we assign GPUs."""
    return ROCR if is_amd(env) else CUDA


def named(env: Mapping[str, str]) -> list[str] | None:
    """Return the GPUs that an environment allows, in its order, or None if it does not say."""
    if not is_amd(env):
        return parse_visible(env[CUDA]) if CUDA in env else None
    outer = env.get(ROCR)
    inner = env.get(_HIP, env.get(CUDA))
    if outer is None or inner in (None, outer):  # Slurm gives each of them the same list.
        either = inner if outer is None else outer
        return None if either is None else parse_visible(either)
    ids = parse_visible(outer)  # HIP's indices count within ROCr's list.
    return [ids[int(index)] for index in parse_visible(str(inner)) if index.isdecimal() and int(index) < len(ids)]


def show_only(env: MutableMapping[str, str], ids: list[str]) -> None:
    if not is_amd(env):
        if CUDA not in env and ids:  # We have numbered them as NVML does, and CUDA must agree.
            env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        env[CUDA] = ",".join(ids)
        return
    for name in VARIABLES:
        env.pop(name, None)
    env[ROCR] = ",".join(ids)
    if not ids:  # torch counts one device in an empty list of ROCr's.
        env[_HIP] = ""


def named_by_user() -> bool:
    return named(os.environ) is not None


def available() -> list[Gpu]:
    """Return the GPUs that the environment names, or else all that the driver has."""
    ids = named(os.environ)
    if ids is None:
        return _all_amd() if is_amd(os.environ) else _all_nvidia()
    if len(set(ids)) < len(ids):
        raise Refused(f"{variable(os.environ)}={','.join(ids)} names a GPU twice. Name each once.")
    return describe(ids)


def _all_nvidia() -> list[Gpu]:
    """Name them by index, which vLLM and DeepSpeed need. Beside a MIG slice, CUDA's indices are not NVML's."""
    devices = _inventory()
    found = [gpu for device in devices for gpu in device]
    if any(len(device) != 1 or device[0].id.startswith("MIG-") for device in devices):
        return found
    return [replace(gpu, id=str(index)) for index, gpu in enumerate(found)]


def _all_amd() -> list[Gpu]:
    """The driver lists CPUs too, and GPUs that a container may not open."""
    count = 0
    for node in Path("/sys/class/kfd/kfd/topology/nodes").glob("*/properties"):
        with contextlib.suppress(OSError):
            count += bool(re.search(r"(?m)^simd_count [1-9]", node.read_text()))
    return [Gpu(str(index)) for index in range(count)]


def describe(ids: list[str]) -> list[Gpu]:
    known = _inventory() if ids and not is_amd(os.environ) else []
    described = []
    for id in ids:
        if id.isdecimal():
            matches = known[int(id)] if int(id) < len(known) else []
        else:
            matches = [gpu for device in known for gpu in device if gpu.id.startswith(id)]
        found = matches[0] if matches else Gpu(id)
        described.append(Gpu(id, found.uuid, found.name, found.exclusive, found.pids))
    return described


class Load(NamedTuple):
    used_bytes: int
    total_bytes: int
    percent: float


def load(gpu: Gpu) -> Load | None:
    """Return how full and how busy a GPU is, if NVML says."""
    nvml = _nvml() if gpu.uuid else None
    if nvml:
        with contextlib.suppress(nvml.NVMLError):  # A MIG slice cannot tell.
            device = nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
            memory = nvml.nvmlDeviceGetMemoryInfo(device)
            return Load(memory.used, memory.total, nvml.nvmlDeviceGetUtilizationRates(device).gpu)
    return None


def _nvml() -> Any:
    """Return the library, started, or None if there is no driver."""
    import pynvml

    if not hasattr(_opened, "nvml"):
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            _opened.nvml = pynvml
            _close_before_each_fork()
    return getattr(_opened, "nvml", None)


def _close_nvml() -> None:
    """A rank must not inherit the driver's state, as torch and NCCL start NVML for themselves."""
    if nvml := vars(_opened).pop("nvml", None):
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlShutdown()


@functools.cache
def _close_before_each_fork() -> None:
    """Python keeps such a hook, and all that its module has imported, past a program's last collection.

    That changes the order in which the program's objects are finalized, so a rank must not get it by importing us.
    """
    os.register_at_fork(before=_close_nvml)


def _inventory() -> list[list[Gpu]]:
    """Return a list for each physical device, with itself or its MIG instances."""
    if nvml := _nvml():
        with contextlib.suppress(nvml.NVMLError):  # The driver has failed since it was started.
            return [list(_instances(nvml, index)) for index in range(nvml.nvmlDeviceGetCount())]
    return []


def _instances(nvml: Any, index: int) -> Iterator[Gpu]:
    def ask(query: str, *args: object, default: Any = None) -> Any:
        # The query is not supported or not permitted, or the MIG slot is empty.
        with contextlib.suppress(nvml.NVMLError):
            return getattr(nvml, f"nvmlDeviceGet{query}")(*args)
        return default

    device = ask("HandleByIndex", index)
    if device is None:
        return
    handles = [device]
    if ask("MigMode", device, default=[0])[0]:
        slots = range(ask("MaxMigDeviceCount", device, default=0))
        handles = [ask("MigDeviceHandleByIndex", device, slot) for slot in slots]
    exclusive = ask("ComputeMode", device, default=0) != 0
    for handle in handles:
        if handle is None:
            continue
        if uuid := ask("UUID", handle):
            pids = tuple(process.pid for process in ask("ComputeRunningProcesses", handle, default=[]))
            yield Gpu(uuid, uuid, ask("Name", handle, default=""), exclusive, pids)


@functools.cache
def torch_platform() -> str | None:
    """Return cuda, hip, or None for a CPU-only build. It is read from torch's files, without importing torch."""
    spec = importlib.util.find_spec("torch")
    source = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    found = re.search(r"""(?m)^(cuda|hip)\b.*= ['"]""", source)
    return found[1] if found else None
