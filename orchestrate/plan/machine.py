"""What this machine has, found out without importing torch."""

import importlib.util
import runpy
from pathlib import Path

from orchestrate import gpus, system
from orchestrate.backends.local import leases
from orchestrate.plan.resources import Machine


def look() -> Machine:
    count = len(gpus.available())
    foreign = len(leases.acquire(count + 1, 1).foreign) if count else 0
    return Machine(system.cores(), count, count - foreign)


def has_free_gpus(count: int) -> bool:
    lease = leases.acquire(count, 1)
    lease.close()
    return len(lease.gpus) == count


def torch_is_cpu_only() -> bool:
    spec = importlib.util.find_spec("torch")
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py"))) if spec and spec.origin else {}
    return not (version.get("cuda") or version.get("hip"))
