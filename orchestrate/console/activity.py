"""What a job is doing and where: its progress, stall, hosts and services, as data and as words."""

from collections.abc import Collection, Mapping
from typing import Any

from orchestrate.console.screen import without_colours
from orchestrate.runs import files, progress, services
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Placement, ServiceState, ServiceStatus, State
from orchestrate.runs.status import JobStatus
from orchestrate.util.words import duration

Row = dict[str, Any]
Listings = Mapping[AttemptFolder, Collection[str]]  # The names in each attempt that has run, the oldest first.
STALLED = "stalled"  # Tables show this in the place of `running`.
PAUSED = "paused"
_MOST_HOSTS = 2


# As data


def of(run: RunFolder, status: JobStatus, ran: Listings) -> Row:
    """Return the job's `progress`, `stall`, `hosts` and `services`."""
    stall = None
    hosts: list[str] = []
    copies = [ServiceStatus(copy.name, copy.label) for copy in services.copies(status.job)]
    if status.verdict:
        copies = [ServiceStatus(each.name, each.label, ServiceState.STOPPED) for each in copies]
    is_running = status.state is State.RUNNING
    if status.attempt and status.attempts[-1] in ran and status.state is not State.PENDING:
        folder = status.attempts[-1]
        stall = progress.stall_of(folder, ran[folder]) if is_running else None
        copies = services.of_attempt(folder, ran[folder], is_running) or copies
        hosts = _hosts_of_ranks(folder, status) + [each.host for each in copies if each.host]
    return {
        "progress": _progress(run, ran, is_running, is_stalled=stall is not None),
        "stall": stall and _stall(stall),
        "hosts": list(dict.fromkeys(hosts)),
        "services": [vars(each) | {"state": each.state.value} for each in copies],
    }


def _progress(run: RunFolder, ran: Listings, is_running: bool, is_stalled: bool) -> Row | None:
    """A running attempt may have gone back to any step, so an earlier one's count says nothing of it."""
    if not ran:
        return None
    folder = list(ran)[-1]
    found = progress.of_attempt(folder, ran[folder], run.metrics(folder.job))
    if found is None:
        return None
    found = found.by_now() if is_running and not is_stalled else found.at_rest()
    return {
        "step": found.step,
        "total": found.total,
        "steps_per_s": found.steps_per_s and float(f"{found.steps_per_s:.4g}"),
        "seconds_left": found.seconds_left and round(found.seconds_left, 1),
    }


def _stall(stall: progress.Stall) -> Row:
    return {"seconds": round(stall.seconds(), 1), "ranks": stall.ranks, "message": without_colours(stall.message)}


def _hosts_of_ranks(folder: AttemptFolder, status: JobStatus) -> list[str]:
    """The first rank of each node will do, unless the user has had the ranks dealt out in another way."""
    size = status.job.size
    firsts = [rank for rank in sorted(folder.rank_records()["placement"]) if rank % size.tasks_per_node == 0]
    places = [files.read_if_whole(Placement, folder.of_rank(rank, "placement")) for rank in firsts]
    hosts = [place.host for place in places if place]
    if len(set(hosts)) == size.nodes:
        return hosts
    return [place.host for place in folder.placements().values()]


def later(row: Row, seconds: float) -> Row:
    """Return a running job's row as it is so much later, if none of its files has changed."""
    row = row | {"seconds": row["seconds"] and row["seconds"] + seconds}
    if row["stall"]:
        row["stall"] = row["stall"] | {"seconds": row["stall"]["seconds"] + seconds}
    if row["progress"] and row["progress"]["seconds_left"]:
        left_s = row["progress"]["seconds_left"] - min(seconds, progress.LONGEST_PAUSE_S)
        row["progress"] = row["progress"] | {"seconds_left": max(0, left_s)}
    return row


# As words


def state(row: Row) -> str:
    if row.get("paused"):
        return PAUSED
    return STALLED if row.get("stall") else str(row["state"])


def steps(row: Row) -> str:
    found = row["progress"]
    if not found or found["step"] is None:
        return ""
    return f"{found['step']}/{found['total']}" if found["total"] else str(found["step"])


def rate(row: Row) -> str:
    per_s = row["progress"] and row["progress"]["steps_per_s"]
    if not per_s:
        return ""
    if per_s < 0.1:
        return f"1/{duration(1 / per_s)}"
    return f"{per_s:.0f}/s" if per_s >= 10 else f"{per_s:.2g}/s"


def time_left(row: Row) -> str:
    return duration(row["progress"]["seconds_left"]) if row["progress"] else ""


def hosts(row: Row) -> str:
    names = row["hosts"]
    return f"{names[0]} +{len(names) - 1}" if len(names) > _MOST_HOSTS else ",".join(names)


def stall_headline(row: Row) -> str:
    return f"no progress for {duration(row['stall']['seconds'])}"


def service_lines(row: Row) -> list[str]:
    """Describe a running job's services, and any that has failed."""
    lines = []
    for service in row["services"]:
        if row["state"] == State.RUNNING or service["state"] == ServiceState.FAILED:
            place = f" at {service['address']}" if service["address"] else ""
            lines.append(f"service {service['label']} {service['state']}{place}")
    return lines
