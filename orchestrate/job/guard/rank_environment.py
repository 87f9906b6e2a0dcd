"""Works out a rank's environment variables and GPUs."""

import contextlib
import os
import stat
from collections.abc import Mapping, Sequence

from orchestrate.runs.records import Attempt, Job, Size
from orchestrate.util import gpus, system
from orchestrate.util.environment import AGENT_STORE, CHECK_RESUME, CORES, LOCAL_RANK, OWN_GPUS

# torch's C++ takes this for true, and its Python does not. So a group's rank 0 first tries to serve the store itself,
# as children with a port of their own must. On the job's port that fails, and torch turns to the store that is there.
# torchrun's "True" makes a client of every process, and such children wait for ever.
_AGENT_STORE_ON_ITS_PORT_ONLY = "1"
_TRITON_VARIABLE = "TRITON_CACHE_DIR"
_TRITON_PARENTS = ("/var/tmp", "/tmp")  # Many sites empty $TMPDIR after each job, and some /tmp too.


def own_gpus(node_gpus: list[str], size: Size, local_rank: int, has_binding: bool = False) -> list[str]:
    needed_for_all = size.gpus_per_node if has_binding else size.tasks_per_node
    if len(node_gpus) < needed_for_all:  # Slurm has bound each task to its own GPUs.
        return node_gpus
    share = len(node_gpus) // size.tasks_per_node
    return node_gpus[local_rank * share : (local_rank + 1) * share]


def cores_of_rank(inherited: Mapping[str, str], size: Size) -> int:
    return size.cores_per_task or max(1, int(inherited.get("SLURM_CPUS_ON_NODE", 1)) // size.tasks_per_node)


def for_rank(
    inherited: Mapping[str, str], job: Job, attempt: Attempt, rank: int, bound_cores: int | None = None
) -> dict[str, str]:
    """Return the variables to set. `inherited` names the job's GPUs on this node."""
    size = job.size
    node, local_rank = divmod(rank, size.tasks_per_node)
    node_gpus = gpus.named(inherited) or []
    own = own_gpus(node_gpus, size, local_rank, "SLURM_GPU_BIND" in inherited)
    has_slices = any(id.startswith("MIG-") for id in node_gpus)  # Of those, CUDA uses only the first that it sees.
    can_hide = gpus.named(job.env) is None  # A list in `env_set` replaces ours.
    alone = bool(own) and (own == node_gpus or (can_hide and (job.settings.gpu_visibility == "own" or has_slices)))
    cores = cores_of_rank(inherited, size)
    cores = min(cores, bound_cores or cores)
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
        "TORCHELASTIC_MAX_RESTARTS": job.settings.max_restarts,
        AGENT_STORE: _AGENT_STORE_ON_ITS_PORT_ONLY if size.ranks > 1 else False,
        LOCAL_RANK: local_rank,
        OWN_GPUS: ",".join(own),
        CORES: cores,
        CHECK_RESUME: job.settings.check_resume,
    }
    if node_gpus:
        env[gpus.variable(inherited)] = ",".join(visible)
    if size.service_nodes and "SLURM_STEP_NODELIST" in inherited:  # A program may count its ranks by these.
        env |= dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), inherited["SLURM_STEP_NODELIST"])
        env["SLURM_JOB_NUM_NODES"] = size.nodes
    defaults: dict[str, object] = {"PYTHONUNBUFFERED": 1, "OMP_NUM_THREADS": cores}
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in inherited:  # The older name of the variable below.
        defaults["TORCH_FR_BUFFER_SIZE"] = 2000  # Stall reports read the flight recorder, which 2.8 has off for gloo.
    if size.all_nodes == 1:
        defaults |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), system.LOOPBACK_INTERFACE)
    env |= {name: value for name, value in defaults.items() if name not in inherited}
    return {name: str(value) for name, value in env.items()} | job.env


def triton_cache(env: Mapping[str, str], for_this_job: str, parents: Sequence[str] = _TRITON_PARENTS) -> dict[str, str]:
    """Return the variable that gives Triton's cache a folder on this node, unless the user has chosen a place.

    By default the cache is in the home folder, and it breaks when several nodes write it over NFS. Later jobs find
    ours again, unless it has to be in `for_this_job`, the folder of last resort.
    """
    if _TRITON_VARIABLE in env or "TRITON_HOME" in env:
        return {}
    for parent in parents:
        folder = os.path.join(parent, f"orchestrate-triton-{os.getuid()}")
        if _make_private(folder):
            return {_TRITON_VARIABLE: folder}
    return {_TRITON_VARIABLE: os.path.join(for_this_job, "triton")}


def _make_private(folder: str) -> bool:
    """Triton loads compiled code from its cache, so no other user may have made the folder, or be able to write it."""
    with contextlib.suppress(OSError):
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        found = os.lstat(folder)
        is_ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()
        is_usable = os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & os.ST_NOEXEC
        return is_ours and is_usable and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return False
