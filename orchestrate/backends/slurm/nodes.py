"""Keeps a run's jobs off the nodes on which one was lost, or whose GPU has failed."""

import contextlib
from collections.abc import Iterable

from orchestrate.backends.slurm import options, scheduler
from orchestrate.backends.slurm.pool import Pool
from orchestrate.runs import services, status
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job

MOST_EXCLUDED = 8  # If more nodes than this fail in one run, the fault is probably not theirs.
_CHOOSING_NODES = ["partition", "account", "qos", "time", "reservation", "constraint", "nodelist", "exclude", "nodes"]
_CHOOSING_NODES += ["gres", "gpus-per-node", "mem"]


def exclude(run: RunFolder, job: Job, host: str) -> tuple[bool, str]:
    """Return whether the node is now excluded, and a note that says so."""
    excluded = {*run.bad_nodes(), host}
    if len(excluded) > MOST_EXCLUDED:
        return False, f"{host} is not excluded, as {MOST_EXCLUDED} nodes already are."
    known = scheduler.nodes(scheduler.partition_of(job))
    left = (
        {name for name, node in known.items() if node.fits(job.size)}
        - excluded
        - scheduler.expand(job.settings.exclude)
    )
    if len(left) < job.size.all_nodes or _is_needed(run, job, host):
        return False, f"{host} is not excluded, as too few nodes would be left."
    with contextlib.suppress(OSError):
        run.bad_node(host).touch()
    update_pending(run, (each.job for each in status.read_all(run).values() if each.verdict is None))
    return True, f"{host} is excluded from the rest of this run."


def _is_needed(run: RunFolder, job: Job, host: str) -> bool:
    """Only Slurm knows which nodes have the features, the type of GPU or the reservation that the job asks for."""
    so_far = excluded_for(run, job)
    return not _is_accepted(job, ",".join(filter(None, [so_far, host]))) and _is_accepted(job, so_far)


def _is_accepted(job: Job, exclude: str | None) -> bool:
    asked = options.parameters(job, exclude)
    asked = {key.replace("_", "-"): value for key, value in (asked | asked["additional_parameters"]).items()}
    arguments = [f"--{key}={asked[key]}" for key in _CHOOSING_NODES if key in asked]
    try:
        scheduler.ask("sbatch", "--test-only", *arguments, "--wrap=true", env=options.environment(job))
    except scheduler.Unreachable:
        return False
    return True


def excluded_for(run: RunFolder, job: Job) -> str | None:
    return ",".join(filter(None, [job.settings.exclude, *run.bad_nodes()])) or None


def update_pending(run: RunFolder, jobs: Iterable[Job]) -> None:
    """Slurm changes the jobs of an array that are pending, and complains of the others."""
    if not run.bad_nodes():
        return
    here = scheduler.cluster_name()  # On another cluster, the same id is another job.
    jobs = [job for job in jobs if job.cluster in (None, here)]
    arrays = {job.handle.partition("_")[0]: job for job in jobs if job.handle}
    for name, job in {job.pool: job for job in jobs if job.pool}.items():
        arrays |= {member.id: job for member in Pool(run, name).members() if not member.end}
    for id, job in arrays.items():
        with contextlib.suppress(scheduler.Unreachable):
            scheduler.ask("scontrol", "update", f"JobId={id}", f"ExcNodeList={excluded_for(run, job)}")


def lost_in(attempt: AttemptFolder) -> str | None:
    """Return a node of that attempt which Slurm now has as down."""
    down = scheduler.down_nodes()
    hosts: list[str | None] = [place.host for place in attempt.placements().values()]
    hosts += [each.host for each in services.of_attempt(attempt, attempt.names(), is_running=True)]
    return next((host for host in hosts if host in down), None)
