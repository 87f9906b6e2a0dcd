"""The system's `ssh`, over one shared connection to each host."""

import hashlib
import os
import re
import stat
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from orchestrate.util.errors import Refused

FAILED = 255  # The exit status of ssh when it has no connection, or has lost it.
_PLACE = re.compile(r"(?P<user>\w[\w.+@\\-]*@)?(?:\[(?P<address>[\w:.%]+)\]|(?P<name>\w[\w.+-]*))(?::(?P<folder>.*))?")
_IDLE_S = 600
_ALIVE_INTERVAL_S = 20  # ssh gives up after three of these, also during the login, where a phone may have to approve.
_CONNECT_S = 15
_CONNECT_WITH_PROMPTS_S = 120  # The time that sshd itself allows for a login.


class Unreachable(Refused):
    """The host could not be asked, so nothing is known about it."""


class Dropped(Unreachable):
    """The connection ended in the middle of a question or a transfer."""

    def __init__(self, host: str, more: str = "") -> None:
        super().__init__(f"the connection to {host} was lost.{more}")


@dataclass(frozen=True)
class Place:
    host: str
    folder: str  # Absolute, or within the home folder.
    has_folder: bool = field(default=True, compare=False)  # The user has named the folder.

    @classmethod
    def parse(cls, text: str, default_folder: str) -> "Place":
        found = _PLACE.fullmatch(text)
        if not found or not text.isprintable():
            raise Refused(f"{text!r} names no host. Write --on HOST or --on HOST:DIR, with a host that ssh knows.")
        folder = found["folder"] or default_folder
        if folder == "~" or folder.startswith("~/"):
            folder = folder[1:].lstrip("/")
        if ":" in folder or folder.startswith("~"):
            raise Refused(f"{folder!r} cannot be the project's folder there. Give its whole path, without a colon.")
        host = (found["user"] or "") + (found["address"] or found["name"])
        return cls(host, os.path.normpath(folder), bool(found["folder"]))

    def __str__(self) -> str:
        return f"{self.host}:{self.folder}"


def program() -> str:
    """Return the ssh command. A shell reads it, as one reads `GIT_SSH_COMMAND`."""
    return os.environ.get("ORCHESTRATE_SSH") or "ssh"


def connect(host: str, may_prompt: bool = True) -> list[str]:
    """Open the shared connection, unless it is open. Return the command that runs one more word on the host."""
    ssh = ["sh", "-c", f'{program()} "$@"', "ssh", "-T", "-o", "RemoteCommand=none"]
    ssh += _options(ssh, host, may_prompt)
    check = subprocess.run([*ssh, "-O", "check", "--", host], stdin=subprocess.DEVNULL, capture_output=True)
    if check.returncode:
        _log_in(ssh, host, may_prompt)
    return [*ssh, "-o", "ControlMaster=no", "--", host]


def _log_in(ssh: list[str], host: str, may_prompt: bool) -> None:
    """Only this call of ssh has the terminal, on which a password is typed and a site shows how to log in."""
    login = ["-o", "ControlMaster=auto", "--", host, "true"]
    if may_prompt:
        if subprocess.run([*ssh, *login], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL).returncode:
            raise Unreachable(f"cannot reach {host}. See that `{program()} {host}` logs in.")
        return
    # BatchMode does not reach a jump host's own ssh. Without a terminal or an askpass program, that cannot ask either.
    done = subprocess.run(
        [*ssh, "-o", "BatchMode=yes", *login],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"SSH_ASKPASS_REQUIRE": "never"},
        start_new_session=True,
    )
    if done.returncode:
        raise Unreachable(f"cannot reach {host}, or it wants a password.")


def _options(ssh: list[str], host: str, may_prompt: bool) -> list[str]:
    """Return our settings for those options that the user's own config has not set."""
    shown = subprocess.run([*ssh, "-G", "--", host], stdin=subprocess.DEVNULL, capture_output=True)
    if shown.returncode:
        raise Unreachable(f"`{program()}` does not work: {shown.stderr.decode(errors='replace').strip()}")
    config = {}
    for line in shown.stdout.decode(errors="replace").splitlines():
        name, _, value = line.partition(" ")
        if value not in ("none", "no", "0"):  # ssh's ways to show that an option is not set.
            config[name] = value

    # ConnectTimeout runs until the host itself greets us, so it includes the time spent at a jump host's prompts.
    has_jump_host = "proxyjump" in config or "proxycommand" in config
    ours: dict[str, object] = {
        "controlpersist": _IDLE_S,
        "serveraliveinterval": _ALIVE_INTERVAL_S,
        "connecttimeout": _CONNECT_WITH_PROMPTS_S if has_jump_host and may_prompt else _CONNECT_S,
    }
    if "controlpath" not in config:
        ours["controlpath"] = _sockets() / hashlib.sha256(shown.stdout).hexdigest()[:16]
    return [f"-o{name}={value}" for name, value in ours.items() if name not in config]


def _sockets() -> Path:
    """A socket's path may have about 100 bytes, and a Mac's TMPDIR takes half of those."""
    folder = Path(f"/tmp/orchestrate-ssh-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise Refused(f"{folder} is not yours alone. Remove it, or set a ControlPath in ~/.ssh/config.")
    return folder


def for_any_shell(script: str) -> str:
    """Return a command that has `sh` run the script. bash, zsh and tcsh quote differently, so it needs no quoting."""
    escaped = re.sub(rb"[^\w ./=;&|-]", lambda match: b"\\%03o" % match[0][0], os.fsencode(script)).decode()
    return f"""exec sh -c 'eval "$(printf "{escaped}")"' sh"""
