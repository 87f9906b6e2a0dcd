"""Names the environment variables that we set, and those that must not reach a job."""

import json
import os
import re
from collections.abc import Mapping, MutableMapping

from orchestrate.util import gpus, system

_MOST_AUTO_WORKERS = 8


JOB_DIR = "ORCHESTRATE_JOB_DIR"
JOB_ID = "ORCHESTRATE_JOB_ID"
JOB_KEY = "ORCHESTRATE_JOB_KEY"
PARENT = "ORCHESTRATE_PARENT"
ATTEMPT = "ORCHESTRATE_ATTEMPT"
METRICS = "ORCHESTRATE_METRICS"
LOCAL_RANK = "ORCHESTRATE_LOCAL_RANK"
OWN_GPUS = "ORCHESTRATE_GPUS"
NODE_GPUS = "ORCHESTRATE_NODE_GPUS"  # The GPUs of each node, as JSON, where a task's own are not named.
CORES = "ORCHESTRATE_CORES"
CHECK_RESUME = "ORCHESTRATE_CHECK_RESUME"
SOCKETS = "ORCHESTRATE_SOCKETS"
AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
DEBUGGER = "ORCHESTRATE_DEBUGGER"  # How long a breakpoint waits for `attach`, and the path of the rank's `Pause`.
SUPERVISOR = "ORCHESTRATE_SUPERVISOR"
SERVICES = "ORCHESTRATE_SERVICES"  # The addresses of the job's services, as JSON.
SECRET = "ORCHESTRATE_SECRET"  # A password for services, which only the attempt's own processes know.
_OPENING = "ORCHESTRATE_OPENING"

_OF_A_RANK = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_|GLOBAL_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)"
    r"|TORCHELASTIC_(RUN_ID|RESTART_COUNT|MAX_RESTARTS|USE_AGENT_STORE|ERROR_FILE|SIGNALS_TO_HANDLE)"
    r"|SUBMITIT_(EXECUTOR|FOLDER|DEBUG_JOB_ID|LOCAL_(JOB_ID|NTASKS|JOB_NUM_NODES|NODEID|GLOBALID|LOCALID|COMMAND))"
    r"|PMI_(RANK|SIZE|FD|JOBID|PORT|ID)|PMIX_(RANK|NAMESPACE|SERVER_URI\d*|SERVER_TMPDIR|HOSTNAME)"
    r"|(OMPI|MV2)_COMM_WORLD_(LOCAL_|NODE_)?(RANK|SIZE)"
    r"|SLURM_(PROCID|LOCALID|NODEID|NTASKS|NPROCS|NTASKS_PER_NODE|NNODES|NODELIST|JOB_(NAME|NODELIST|NUM_NODES))"
    rf"|{JOB_DIR}|{JOB_KEY}|{PARENT}|{ATTEMPT}|{METRICS}|{LOCAL_RANK}|{OWN_GPUS}|{NODE_GPUS}|{CORES}|{CHECK_RESUME}"
    rf"|{DEBUGGER}"
    rf"|{SERVICES}|{SECRET}"
)
# `wandb.login()` sets this to the address of a service that ends with the process that called it.
WANDB_SERVICE = "WANDB_SERVICE"
# Within an allocation, Slurm has set a hundred of these. Outside one, they are the user's own.
_OF_AN_ALLOCATION = re.compile(r"SLURM_(?!(CONF|CONF_SERVER|CLUSTERS|JWT)$)\w+|SLURMD_\w+|SRUN_\w+")
# A guard or a scheduler sets these, beside those of a rank.
_GIVEN = re.compile(
    r"(ORCHESTRATE|SLURM|SLURMD|SRUN|SUBMITIT|PMI|PMIX)_\w+|(GLOO|NCCL)_SOCKET_IFNAME"
    r"|OMP_NUM_THREADS|PYTHONUNBUFFERED|PYTHONPATH|TORCH_FR_BUFFER_SIZE|TRITON_CACHE_DIR"
)
# The dynamic loader, the C library or Python reads these as a process starts.
_READ_AT_START = re.compile(r"(MALLOC|MIMALLOC|GLIBC|LD_|PYTHON|LC_)\w*|LANG|TZ")
# Compiled code reads these as it is loaded, where no one can watch it.
_READ_AT_IMPORT = re.compile(
    r"(?!TORCH(ELASTIC|INDUCTOR|DYNAMO|_NCCL|_HOME|_EXTENSIONS))"
    r"(TORCH|PYTORCH|ATEN|C10|CAFFE2|GLOG|OMP|GOMP|KMP|MKL|DNNL|ONEDNN|OPENBLAS|GOTO|BLIS|NPY|NUMPY"
    r"|MALLOC|MIMALLOC|ARROW|JE_ARROW|RAYON|TOKENIZERS)\w*"
)


def without_stale(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` without the rank and Slurm variables of an enclosing job, and those of the launcher alone."""
    kept = {name: value for name, value in env.items() if not _OF_A_RANK.fullmatch(name) and name != WANDB_SERVICE}
    if "SLURM_JOB_ID" in env or "SLURM_JOBID" in env:
        return {name: value for name, value in kept.items() if not _OF_AN_ALLOCATION.fullmatch(name)}
    return kept


def without_ranks(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` without torchrun's variables, as a program finds it under plain `python`."""
    return {k: v for k, v in env.items() if not _OF_A_RANK.fullmatch(k) or k.startswith(("ORCHESTRATE_", "SUBMITIT_"))}


def without_any_rank(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` without all by which a library would take a process for a rank: of torchrun, Slurm or MPI."""
    return {name: value for name, value in env.items() if not _OF_A_RANK.fullmatch(name)}


def differs_between_ranks(name: str) -> bool:
    return bool(_OF_A_RANK.fullmatch(name) or _GIVEN.fullmatch(name)) or name in gpus.VARIABLES


def is_read_at_start(name: str) -> bool:
    return bool(_READ_AT_START.fullmatch(name))


def is_read_at_import(name: str) -> bool:
    return bool(_READ_AT_IMPORT.fullmatch(name))


def note_opening(before: Mapping[str, str]) -> None:
    """Runs in the launcher, at the program's `@hydra.main` call. Its ranks will run those first lines again.

    The note travels in the environment, as the values may be secrets. The choice of GPUs and Slurm's settings are
    meant for the launcher, and are left out.
    """
    changed = {name for name, _ in before.items() ^ os.environ.items()}
    names = [name for name in changed if name not in gpus.VARIABLES and not name.startswith(("SLURM", "SBATCH"))]
    if names:
        os.environ[_OPENING] = json.dumps({name: [before.get(name), os.environ.get(name)] for name in sorted(names)})


def undo_opening(env: MutableMapping[str, str]) -> None:
    """Give each variable that the launcher's run of the program has changed the value with which that began."""
    for name, (before, after) in json.loads(env.pop(_OPENING, "{}")).items():
        if env.get(name) != after:  # A callback or the job's `setup` has set it since.
            continue
        env.pop(name, None)
        if before is not None:
            env[name] = before


def own_device_index(env: Mapping[str, str]) -> int | None:
    """Return where this rank's first GPU stands among those it sees."""
    visible = gpus.named(env) or []
    own = gpus.parse_visible(env.get(OWN_GPUS, ""))
    return visible.index(own[0]) if own and own[0] in visible else None


def auto_workers() -> int:
    """Return how many loader workers a rank gets by default."""
    cores = int(os.environ.get(CORES) or system.cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return max(1, min(_MOST_AUTO_WORKERS, cores - 1))
