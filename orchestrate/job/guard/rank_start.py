"""Runs in the guard: gives its rank an environment, logs and a probe's socket, and forks it."""

import contextlib
import json
import os
import socket
from dataclasses import dataclass, field

from orchestrate.job import step_counts
from orchestrate.job.guard import rank_environment
from orchestrate.job.guard.project.server import ProjectWatch
from orchestrate.job.guard.rank_logs import RankLogs
from orchestrate.job.guard.rank_watch import RankWatch
from orchestrate.job.messages import Link
from orchestrate.job.rank import start, warm
from orchestrate.job.rank.recorder import Recorder
from orchestrate.runs import addresses, pauses
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Attempt, Job, Size
from orchestrate.util import environment, gpus, processes, system
from orchestrate.util.errors import Refused

NO_GPUS_NAMED = (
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
    services: addresses.Addresses = field(default_factory=dict)
    secret: str = ""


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
    step_counts: step_counts.Reader


def host() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def start_rank(spec: RankSpec, link: Link) -> StartedRank:
    """The guard must have no other thread yet."""
    environment.undo_opening(os.environ)
    show_jobs_gpus(spec.job)
    problem = _hide_services_gpus(spec.job.size)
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
        size = spec.job.size
        lacks_gpus = size.gpus_per_node and not own_gpus and gpus.named(spec.job.env) is None
        if lacks_gpus or problem:
            error = RuntimeError(problem or NO_GPUS_NAMED.format(size.most_gpus))
            Recorder(spec.folder, spec.number, os.getppid()).note(error=error)
            return 1
        return start.main(spec.run, spec.job, spec.folder, spec.number, env, descriptors, spec.is_scheduled)

    counts = step_counts.Reader(private_folder)
    warm.limit_blas_before_fork({**os.environ, **env})
    pid = processes.fork(become_rank)
    os.close(theirs)
    watch = RankWatch(pid, ours, dumps)
    return StartedRank(pid, is_executable, own_gpus, others_gpus, private_folder, logs, watch, project, counts)


def _is_executable(spec: RankSpec) -> bool:
    with contextlib.suppress(Refused, OSError):  # The rank will meet the same error, and report it.
        return spec.run.launch(spec.job.launch).program().runner == "exec"
    return False


def show_jobs_gpus(job: Job) -> None:
    """Have the guard's own environment name the job's GPUs on this node, also where the scheduler has not."""
    ids = gpus.named(os.environ)
    if ids is None and job.size.most_gpus:
        shown = gpus.available()
        if len(shown) == job.size.most_gpus:  # A cgroup hides all other GPUs, or the job has the whole node.
            ids = [gpu.id for gpu in shown]
    if ids is None:
        ids = json.loads(os.environ.get(environment.NODE_GPUS, "{}")).get(host())
    if ids is not None:
        gpus.show_only(os.environ, ids)


def _hide_services_gpus(size: Size) -> str | None:
    """The ranks have a node's first GPUs. Return a problem if the guard cannot tell which those are."""
    if size.most_gpus == size.gpus_per_node:
        return None
    ids = gpus.named(os.environ) or []
    gpus.show_only(os.environ, ids[: size.gpus_per_node])
    if size.service_gpus and size.gpus_per_node and 0 < len(ids) < size.most_gpus:
        return (
            f"Slurm shows this rank {len(ids)} of the node's {size.most_gpus} GPUs, which may be a service's. Leave "
            "out the option that binds tasks to GPUs, such as --gpu-bind, and use hydra.launcher.gpu_visibility=own."
        )
    return None


def job_variables(run: RunFolder, job: Job, attempt: Attempt, attempt_number: int) -> dict[str, str]:
    """Return the variables that are the same for all ranks and services."""
    env = {
        environment.JOB_ID: attempt.id,
        environment.JOB_KEY: attempt.job_key,
        environment.ATTEMPT: str(attempt_number),
        environment.JOB_DIR: os.path.normpath(run.path / attempt.dir),
    }
    if job.parent:
        env[environment.PARENT] = job.parent
    return env


def _environment(spec: RankSpec, private_folder: str) -> dict[str, str]:
    job = spec.job
    bound_cores = system.bound_cores() if spec.is_scheduled else None
    env = rank_environment.for_rank(os.environ, job, spec.attempt, spec.number, bound_cores)
    env["TORCHELASTIC_RESTART_COUNT"] = str(spec.folder.number - job.first_attempt)
    env |= job_variables(spec.run, job, spec.attempt, spec.folder.number)
    if spec.services:
        env |= addresses.variables(spec.services, spec.secret, {**os.environ, **env})
    env[environment.METRICS] = str(spec.run.metrics(job.number))
    env["SUBMITIT_FOLDER"] = str(spec.run.path / job.settings.submitit_folder)
    env[environment.SOCKETS] = private_folder
    env[environment.DEBUGGER] = f"{job.settings.debugger_wait_s} {spec.folder.of_rank(spec.number, pauses.RECORD)}"
    if spec.is_scheduled:
        env |= rank_environment.triton_cache({**os.environ, **env}, private_folder)
    if not job.settings.rank_variables:
        return environment.without_ranks(env)
    return env
