"""Where each copy of a job's services belongs, and the record of how they are doing."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace

from orchestrate.runs import files
from orchestrate.runs.folder import AttemptFolder
from orchestrate.runs.records import Job, ServiceState, ServiceStatus, Size
from orchestrate.runs.service_settings import Service
from orchestrate.runs.settings import Settings


@dataclass(frozen=True)
class Copy:
    """One process tree of a service, which has one guard."""

    name: str
    service: Service
    number: int  # Among the copies of this service.
    label: str  # The service's name, with the copy's number if there are several. It also names the log.
    own_node: int | None  # Which of the nodes beyond the ranks' it has. None is the job's first node.
    first_gpu: int  # Where its GPUs begin in the node's list.


def copies(job: Job) -> list[Copy]:
    """Return them in the order of their start. On the first node, their GPUs follow the ranks'."""
    found = []
    next_gpu = job.size.gpus_per_node
    next_node = 0
    for name, service in job.settings.services_by_name.items():
        if not (service.nodes and job.size.service_nodes):
            found.append(Copy(name, service, 0, name, None, next_gpu))
            next_gpu += service.gpus
            continue
        for number in range(service.nodes):
            label = f"{name}.{number}" if service.nodes > 1 else name
            found.append(Copy(name, service, number, label, next_node, 0))
            next_node += 1
    return found


def with_room(size: Size, settings: Settings, has_one_node: bool = False) -> Size:
    """Return the ranks' size with what the services need on top. With one node, each service has one copy there."""
    services = settings.services_by_name.values()
    apart = [service for service in services if service.nodes and not has_one_node]
    return replace(
        size,
        service_nodes=sum(service.nodes for service in apart),
        service_gpus=sum(service.gpus for service in services if service not in apart),
        service_node_gpus=max((service.gpus for service in apart), default=0),
    )


def record(folder: AttemptFolder, statuses: list[ServiceStatus]) -> None:
    lines = "".join(json.dumps(vars(status)) + "\n" for status in statuses)
    files.try_write(folder.services, lines.encode())


def of_attempt(folder: AttemptFolder, names: Collection[str], is_running: bool) -> list[ServiceStatus]:
    """`names` is the folder's listing. A supervisor that was killed has left its services on record as live."""
    if folder.services.name not in names:
        return []
    found = files.decode_lines(ServiceStatus, files.read_bytes(folder.services))
    if is_running:
        return found
    return [replace(each, state=ServiceState.STOPPED) if each.state.live else each for each in found]
