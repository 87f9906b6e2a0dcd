"""Turns a job into submitit's Slurm parameters, and sbatch's complaints into refusals."""

import re
from typing import Any

from orchestrate.backends.slurm import scheduler
from orchestrate.runs.records import Job
from orchestrate.util.errors import Refused

_SUBMIT_LIMIT = re.compile(r"\w*(MaxSubmitJob|GrpSubmitJob)\w*")
_KEYS_BY_LIMIT = {
    "Wall|RunMin": "timeout_min",
    "GRES": "gpus_per_node",
    "Mem": "mem_gb",
    "Node": "nodes",
    "Cpu": "cpus_per_task",
}
_KEYS_BY_COMPLAINT = {
    "partition": "partition",
    "account": "account",
    "qos": "qos",
    "time limit": "timeout_min",
    "feature": "constraint",
    "memory": "mem_gb",
    "gres|generic resource": "gpus_per_node or .gres",
    "node count": "nodes",
    "node configuration|processors|cpu": "nodes, .tasks_per_node, .gpus_per_node, .cpus_per_task or .mem_gb",
}
_AS_THEY_ARE = ["partition", "qos", "comment", "constraint", "account", "cpus_per_task"]
_AS_THEY_ARE += ["mem_per_gpu", "mem_per_cpu", "stderr_to_stdout", "array_parallelism"]
# A failing line ends the job. A failure inside a file that a line sources is that file's own affair.
_STRICT = """trap '(( ${#BASH_SOURCE[@]} > 1 )) || { echo "a setup line failed: $BASH_COMMAND" >&2; exit 1; }' ERR"""
# Variables that would take the job's logs, its warning or its array away from us.
_NEVER_THE_SITES = ("OUTPUT", "ERROR", "OPEN_MODE", "SIGNAL", "ARRAY_INX", "WAIT")
_VARIABLES = {
    "time": ["TIMELIMIT"],
    "requeue": [],
    **dict.fromkeys(["mem", "mem_per_cpu", "mem_per_gpu"], ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU")),
    **dict.fromkeys(["gres", "gpus_per_node"], ("GRES", "GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK")),
}


def parameters(job: Job, exclude: str | None) -> dict[str, Any]:
    settings = job.settings
    size = job.size
    # Only the supervisor gets the warning, which Slurm sends early. It passes that on at the right time.
    extra: dict[str, Any] = {"signal": f"B:USR2@{scheduler.warning_s(job)}"}
    extra |= {"requeue": True, "cpus-per-gpu": settings.cpus_per_gpu}
    extra |= {key.replace("_", "-"): value for key, value in settings.additional_parameters.items()}
    if extra.get("no-requeue"):
        del extra["requeue"]
    found = {key: getattr(settings, key) for key in _AS_THEY_ARE} | {
        "job_name": settings.name,
        "exclude": exclude,
        "time": scheduler.minutes_of(job),
        "nodes": size.all_nodes,
        "ntasks_per_node": None if settings.tasks_per_node is None else size.tasks_per_node,
        # Per node, never per task: with cgroups that would keep NCCL from reaching the peers' GPUs.
        "gpus_per_node": None if "gpu" in (settings.gres or "") else size.most_gpus or None,
        "gres": _gres(job),
        "mem": None if settings.mem_gb is None else f"{settings.mem_gb}GB",
        "setup": setup_lines(settings.setup) or None,
        "use_srun": False,  # The supervisor calls srun.
        "additional_parameters": {k: v for k, v in extra.items() if v is not None and v is not False},
    }
    found = {key: value for key, value in found.items() if value is not None}
    for key, value in (found | extra).items():
        if re.search(r"[\x00-\x1f\\]", f"{key}{value if isinstance(value, str) else ''}"):
            name = "name" if key == "job_name" else key
            raise Refused(f"hydra.launcher: {name!r} holds a line break or a backslash, which sbatch cannot take.")
    if any(not re.fullmatch(r"[\w-]+", key) for key in extra):
        raise Refused("a key of hydra.launcher.additional_parameters must be an sbatch option, such as mail-type.")
    return found


def _gres(job: Job) -> str | None:
    """The user's count of GPUs is the ranks'. The services' come on top."""
    gres = job.settings.gres
    if not gres or job.size.most_gpus == job.size.gpus_per_node:
        return gres
    return re.sub(r"(^|,)\s*((?:gres[:/])?gpu(?::[^,]*?)??)(?::\d+)?\s*(?=,|$)", rf"\1\2:{job.size.most_gpus}", gres)


def setup_lines(setup: list[str] | None) -> list[str]:
    return [_STRICT, *setup, "trap - ERR"] if setup else []


def environment(job: Job) -> dict[str, str]:
    """Return sbatch's environment. Its `SBATCH_*` variables beat a script, so they may only fill what is not set."""
    chosen = parameters(job, job.settings.exclude)
    chosen |= chosen.pop("additional_parameters")
    if job.settings.timeout_min in (None, 60) and "timeout_min" not in job.typed:
        chosen = {
            key: value for key, value in chosen.items() if key != "time" or key in job.settings.additional_parameters
        }
    options = [option.replace("-", "_") for option in chosen]
    names = [*_NEVER_THE_SITES, *(name for option in options for name in _VARIABLES.get(option, [option.upper()]))]
    overruled = {f"SBATCH_{name}" for name in names}
    return {name: value for name, value in scheduler.clean_environment().items() if name not in overruled}


def submit_limit(complaint: str) -> str | None:
    """Return the name of the limit on submitted jobs, if that is why Slurm has refused."""
    found = _SUBMIT_LIMIT.search(complaint)
    return found[0] if found else None


def refusal(complaint: str) -> Refused:
    if scheduler.is_silence(complaint):
        return Refused(f"Slurm's controller does not answer ({' '.join(complaint.split())}). Try again later.")
    if limit := re.search(r"\b(QOS|Assoc)(Max|Min|Grp)\w+", complaint):
        key = next((key for words, key in _KEYS_BY_LIMIT.items() if re.search(words, limit[0])), "qos")
        fix = f"It breaks the limit {limit[0]}. Change hydra.launcher.{key}; `sacctmgr show qos` lists the limits."
    elif key := next((key for words, key in _KEYS_BY_COMPLAINT.items() if re.search(words, complaint, re.I)), ""):
        fix = f"Change hydra.launcher.{key}."
    else:
        fix = "--dry-run shows the batch script."
    return Refused("\n  ".join(["Slurm refuses the job:", *complaint.strip().splitlines()]) + f"\n{fix}")
