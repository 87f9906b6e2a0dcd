"""What a job's last attempt has used, beside what it asked for. These functions are pure."""

from typing import Any

from orchestrate.runs import hints
from orchestrate.runs.records import Job, Verdict

_MEMORY_KEYS = ("mem_gb", "mem_per_cpu", "mem_per_gpu")


def of(job: Job, verdict: Verdict | None) -> dict[str, Any]:
    """Return the `usage` of `status --json`."""
    size = job.size
    used = verdict.used if verdict else None
    memory = {key: value for key in _MEMORY_KEYS if (value := getattr(job.settings, key))}
    asked = {"cores": size.cores_per_task and size.cores_per_task * size.ranks, "gpus": size.most_gpus * size.all_nodes}
    found: dict[str, Any] = {"asked": asked | memory, "cores": None, "peak_bytes": None, "gpus": [], "notes": []}
    if used:
        cores = round(used.cpu_seconds / max(used.seconds, 0.01), 2)
        found |= {"cores": cores, "peak_bytes": used.peak_bytes, "gpus": used.gpus}
    if verdict and verdict.memory_note:
        key = next(iter(memory), "mem_gb")
        found["notes"].append(f"{verdict.memory_note}. Use less, or on Slurm raise hydra.launcher.{key}")
    idle = [f"{gpu['id']} of {gpu['host']}" for gpu in found["gpus"] if gpu["is_idle"]]
    if idle:
        found["notes"].append(hints.idle_gpus(idle))
    if not used:
        found["notes"].append("its use is not on record: it has not ended, or a rank left no record")
    return found


def cells_of_job(usage: dict[str, Any]) -> list[str]:
    asked = usage["asked"]
    cores = "?" if usage["cores"] is None else f"{usage['cores']:.1f}"
    if asked["cores"]:
        cores += f" of {asked['cores']}"
    memory = _gigabytes(usage["peak_bytes"])
    if "mem_gb" in asked:
        memory += f" of {asked['mem_gb']} GiB"
    memory += "".join(f" of {key}={asked[key]}" for key in _MEMORY_KEYS[1:] if key in asked)
    return [cores, memory]


def cells_of_gpus(usage: dict[str, Any]) -> list[list[str]]:
    """Return the cells for each GPU. A job without any still has a line."""
    lines = []
    for gpu in usage["gpus"]:
        cells = ["?", "?"]
        if gpu["percent"] is not None:
            memory = f"{_gigabytes(gpu['peak_bytes'])} of {gpu['total_bytes'] / 2**30:.0f} GiB"
            cells = [f"{gpu['percent']:.0f}%", memory]
        lines.append([f"{gpu['host']} {gpu['id'][:12]}", *cells])
    return lines or [[f"? of {usage['asked']['gpus']}" if usage["asked"]["gpus"] else "", "", ""]]


def _gigabytes(count: int | None) -> str:
    return "?" if count is None else f"{count / 2**30:.2f} GiB"
