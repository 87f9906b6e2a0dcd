"""What the laptop and the host's command say to each other. Both have the same version, so all of it is free to change.

The laptop writes one pickled `Order` to the command's input, so no shell ever sees the user's text. The command's
output is the user's, but for *reports*: lines of JSON that begin with a mark, which the laptop takes out.
"""

import contextlib
import enum
import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrate.launch.request import LaunchRequest
from orchestrate.runs import files

MARK = b"\x1eorchestrate "  # The first byte is ASCII's record separator.


# From the laptop


@dataclass(frozen=True)
class Launch:
    request: LaunchRequest
    token: str  # The host notes the run under this, in case its report is lost.


@dataclass(frozen=True)
class Subcommand:
    argv: list[str]  # As typed.
    replacements: dict[str, Any] = field(default_factory=dict)  # Parsed options that differ on the host: the runs.


@dataclass(frozen=True)
class Method:
    """A call of a method of `Run`."""

    run: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Survey:
    """A question: which runs do these words mean, and how are their jobs?"""

    runs: list[str | None]


@dataclass(frozen=True)
class Recall:
    """A question: which run has the launch with this token made?"""

    token: str


@dataclass(frozen=True)
class Describe:
    """A question of `doctor`: where are the project and the command, and is there Slurm?"""


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class File(NamedTuple):
    checksum: str
    mode: int


@dataclass(frozen=True)
class Manifest:
    """The project as the host is to have it. Names are paths within the project."""

    files: dict[str, File]
    launcher: str | None = None  # The `launch.py` that was typed, if the project is a checkout of Orchestrate.
    left_out: list[str] = field(default_factory=list)  # Names at the top of which nothing is sent, such as data.
    withheld: list[str] = field(default_factory=list)  # Ignored or private files that the code mentions.


@dataclass(frozen=True)
class Console:
    """The laptop's output. ssh gives the command pipes, to which it should write as it would to this."""

    terminals: list[int] = field(default_factory=list)  # Those of the descriptors 1 and 2 that are terminals.
    is_merged: bool = False  # Both lead to one place, so their order matters.
    variables: dict[str, str] = field(default_factory=dict)
    gives_advice: bool = False


@dataclass(frozen=True)
class Order:
    task: Launch | Subcommand | Method | Survey | Recall | Describe
    cwd: str = ""  # Within the project.
    manifest: Manifest | None = None  # Without one, the project is left as it is.
    created: dict[str, float] = field(default_factory=dict)  # Folders that must still hold the run made at that time.
    outlives_connection: bool = False
    folder_mode: int = 0o777  # For the project's folder, if that has to be made.


# From the host


class Kind(str, enum.Enum):
    READY = "ready"  # On both streams, whose earlier output was a banner's or an rc file's. Value: the node and pid.
    NEEDED = "needed"  # Value: a folder, and the checksums of the files to put there. The laptop answers with a line.
    GONE = "gone"  # Value: a folder of `Order.created` that no longer holds its run.
    STARTED = "started"  # The command proper begins, and the rest of its input is the user's.
    RUN = "run"  # Value: the `RunReport` of a launch's run.
    RESULT = "result"  # Value: the answer to a question, or what a method has returned.
    REFUSAL = "refusal"  # Value: the message.
    EXIT = "exit"  # On both streams, from the shell, after the command has ended. Value: its exit status.


class Report(NamedTuple):
    kind: Kind
    value: Any = None

    def encode(self) -> bytes:
        return MARK + files.encode(self).replace(b"\n", b"") + b"\n"


@dataclass(frozen=True)
class RunReport:
    """A run on the host. Records stay JSON, as the laptop only writes them down."""

    path: str
    project: str
    record: Any = None  # None if the folder has been removed, as that of a launch which started nothing is.
    stage: Any = None  # The record of a stage that has not started.
    # Only a `Survey` fills in the rest.
    jobs: Any = None  # A `SeenJob` for each.
    may_grow: bool = True
    stage_state: Any = None  # The state and the note of a stage that has not started.


def split(data: bytes) -> tuple[list[bytes | Report], bytes]:
    """Return the output and the reports in their order, and the rest, which may be the beginning of a report."""
    parts: list[bytes | Report] = []
    while MARK in data:
        output, _, marked = data.partition(MARK)
        parts.append(output)
        if b"\n" not in marked:
            return parts, MARK + marked
        line, _, data = marked.partition(b"\n")
        parts.append(_decode(line))
    output, separator, tail = data.rpartition(MARK[:1])
    if separator and MARK.startswith(separator + tail):
        return [*parts, output], separator + tail
    return [*parts, data], b""


def _decode(line: bytes) -> bytes | Report:
    with contextlib.suppress(ValueError, TypeError):
        kind, value = json.loads(line)
        return Report(Kind(kind), value)
    return MARK + line + b"\n"  # A program's output that only looks like a report.
