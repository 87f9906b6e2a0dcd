"""Checks of the machine that this process runs on."""

import os
import platform
import resource
import shutil
from importlib.metadata import version

import psutil

from orchestrate.cli.doctor.findings import OK, PROBLEM, WARNING, Finding
from orchestrate.util import environment, gpus, procfs, system
from orchestrate.util.gpus import Gpu

DEADLINE = "ORCHESTRATE_DOCTOR_DEADLINE"  # The test launch must have measured all by this time.
ON_OTHER_HOSTS = "ORCHESTRATE_DOCTOR_ON_OTHER_HOSTS"  # Not empty if the test launch leaves the command's machine.
_LEAST_SHARED_MEMORY = 256 << 20
_LEAST_OPEN_FILES = 4096


def versions() -> Finding:
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "hydra-core", "submitit"))
    return Finding(OK, f"Python {platform.python_version()}, {packages}")


def stale_variables() -> Finding:
    stale = sorted(os.environ.keys() - environment.without_stale(os.environ).keys())
    if not stale:
        return Finding(OK, "no variables of another job in this shell")
    names = ", ".join(stale[:6]) + (", ..." if len(stale) > 6 else "")
    return Finding(WARNING, f"this shell has another job's variables ({names}); ranks do not get them")


def of_gpu(gpu: Gpu) -> Finding:
    title = f"GPU {gpu.id}" + (f" ({gpu.name})" if gpu.name else "")
    if gpus.is_amd(os.environ) and gpus.torch_platform():
        return Finding(OK, f"{title}: AMD; who else uses it is not known")
    if gpu.uuid is None:
        return Finding(WARNING, f"{title} is unknown to NVML: check CUDA_VISIBLE_DEVICES and the driver")
    if not gpus.torch_platform():
        return Finding(PROBLEM, f"{title} cannot be used by this CPU-only torch: install a CUDA build")
    mode = "admits one process" if gpu.exclusive else "default compute mode"
    users = ", ".join(map(_user_of, gpu.pids))
    return Finding(WARNING if users else OK, f"{title}: {mode}, {f'used by {users}' if users else 'idle'}")


def _user_of(pid: int) -> str:
    try:
        process = psutil.Process(pid)
        return f"{process.name()} (process {pid} of {process.username()})"
    except psutil.Error:
        return f"process {pid}, outside this container"


def limits() -> list[Finding]:
    free = shutil.disk_usage(system.SHARED_MEMORY).free
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    memory = f"{system.SHARED_MEMORY} has {free >> 20:,} MB free"
    opened = f"a process may open {files:,} files"
    of_memory = Finding(OK, memory)
    if free < _LEAST_SHARED_MEMORY:
        of_memory = Finding(PROBLEM, f"{memory}, too little for loader workers and NCCL: docker run --shm-size=8g")
    of_files = Finding(OK, opened)
    if files < _LEAST_OPEN_FILES:
        of_files = Finding(WARNING, f"{opened}, which loader workers can exhaust: ulimit -n 65536")
    return [of_memory, of_files, of_sandbox()]


def of_sandbox() -> Finding:
    if procfs.can_see_deadlocks():
        return Finding(OK, "a forked loader worker that deadlocks can be seen and replaced")
    return Finding(WARNING, "this system hides a loader worker's deadlock: set hydra.launcher.start_method=forkserver")


def of_cores(cores: int, ranks: int, workers: int) -> Finding:
    text = f"{cores} core(s) for {ranks} rank(s) with {workers} loader worker(s) each"
    if cores >= ranks * (1 + workers):
        return Finding(OK, text)
    return Finding(WARNING, f"{text}: they will compete. Use fewer of either, or on Slurm more cpus_per_task")
