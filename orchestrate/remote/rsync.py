"""The system's `rsync`, over the shared connection. Options must be known to a Mac's: rsync 2.6.9, or openrsync."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from orchestrate.remote import rsync_shell, ssh
from orchestrate.util.errors import Refused

_FILES_VANISHED = 24  # A live run replaces and removes files.
_NOT_FOUND = 127
_THERE = "host:./"  # Versions of rsync disagree on how to quote a path, so its shell goes to the folder first.


def push(connection: list[str], place: ssh.Place, contents: Mapping[str, bytes]) -> None:
    """Make files of these names in the host's folder, which only their owner can read."""
    with tempfile.TemporaryDirectory() as outgoing:
        for name, data in contents.items():
            path = Path(outgoing, name)
            path.touch(mode=0o600)
            path.write_bytes(data)
        _run(connection, place, ["-rz", f"{os.path.abspath(outgoing)}/", _THERE], f"all the files to {place.host}")


def pull(connection: list[str], place: ssh.Place, into: Path, options: list[str]) -> None:
    """Copy the host's folder."""
    _run(connection, place, ["-rltz", *options, _THERE, f"{os.path.abspath(into)}/"], f"all of {place}")


def _run(connection: list[str], place: ssh.Place, arguments: list[str], what: str) -> None:
    script = f'cd {shlex.quote(place.folder)} && echo && echo {rsync_shell.BEGINS} && exec "$@"'
    shell = [sys.executable, "-I", "-S", rsync_shell.__file__, *connection, ssh.for_any_shell(script)]
    # Versions of rsync also split the value of -e differently, so the real command is in a variable.
    variables = {"ORCHESTRATE_RSH": f'shift; exec {shlex.join(shell)} "$@"'}
    command = ["rsync", "-e", """sh -c 'eval "$ORCHESTRATE_RSH"' sh""", *arguments]
    # The shell prints rsync's exit status, which would be lost to a caller of the API that ignores SIGCHLD.
    done = subprocess.run(
        ["sh", "-c", '"$@" >&2; echo $?', "sh", *command],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    status = int(done.stdout or 1)
    if status in (0, _FILES_VANISHED):
        return
    said = done.stderr.decode(errors="replace")
    if f"{rsync_shell.SSH_STATUS}{ssh.FAILED}" in said:
        raise ssh.Dropped(place.host)
    problem = f"rsync could not copy {what}."
    if status == _NOT_FOUND or f"{rsync_shell.SSH_STATUS}{_NOT_FOUND}" in said:
        problem += " Both ends need rsync."
    raise Refused("\n  ".join([problem, *said.strip().splitlines()[-6:]]))
