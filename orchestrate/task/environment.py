"""A rank's environment variables and GPUs. Pure."""

import re
from collections.abc import Mapping

from orchestrate import gpus, system
from orchestrate.runs.records import Attempt, Job, Size

JOB_DIR = "ORCHESTRATE_JOB_DIR"
METRICS = "ORCHESTRATE_METRICS"
LOCAL_RANK = "ORCHESTRATE_LOCAL_RANK"
OWN_GPUS = "ORCHESTRATE_GPUS"
CORES = "ORCHESTRATE_CORES"
SOCKETS = "ORCHESTRATE_SOCKETS"
AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
VISIBLE = "CUDA_VISIBLE_DEVICES"

_OF_A_RANK = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_|GLOBAL_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)"
    r"|TORCHELASTIC_(RUN_ID|RESTART_COUNT|MAX_RESTARTS|USE_AGENT_STORE|ERROR_FILE|SIGNALS_TO_HANDLE)"
    r"|SUBMITIT_(EXECUTOR|FOLDER|DEBUG_JOB_ID|LOCAL_(JOB_ID|NTASKS|JOB_NUM_NODES|NODEID|GLOBALID|LOCALID|COMMAND))"
    r"|PMI_(RANK|SIZE|FD|JOBID|PORT|ID)|PMIX_(RANK|NAMESPACE|SERVER_URI\d*|SERVER_TMPDIR|HOSTNAME)"
    r"|(OMPI|MV2)_COMM_WORLD_(LOCAL_|NODE_)?(RANK|SIZE)"
    r"|SLURM_(PROCID|LOCALID|NODEID|NTASKS|NPROCS|NTASKS_PER_NODE|NNODES|NODELIST|JOB_(NAME|NODELIST|NUM_NODES))"
    rf"|{JOB_DIR}|{METRICS}|{LOCAL_RANK}|{OWN_GPUS}|{CORES}"
)
# Within an allocation, Slurm has set a hundred of these. Outside one, they are the user's own.
_OF_AN_ALLOCATION = re.compile(r"SLURM_(?!(CONF|CONF_SERVER|CLUSTERS|JWT)$)\w+|SLURMD_\w+|SRUN_\w+")
_READ_AT_IMPORT = re.compile(r"(TORCH|PYTORCH|ATEN|OMP|GOMP|KMP|MKL|OPENBLAS|NPY|NUMPY|MALLOC|LD_|PYTHON)\w*")
_SET_BY_IMPORTS = {"KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "TORCHINDUCTOR_CACHE_DIR"}


def without_stale(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` without the rank and Slurm variables of an enclosing job."""
    kept = {name: value for name, value in env.items() if not _OF_A_RANK.fullmatch(name)}
    if "SLURM_JOB_ID" in env or "SLURM_JOBID" in env:
        return {name: value for name, value in kept.items() if not _OF_AN_ALLOCATION.fullmatch(name)}
    return kept


def read_at_import(env: Mapping[str, str]) -> dict[str, str]:
    """The variables in which a warm template must agree with its ranks."""
    return {k: v for k, v in env.items() if _READ_AT_IMPORT.fullmatch(k) and k not in _SET_BY_IMPORTS}


def own_gpus(node_gpus: list[str], size: Size, local_rank: int) -> list[str]:
    if len(node_gpus) < size.tasks_per_node:  # Slurm has bound each task to its own
        return node_gpus
    share = len(node_gpus) // size.tasks_per_node
    return node_gpus[local_rank * share : (local_rank + 1) * share]


def for_rank(inherited: Mapping[str, str], job: Job, attempt: Attempt, rank: int) -> dict[str, str]:
    """The variables to set. `inherited` names the job's GPUs on this node."""
    size = job.size
    node, local_rank = divmod(rank, size.tasks_per_node)
    node_gpus = gpus.parse_visible(inherited.get(VISIBLE, ""))
    own = own_gpus(node_gpus, size, local_rank)
    alone = bool(own) and (job.settings["gpu_visibility"] == "own" or own == node_gpus)
    cores = size.cores_per_task or max(1, int(inherited.get("SLURM_CPUS_ON_NODE", 1)) // size.tasks_per_node)
    visible = own if alone else node_gpus
    env: dict[str, object] = {
        "RANK": rank,
        "WORLD_SIZE": size.ranks,
        "LOCAL_RANK": visible.index(own[0]) if own else local_rank,
        "LOCAL_WORLD_SIZE": size.tasks_per_node,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": size.nodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": size.ranks,
        "MASTER_ADDR": attempt.address,
        "MASTER_PORT": attempt.port,
        "TORCHELASTIC_RUN_ID": attempt.id,
        "TORCHELASTIC_MAX_RESTARTS": job.settings["max_restarts"],
        AGENT_STORE: size.ranks > 1,
        LOCAL_RANK: local_rank,
        OWN_GPUS: ",".join(own),
        CORES: cores,
    }
    if node_gpus:
        env[VISIBLE] = ",".join(visible)
    if job.backend == "local":
        submitit = {"JOB_ID": attempt.id, "NTASKS": size.ranks, "JOB_NUM_NODES": 1, "NODEID": 0}
        submitit |= {"GLOBALID": rank, "LOCALID": local_rank}
        env["SUBMITIT_EXECUTOR"] = "local"
        env |= {f"SUBMITIT_LOCAL_{name}": value for name, value in submitit.items()}
    defaults: dict[str, object] = {"PYTHONUNBUFFERED": 1, "OMP_NUM_THREADS": cores}
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in inherited:  # its older name
        defaults["TORCH_FR_BUFFER_SIZE"] = 2000  # stall reports read the flight recorder, which 2.8 has off for gloo
    if size.nodes == 1:
        defaults |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), system.LOOPBACK_INTERFACE)
    env |= {name: value for name, value in defaults.items() if name not in inherited}
    return {name: str(value) for name, value in env.items()} | job.env


def own_device_index(env: Mapping[str, str]) -> int | None:
    """Where this rank's first GPU stands among those it sees."""
    visible, own = gpus.parse_visible(env.get(VISIBLE, "")), gpus.parse_visible(env.get(OWN_GPUS, ""))
    return visible.index(own[0]) if own and own[0] in visible else None
