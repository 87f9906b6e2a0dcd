"""Runs in the guard: gives its rank an environment, logs and a probe's socket, and forks it."""

import contextlib
import json
import os
import socket
from dataclasses import dataclass

from orchestrate.job.guard import rank_environment
from orchestrate.job.guard.project.server import ProjectWatch
from orchestrate.job.guard.rank_logs import RankLogs
from orchestrate.job.guard.rank_watch import RankWatch
from orchestrate.job.messages import Link
from orchestrate.job.rank import start, warm
from orchestrate.job.rank.recorder import Recorder
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Attempt, Job
from orchestrate.util import environment, gpus, processes, system
from orchestrate.util.errors import Refused

_NO_GPUS_NAMED = (
    "the job has asked for {} GPU(s) on each node, but the scheduler has not said which (Flags=no_gpu_env in Slurm's "
    "gres.conf does that), and the node shows another number. Export CUDA_VISIBLE_DEVICES in hydra.launcher.setup, or "
    "ask the administrator. To run on the CPU, set hydra.launcher.gpus_per_node=0."
)


@dataclass(frozen=True)
class RankSpec:
    """Which rank a guard is for."""

    run: RunFolder
    job: Job
    attempt: Attempt
    folder: AttemptFolder
    number: int
    is_scheduled: bool  # A scheduler has started the guard, and may signal every process of its task.


@dataclass(frozen=True)
class StartedRank:
    pid: int
    is_executable: bool
    own_gpus: list[str]
    others_gpus: list[str]  # The GPUs of other ranks that this one can see.
    private_folder: str
    logs: RankLogs
    watch: RankWatch
    project: ProjectWatch


def host() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def start_rank(spec: RankSpec, link: Link) -> StartedRank:
    """The guard must have no other thread yet."""
    environment.undo_opening(os.environ)
    _show_jobs_gpus(spec.job)
    private_folder = processes.private_folder()
    env = _environment(spec, private_folder)
    own_gpus = gpus.parse_visible(env[environment.OWN_GPUS])
    others_gpus = [id for id in gpus.named({**os.environ, **env}) or [] if id not in own_gpus]
    logs = RankLogs(spec.run, spec.job, spec.folder, spec.number, link, spec.is_scheduled)
    with link.using_files():
        is_executable = _is_executable(spec)
        project = ProjectWatch(spec.run, spec.job, spec.folder, spec.number)
    env |= project.variables
    ours, theirs = (end.detach() for end in socket.socketpair())
    dumps, dumps_in = os.pipe()
    os.set_blocking(dumps_in, False)
    descriptors = start.Descriptors(logs.out, logs.err, theirs, dumps_in)

    def become_rank() -> int:
        asked = spec.job.size.gpus_per_node
        if asked and not own_gpus and gpus.named(spec.job.env) is None:
            Recorder(spec.folder, spec.number, os.getppid()).note(error=RuntimeError(_NO_GPUS_NAMED.format(asked)))
            return 1
        return start.main(spec.run, spec.job, spec.folder, spec.number, env, descriptors, spec.is_scheduled)

    warm.limit_blas_before_fork({**os.environ, **env})
    pid = processes.fork(become_rank)
    os.close(theirs)
    watch = RankWatch(pid, ours, dumps)
    return StartedRank(pid, is_executable, own_gpus, others_gpus, private_folder, logs, watch, project)


def _is_executable(spec: RankSpec) -> bool:
    with contextlib.suppress(Refused, OSError):  # The rank will meet the same error, and report it.
        return spec.run.launch(spec.job.launch).program().runner == "exec"
    return False


def _show_jobs_gpus(job: Job) -> None:
    """Have the guard's own environment name the job's GPUs on this node, also where the scheduler has not."""
    ids = gpus.named(os.environ)
    if ids is None and job.size.gpus_per_node:
        shown = gpus.available()
        if len(shown) == job.size.gpus_per_node:  # A cgroup hides all other GPUs, or the job has the whole node.
            ids = [gpu.id for gpu in shown]
    if ids is None:
        ids = json.loads(os.environ.get(environment.NODE_GPUS, "{}")).get(host())
    if ids is not None:
        gpus.show_only(os.environ, ids)


def _environment(spec: RankSpec, private_folder: str) -> dict[str, str]:
    job = spec.job
    bound_cores = system.bound_cores() if spec.is_scheduled else None
    env = rank_environment.for_rank(os.environ, job, spec.attempt, spec.number, bound_cores)
    env["TORCHELASTIC_RESTART_COUNT"] = str(spec.folder.number - job.first_attempt)
    env[environment.JOB_ID] = spec.attempt.id
    env[environment.JOB_KEY] = spec.attempt.job_key
    env[environment.ATTEMPT] = str(spec.folder.number)
    if job.parent:
        env[environment.PARENT] = job.parent
    env[environment.JOB_DIR] = os.path.normpath(spec.run.path / spec.attempt.dir)
    env[environment.METRICS] = str(spec.run.metrics(job.number))
    env["SUBMITIT_FOLDER"] = str(spec.run.path / job.settings.submitit_folder)
    env[environment.SOCKETS] = private_folder
    if spec.is_scheduled:
        env |= rank_environment.triton_cache({**os.environ, **env}, private_folder)
    if not job.settings.rank_variables:
        return environment.without_ranks(env)
    return env
