"""Runs in a service's guard: works out the service's environment."""

import os
from collections.abc import Mapping

from orchestrate.job.guard import rank_environment
from orchestrate.runs import addresses
from orchestrate.runs.addresses import Addresses
from orchestrate.runs.records import Job
from orchestrate.runs.services import Copy
from orchestrate.util import environment, gpus

COPY = "ORCHESTRATE_SERVICE_COPY"


def for_service(
    inherited: Mapping[str, str], job: Job, copy: Copy, own_gpus: list[str], everyone: Addresses, secret: str
) -> dict[str, str]:
    """Return the job's environment without what describes a rank, and with the service's own GPUs and address."""
    env = environment.without_any_rank(inherited)
    gpus.show_only(env, own_gpus)
    cores = rank_environment.cores_of_rank(inherited, job.size)
    if copy.own_node is not None:
        cores *= job.size.tasks_per_node
    env = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(cores)} | env
    env |= environment.without_any_rank({name: addresses.filled(value, everyone) for name, value in job.env.items()})
    host, _, port = everyone[copy.name][copy.number].rpartition(":")
    env |= {"HOST": host, "PORT": port, COPY: str(copy.number)}
    env |= {environment.CORES: str(cores), environment.OWN_GPUS: ",".join(own_gpus)}
    return env | addresses.variables(everyone, secret, env)


def own_gpus(copy: Copy) -> list[str]:
    """The guard's environment names the job's GPUs on this node."""
    return (gpus.named(os.environ) or [])[copy.first_gpu :][: copy.service.gpus]
