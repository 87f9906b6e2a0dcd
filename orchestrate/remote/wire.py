"""What the laptop and the agent say to each other, over the input and output of one ssh session."""

import enum
import json
import struct
from typing import IO, Any

from orchestrate.cli.main import FROM_LAPTOP
from orchestrate.runs import files

AGENT = f"{FROM_LAPTOP}1"  # The number is the version of this talk. A release that does not know it refuses the flag.
ORDER = f"{FROM_LAPTOP}order"  # The agent's child gets this flag, and a descriptor from which to read what to do.
GREETING = b"\norchestrate: the agent is ready\n"  # A banner or an rc file may have printed anything before it.
_HEADER = struct.Struct(">cI")

Message = dict[str, Any]


class Kind(bytes, enum.Enum):
    MESSAGE = b"m"
    FILE = b"f"
    INPUT = b"i"  # An empty one ends the input.
    SIGNAL = b"s"  # It has the signal's name, as the numbers differ between systems.
    OUT = b"o"
    ERR = b"e"


def frame(kind: Kind, data: bytes) -> bytes:
    return _HEADER.pack(kind.value, len(data)) + data


def message(**fields: Any) -> bytes:
    return frame(Kind.MESSAGE, files.encode(fields))


def read(stream: IO[bytes]) -> tuple[Kind, bytes]:
    """Return the next frame, or raise EOFError if the connection ends before it is whole."""
    header = stream.read(_HEADER.size)
    if len(header) < _HEADER.size:
        raise EOFError
    kind, size = _HEADER.unpack(header)
    data = stream.read(size)
    if len(data) < size or kind not in list(Kind):
        raise EOFError
    return Kind(kind), data


def read_message(stream: IO[bytes]) -> Message:
    found: Message = json.loads(read(stream)[1])
    return found
