"""The ranks that wait in a debugger. Each says so in a record of its own, which it removes when it runs on."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from orchestrate.runs import files
from orchestrate.runs.folder import AttemptFolder
from orchestrate.util.system import ProcessId

RECORD = "paused"
ABANDONED = "abandoned"


@dataclass(frozen=True)
class Pause:
    rank: int
    time: float
    where: str
    error: str | None  # The exception, if this is a post-mortem.
    process: ProcessId  # The rank, or one of its loader workers.
    node: str  # The scheduler's name for the host.
    socket: str  # The process listens under this name, for its own user only.


@dataclass(frozen=True)
class Abandoned:
    """A pause has ended in such a way that the job must fail."""

    what: str  # The words that follow the rank's name.
    fix: str


def of_attempt(folder: AttemptFolder, names: Collection[str]) -> list[Pause]:
    """Return those of an attempt that runs, the earliest first. `names` is the folder's listing."""
    return among(folder, folder.rank_records()) if folder.has_paused.name in names else []


def among(folder: AttemptFolder, records: Mapping[str, set[int]]) -> list[Pause]:
    """`records` is the listing of the ranks' records. A process that was killed has left its own there."""
    ranks = records.get(RECORD, set()) - records.get("exit", set())
    found = filter(None, (files.read_if_whole(Pause, folder.of_rank(rank, RECORD)) for rank in ranks))
    return sorted((pause for pause in found if pause.process.alive() is not False), key=lambda pause: pause.time)
